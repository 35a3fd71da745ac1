// Var, the differentiable tensor that ops accept and return.
#pragma once

#include <cstdint>
#include <memory>
#include <utility>

#include "flashtape/core/tensor.h"

namespace ft {

// Where a kernel puts a gradient: contiguous memory that it overwrites, or adds to if `accumulate` is set. A
// parameter's gradient is f32 even if its value is 16-bit.
struct GradTarget {
  Tensor tensor;
  bool accumulate = false;

  void put(const Tensor& contribution) const {
    accumulate ? tensor.add_from(contribution) : tensor.copy_from(contribution);
  }
};

namespace detail {

// What the copies of one parameter's Var share.
struct Leaf {
  std::string name = "parameter";
  Tensor value;
  Tensor grad;            // f32 (f64 for an f64 value); allocated on first use
  bool has_grad = false;  // if not, `grad` is stale and the next contribution overwrites it
  bool frozen = false;
  // An optimiser may give a table this i32 flag for each row. Where it is 0, `grad` holds zeros even if it is
  // stale, so whoever clears the gradient or reads it can skip that row.
  Tensor used_rows{};
};

// Call this before changing a leaf. If the leaf will outlive the current dry run, the change is undone when
// the dry run ends.
Leaf& for_writing(const std::shared_ptr<Leaf>& leaf);
// Where the next contribution to a parameter's gradient goes. Unless the caller `marks_rows`, all count as
// used.
GradTarget grad_target(const std::shared_ptr<Leaf>& leaf, bool marks_rows = false);

// Where the gradient of a Var goes: to a parameter, to a slot of a tape, or for a constant, nowhere.
struct Origin {
  std::shared_ptr<Leaf> leaf{};
  uint64_t tape = 0;  // the serial number of the tape that recorded it
  int slot = -1;
};

}  // namespace detail

// A tensor that gradients can flow to. It is a constant, a parameter, or the result of an op on a tape.
class Var {
 public:
  Var() = default;                                 // undefined: an optional argument left out
  Var(Tensor value) : value_(std::move(value)) {}  // a constant

  // Makes a trainable Var. Backward adds to its gradient until zero_grad() or an optimiser step clears it.
  static Var parameter(Tensor value);

  // Creating an optimiser, or freezing, moves a model's parameters in memory. The Var follows the move, but a
  // Tensor that value() returned earlier keeps the old values.
  const Tensor& value() const { return origin_.leaf ? origin_.leaf->value : value_; }
  bool defined() const { return value().defined(); }
  const Shape& shape() const { return value().shape(); }
  int rank() const { return value().rank(); }
  int64_t dim(int dim) const { return value().dim(dim); }
  DType dtype() const { return value().dtype(); }
  Device device() const { return value().device(); }
  double item() const { return value().item(); }
  std::string to_string(int digits = 5) const { return value().to_string(digits); }

  bool requires_grad() const { return origin_.leaf ? !origin_.leaf->frozen : origin_.tape != 0; }
  // Returns a parameter's gradient, which is zeros if nothing has contributed to it.
  const Tensor& grad() const;
  void zero_grad() const;

  // For the tape. Not part of the stable interface.
  const detail::Origin& origin() const { return origin_; }
  static Var with_origin(Tensor value, detail::Origin origin);

 private:
  Tensor value_;
  detail::Origin origin_;
};

}  // namespace ft
