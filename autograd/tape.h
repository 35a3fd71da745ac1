// The tape is a vector of nodes, one for each op that ran, and backward walks it in reverse. A node holds
// the slots of its inputs' and outputs' gradients and the tensors that it named; nothing else stays alive.
#pragma once

#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "flashtape/autograd/var.h"

namespace ft {

// A tensor that an op keeps for backward. The name must outlive the tape, as a literal does.
struct Saved {
  const char* name;
  Tensor tensor;
};

// Where a kernel puts a gradient: contiguous memory that it overwrites, or adds to if `accumulate`.
// A parameter's is f32 even where its value is 16-bit.
struct GradTarget {
  Tensor tensor;
  bool accumulate = false;

  void put(const Tensor& contribution) const {
    accumulate ? tensor.add_from(contribution) : tensor.copy_from(contribution);
  }
};

class Backward;

// Records this thread's ops while it lives. With no tape, ops save nothing.
class Tape {
 public:
  Tape();
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;
  ~Tape();

  // Adds the gradient of a one-element `loss` to every parameter that it depends on, and frees each node's
  // saved tensors as soon as the node has run. It can be called once.
  void backward(const Var& loss);
  // The same for an output of any shape, given the gradient with respect to it.
  void backward(const Var& output, const Tensor& output_grad);

 private:
  friend class Backward;
  template <class Derivative>
  friend std::vector<Var> record_many(const char*, const std::vector<Var>&, const std::vector<Tensor>&,
                                      std::initializer_list<Saved>, Derivative);
  struct Node;
  struct Slot;

  static std::vector<Var> append(const char* op, const std::vector<Var>& inputs,
                                 const std::vector<Tensor>& outputs, std::initializer_list<Saved> saved,
                                 std::function<void(Backward&)> derivative);
  int slot_of(const char* op, const Var& var);
  void run(Node& node);

  std::vector<Node> nodes_;
  std::vector<Slot> slots_;
  uint64_t serial_;
  bool spent_ = false;
};

// What an op's derivative sees: its saved tensors, its outputs' gradients, and its inputs' gradients to fill.
class Backward {
 public:
  const Tensor& saved(std::string_view name) const;
  // It may be strided, and shared with other nodes: do not write to it.
  const Tensor& output_grad(int output = 0) const;

  const Shape& input_shape(int input) const;
  bool needs_grad(int input) const;
  // Adds a contribution that has the input's shape; nothing happens if the input needs none.
  // The first contribution is kept as it is, with no copy.
  void add_grad(int input, const Tensor& contribution);
  // For kernels that can write or add in place. The input must need a gradient.
  GradTarget input_grad(int input);

 private:
  friend class Tape;
  Backward(Tape& tape, const Tape::Node& node) : tape_(tape), node_(node) {}
  Tape::Slot& input_slot(int input) const;

  Tape& tape_;
  const Tape::Node& node_;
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
  return Tape::append(op, inputs, outputs, saved, derivative);
}

template <class Derivative>
Var record(const char* op, const std::vector<Var>& inputs, const Tensor& output,
           std::initializer_list<Saved> saved, Derivative derivative) {
  return record_many(op, inputs, {output}, saved, derivative).front();
}

}  // namespace ft
