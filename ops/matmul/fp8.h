// Matrix products in 8 bits. Weights, activations and gradients stay in bf16, and each is rounded to FP8 on
// its way into a product, under one scale that is taken from its largest magnitude. No scale depends on an
// earlier step, so checkpoints are the same with and without FP8.
#pragma once

#include <unordered_map>
#include <vector>

#include "flashtape/autograd/parameters.h"

namespace ft {

namespace detail {
struct Factor;
struct RoundedWeight;
}  // namespace detail

// While it lives, this thread's linear layers multiply in FP8, forward and backward, if their weight is in
// bf16 and its two sizes are multiples of 16 and at least `least_width`. linear_cross_entropy does so at any
// width. It must live until backward has run. The GPU must be Ada or later; the CPU imitates FP8, slowly.
// It keeps each rounded parameter until that changes, which takes two bytes an element.
class Fp8Products {
 public:
  // In narrower layers, rounding the factors takes about as long as the faster products save.
  static constexpr int kGainfulWidth = 1024;

  explicit Fp8Products(int least_width = kGainfulWidth);
  Fp8Products(const Fp8Products&) = delete;
  Fp8Products& operator=(const Fp8Products&) = delete;
  ~Fp8Products();

  // The names of those parameters whose products have been in FP8.
  std::vector<std::string> taken_from(const Parameters& parameters) const;

  // For ops, and not part of the stable interface: whether to multiply by this weight in FP8, and if so, its
  // factor.
  static bool takes(const Var& weight, bool at_any_width = false);
  static detail::Factor rounded(const Var& weight, bool by_columns);

 private:
  int least_width_;
  Fp8Products* outer_;
  std::unordered_map<std::shared_ptr<detail::Leaf>, std::shared_ptr<detail::RoundedWeight>> taken_;
};

}  // namespace ft
