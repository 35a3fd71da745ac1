// Reverse-mode autograd: Tape records ops and runs backward, and record() defines a new op. A tape is a
// vector of nodes, one for each op that ran, which backward walks in reverse. A node holds only the slots for
// its inputs' and outputs' gradients and the tensors that the op saved, so nothing else stays alive.
#pragma once

#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <unordered_map>
#include <vector>

#include "flashtape/autograd/var.h"

namespace ft {

// A tensor that an op keeps for backward. The name must outlive the tape, as a literal does.
struct Saved {
  const char* name;
  Tensor tensor;
};

// Use this to save a tensor that only the gradient of `input` needs. It returns `tensor`, or an undefined
// tensor if `input` is constant or frozen.
inline Tensor for_gradient_of(const Var& input, const Tensor& tensor) {
  return input.requires_grad() ? tensor : Tensor();
}

class Backward;

namespace detail {
struct Frame;
struct Node;
struct Recording;
struct Slot;
std::vector<Var> record_op(const char* op, const std::vector<Var>& inputs, const std::vector<Tensor>& outputs,
                           std::initializer_list<Saved> saved, std::function<void(Backward&)> derivative);
}  // namespace detail

// Records this thread's ops while it lives. With no tape, ops save nothing.
class Tape {
 public:
  Tape();
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  // Adds the gradient of a one-element `loss` to every parameter that it depends on, and frees each node's
  // saved tensors as soon as the node has run. It can be called once. If it throws, as when memory runs out,
  // it zeroes the gradients of all parameters on the tape, so that the whole step can be tried again.
  void backward(const Var& loss);
  // Runs backward from an output of any shape, given the gradient with respect to that output.
  void backward(const Var& output, const Tensor& output_grad);

  // Backward calls `hook` with each parameter as soon as nothing more will be added to its gradient.
  void on_gradient(std::function<void(const Var& parameter)> hook);

  // Whether an op on these inputs would be put on a tape now.
  static bool records(const std::vector<Var>& inputs);

  // These list the ops so far, with their results' shapes and their saved tensors, as one line for each op or
  // as a Graphviz graph.
  friend std::ostream& operator<<(std::ostream& out, const Tape& tape);
  std::string graphviz() const;

 private:
  std::shared_ptr<detail::Recording> recording_;
  std::shared_ptr<detail::Frame> frame_;
};

// While it lives, this thread's ops are not recorded and their results are constants. A Tape that is made
// within it records as usual.
class NoGrad {
 public:
  NoGrad();
  NoGrad(const NoGrad&) = delete;
  NoGrad& operator=(const NoGrad&) = delete;

 private:
  std::shared_ptr<detail::Frame> frame_;
};

// The argument of an op's derivative. It gives the op's saved tensors and its outputs' gradients, and
// collects the gradients of its inputs.
class Backward {
 public:
  const Tensor& saved(std::string_view name) const;
  // The gradient may be strided, and shared with other nodes, so do not write to it.
  const Tensor& output_grad(int output = 0) const;

  // Returns that gradient as a dense tensor that the derivative may overwrite. It is copied only if it is
  // shared.
  Tensor own_output_grad(int output = 0);

  // The gradient that backward was started with if that has one element, as a micro-batch's share has; or
  // else an undefined tensor.
  const Tensor& loss_grad() const;

  const Shape& input_shape(int input) const;
  bool needs_grad(int input) const;
  // Adds a contribution, which must have the input's shape, to the input's gradient. It does nothing if the
  // input needs no gradient. The first contribution is kept without a copy.
  void add_grad(int input, const Tensor& contribution);
  // Returns the gradient's buffer, for a kernel that writes or adds in place. The input must need a gradient.
  GradTarget input_grad(int input);

  // These three are not part of the stable interface.
  const detail::Node& node() const { return node_; }
  // As input_grad(), with the input's Leaf::used_rows if it has any. The caller keeps those up to date.
  std::pair<GradTarget, Tensor> input_grad_by_rows(int input);
  // Whether no two inputs have the same gradient, as they do in matmul(x, x).
  bool has_distinct_inputs() const;

 private:
  friend struct detail::Recording;
  Backward(detail::Recording& tape, detail::Node& node) : tape_(tape), node_(node) {}
  detail::Slot& input_slot(int input) const;

  detail::Recording& tape_;
  detail::Node& node_;
};

// Turns an op's results into Vars and, if a tape is recording and an input requires a gradient, puts the op
// on it. `derivative(Backward&)` runs during backward.
template <class Derivative>
std::vector<Var> record_many(const char* op, const std::vector<Var>& inputs,
                             const std::vector<Tensor>& outputs, std::initializer_list<Saved> saved,
                             Derivative derivative) {
  static_assert(
      std::is_trivially_copy_constructible_v<Derivative> && std::is_trivially_destructible_v<Derivative>,
      "A derivative may capture only plain values. List tensors as saved, so the ledger sees them.");
  return detail::record_op(op, inputs, outputs, saved, derivative);
}

// record_many() for an op with one output.
template <class Derivative>
Var record(const char* op, const std::vector<Var>& inputs, const Tensor& output,
           std::initializer_list<Saved> saved, Derivative derivative) {
  return record_many(op, inputs, {output}, saved, derivative).front();
}

}  // namespace ft
