// Matrix products in FP8. Weights, activations and gradients stay in bf16. Each is rounded to FP8 on its way
// into a product, with one scale per tensor that comes from its largest magnitude. No scale depends on an
// earlier step, so checkpoints hold the same tensors with and without FP8.
#pragma once

#include <unordered_map>
#include <vector>

#include "flashtape/autograd/parameters.h"

namespace ft {

namespace detail {
struct Factor;
struct RoundedWeight;
}  // namespace detail

// While an Fp8Products lives, this thread's linear layers multiply in FP8, forward and backward, if their
// weight is in bf16 and both of its sizes are multiples of 16 and at least `least_width`.
// linear_cross_entropy ignores `least_width`. Keep the object alive until backward has run. The GPU must be
// Ada or later; the CPU emulates FP8, slowly.
// It caches each rounded parameter until the parameter changes, which costs two bytes per element.
class Fp8Products {
 public:
  // In narrower layers, rounding the operands takes about as long as the faster products save.
  static constexpr int kGainfulWidth = 1024;

  explicit Fp8Products(int least_width = kGainfulWidth);
  Fp8Products(const Fp8Products&) = delete;
  Fp8Products& operator=(const Fp8Products&) = delete;
  ~Fp8Products();

  // Returns the names of those `parameters` that have been multiplied in FP8 so far.
  std::vector<std::string> taken_from(const Parameters& parameters) const;

  // These are for ops, and not part of the stable interface. takes() says whether to multiply by this weight
  // in FP8, and rounded() returns the weight as an FP8 operand.
  static bool takes(const Var& weight, bool at_any_width = false);
  static detail::Factor rounded(const Var& weight, bool by_columns);

 private:
  int least_width_;
  Fp8Products* outer_;
  std::unordered_map<std::shared_ptr<detail::Leaf>, std::shared_ptr<detail::RoundedWeight>> taken_;
};

namespace detail {
// Summarises the result of taken_from() in a sentence, naming a weight once even if many blocks have it.
std::string describe_fp8(const std::vector<std::string>& weights);
}  // namespace detail

}  // namespace ft
