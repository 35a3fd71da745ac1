// Reads, writes and adds elements that an index picks along one dimension, with any strides. In each
// function, `index` is i32, on the tensors' device, and broadcasts to the shape of the picked elements. That
// shape is the indexed tensor's, except along `dim`. `what` names an index that is out of range, in the
// error.
#pragma once

#include "flashtape/autograd/tape.h"
#include "flashtape/core/index_fault.h"
#include "flashtape/core/map.h"

namespace ft::detail {

// picked[..., n, ...] = x[..., index[..., n, ...], ...]. On the CPU, both have one dtype.
Tensor read_along(const char* what, const Tensor& picked, const Tensor& x, int dim, const Tensor& index);
// The reverse. Where an index repeats, its elements must be equal.
void write_along(const char* what, const Tensor& x, int dim, const Tensor& index, const Tensor& picked);
// out = base, with each picked element added where its index says. `base` may be `out`, or undefined for
// zeros. The sums are taken in f32 (or f64), in an order that repeats on the CPU, and in deterministic mode.
void add_along(const char* what, const Tensor& out, const Tensor& base, int dim, const Tensor& index,
               const Tensor& picked);

// Records that `picked` is read_along(x), by an index that has no repeats along `dim`. Saves the index.
Var record_picked(const char* op, const Var& x, int dim, const Tensor& index, const Tensor& picked);

// The kernel that moves each picked element to or from its place in the indexed tensor.
struct Indexing {
  enum class Action : uint8_t { read, write, add };
  enum Operands { kPicked, kIndex, kIndexed };
  static constexpr int kFew = 8;  // With no more indices than this in a line, the GPU can add in any dtype.

  Action action;
  Plan plan;       // In its walk, the indexed tensor stays at index 0.
  int along;       // the walk's dimension that is `dim`, unless the action is to read
  int64_t stride;  // of the indexed tensor along `dim`
  int64_t length;
  IndexCheck is_index;

  // Whether all of a row of the walk has one index.
  FT_HOST_DEVICE bool moves_rows() const { return plan.walk.strides[0][kIndex] == 0; }

  void cpu() const;
  void cuda() const;
};

}  // namespace ft::detail
