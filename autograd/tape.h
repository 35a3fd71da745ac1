// The tape is a vector of nodes, one for each op that ran, and backward walks it in reverse. A node holds
// the slots of its inputs' and outputs' gradients and the tensors that it named; nothing else stays alive.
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

namespace detail {
using Function = std::function<Var(const std::vector<Var>&)>;
class Kept;
struct Recipe;
Var checkpoint_call(const Function& fn, const std::vector<Var>& inputs);
Var rebuildable_call(const Function& fn, const std::vector<Var>& inputs);
}  // namespace detail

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

  // Backward calls `hook` with each parameter as soon as nothing more will be added to its gradient.
  void on_gradient(std::function<void(const Var& parameter)> hook) { hook_ = std::move(hook); }

  // Whether an op on these inputs would be put on a tape now.
  static bool records(const std::vector<Var>& inputs);

  // The ops so far, with their results' shapes and what they saved: a line for each, or as a Graphviz graph.
  friend std::ostream& operator<<(std::ostream& out, const Tape& tape);
  std::string graphviz() const;

 private:
  friend class Backward;
  friend Var detail::checkpoint_call(const detail::Function&, const std::vector<Var>&);
  friend Var detail::rebuildable_call(const detail::Function&, const std::vector<Var>&);
  template <class Derivative>
  friend std::vector<Var> record_many(const char*, const std::vector<Var>&, const std::vector<Tensor>&,
                                      std::initializer_list<Saved>, Derivative);
  struct Node;
  struct Slot;

  static std::vector<Var> append(const char* op, const std::vector<Var>& inputs,
                                 const std::vector<Tensor>& outputs, std::initializer_list<Saved> saved,
                                 std::function<void(Backward&)> derivative);
  static Tape* active();  // null if none is recording
  int slot_of(const char* op, const Var& var);
  Var var_at(int slot, const Tensor& value) const;
  detail::Kept keep(const Saved& saved) const;
  void run(Node& node);
  void replay(Node& node);
  void report(const Node& node) const;

  std::vector<Node> nodes_;
  std::vector<Slot> slots_;
  uint64_t serial_;
  bool spent_ = false;
  std::function<void(const Var&)> hook_;
  std::unordered_map<const detail::Leaf*, int> uses_;  // by nodes that have not run yet
  std::vector<Var>* listing_ = nullptr;  // within a checkpoint, ops only add their inputs to this
  // How to rebuild some storages. An address may have been reused, which the weak pointer tells.
  std::unordered_map<const void*, std::pair<std::weak_ptr<void>, std::shared_ptr<detail::Recipe>>> recipes_;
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
  Backward(Tape& tape, Tape::Node& node) : tape_(tape), node_(node) {}
  Tape::Slot& input_slot(int input) const;

  Tape& tape_;
  Tape::Node& node_;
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
