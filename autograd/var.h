#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "flashtape/core/tensor.h"

namespace ft {
namespace detail {

// What the copies of one parameter's Var share.
struct Leaf {
  std::string name = "parameter";
  Tensor value;
  Tensor grad;            // f32 (f64 for an f64 value); allocated on first use
  bool has_grad = false;  // if not, `grad` is stale and the next contribution overwrites it
};

}  // namespace detail

// A tensor that gradients can flow to. It is a constant, a parameter, or the result of an op on a tape.
class Var {
 public:
  Var() = default;                                 // undefined: an optional argument left out
  Var(Tensor value) : value_(std::move(value)) {}  // a constant

  // Backward adds to a parameter's gradient, until zero_grad or an optimiser's step.
  static Var parameter(Tensor value);

  const Tensor& value() const { return leaf_ ? leaf_->value : value_; }
  bool defined() const { return value().defined(); }
  const Shape& shape() const { return value().shape(); }
  int rank() const { return value().rank(); }
  int64_t dim(int dim) const { return value().dim(dim); }
  DType dtype() const { return value().dtype(); }
  Device device() const { return value().device(); }
  double item() const { return value().item(); }

  bool requires_grad() const { return leaf_ || tape_ != 0; }
  // Of a parameter; zeros if nothing has contributed.
  const Tensor& grad() const;
  void zero_grad() const;

 private:
  friend class Tape;
  friend class Parameters;

  Tensor value_;
  std::shared_ptr<detail::Leaf> leaf_;
  uint64_t tape_ = 0;  // the serial number of the tape that recorded it
  int slot_ = -1;      // and where that tape keeps its gradient
};

}  // namespace ft
