#include "flashtape/autograd/tape.h"

#include <algorithm>
#include <atomic>
#include <optional>
#include <set>
#include <span>

#include "flashtape/autograd/recording.h"
#include "flashtape/core/kernel.h"
#include "flashtape/core/random.h"
#include "flashtape/core/storage.h"

namespace ft {

using namespace detail;

namespace {

thread_local std::vector<std::weak_ptr<Frame>> frames;

}  // namespace

std::shared_ptr<Frame> detail::push_frame(Frame frame) {
  std::erase_if(frames, [](const std::weak_ptr<Frame>& old) { return old.expired(); });
  auto owner = std::make_shared<Frame>(std::move(frame));
  frames.push_back(owner);
  return owner;
}

std::shared_ptr<Frame> detail::top_frame() {
  for (; !frames.empty(); frames.pop_back()) {
    if (std::shared_ptr<Frame> top = frames.back().lock()) return top;
  }
  return std::make_shared<Frame>();
}

uint64_t detail::next_serial() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

Tape::Tape() : recording_(std::make_shared<Recording>()), frame_(push_frame({recording_})) {}

NoGrad::NoGrad() : frame_(push_frame({})) {}

void Tape::on_gradient(std::function<void(const Var&)> hook) { recording_->on_gradient = std::move(hook); }

bool Tape::records(const std::vector<Var>& inputs) {
  return top_frame()->recording != nullptr && std::ranges::any_of(inputs, &Var::requires_grad);
}

// The forward pass: every op ends here.
std::vector<Var> detail::record_op(const char* op, const std::vector<Var>& inputs,
                                   const std::vector<Tensor>& outputs, std::initializer_list<Saved> saved,
                                   std::function<void(Backward&)> derivative) {
  report_forward(op, inputs, outputs);
  const std::shared_ptr<Frame> frame = top_frame();
  std::vector<Var> results(outputs.begin(), outputs.end());
  if (frame->recording && std::ranges::any_of(inputs, &Var::requires_grad))
    results = frame->recording->append(op, inputs, outputs, saved, std::move(derivative));
  if (frame->watcher) frame->watcher(inputs, saved, results);
  return results;
}

std::vector<Var> Recording::append(const char* op, const std::vector<Var>& inputs,
                                   const std::vector<Tensor>& outputs, const std::vector<Saved>& saved,
                                   std::function<void(Backward&)> derivative) {
  Node node{op, current_scope(), random::state().step, std::move(derivative)};
  for (const Var& input : inputs) node.inputs.push_back({slot_of(op, input), input.shape()});
  for (const Saved& tensor : saved)
    node.saved.push_back(saver ? saver(tensor) : std::make_unique<SavedValue>(tensor));
  for (const Var& input : inputs) {
    if (input.origin().leaf) ++uses[input.origin().leaf.get()];
  }
  node.first_output = static_cast<int>(slots.size());
  node.output_count = static_cast<int>(outputs.size());
  std::vector<Var> results;
  for (const Tensor& output : outputs) {
    slots.emplace_back(output);
    results.push_back(var_at(static_cast<int>(slots.size()) - 1, output));
  }
  nodes.push_back(std::move(node));
  return results;
}

int Recording::slot_of(const char* op, const Var& var) {
  if (!var.requires_grad()) return kNoSlot;
  if (var.origin().leaf) {
    slots.emplace_back(var);
    return static_cast<int>(slots.size()) - 1;
  }
  require(
      var.origin().tape == serial, op, ": an input was recorded on another tape or on one that has ended, ",
      "or it left a checkpoint by another way than as its result; use its value() to treat it as a constant");
  return var.origin().slot;
}

Var Recording::var_at(int slot, const Tensor& value) const {
  return slot == kNoSlot ? Var(value) : Var::with_origin(value, {slots[slot].leaf, serial, slot});
}

void Tape::backward(const Var& loss) {
  require(loss.defined() && loss.value().numel() == 1, "backward: expected a loss of one element, got ",
          loss.value(), "; reduce it, or pass its gradient");
  backward(loss, Tensor::full(loss.shape(), 1, loss.dtype(), loss.device()));
}

void Tape::backward(const Var& output, const Tensor& output_grad) {
  require(frame_->recording != nullptr,
          "backward: it has already run on this tape, and freed what was saved; use a new Tape");
  require(output.requires_grad(),
          "backward: the output depends on no parameter that trains, or was computed with no Tape");
  Recording& tape = *recording_;
  const int slot = tape.slot_of("backward", output);
  tape.slots[slot].add("backward", output_grad);
  if (output_grad.numel() == 1) tape.loss_grad = output_grad;
  frame_->recording = nullptr;
  tape.saver = nullptr;
  try {
    tape.run_backward();
  } catch (...) {
    for (const Slot& partial : tape.slots) {
      if (partial.leaf) for_writing(partial.leaf).has_grad = false;
    }
    tape = {};
    throw;
  }
  tape.slots.clear();
  tape.loss_grad = {};
}

// The backward pass. A node is destroyed as soon as it has run, which frees what it saved.
void Recording::run_backward() {
  const NoGrad guard;  // The ops within derivatives are not recorded.
  while (!nodes.empty()) {
    Node node = std::move(nodes.back());
    nodes.pop_back();
    run(node);
    for (const Node::Input& input : node.inputs) {
      const Leaf* leaf = input.slot == kNoSlot ? nullptr : slots[input.slot].leaf.get();
      if (leaf != nullptr && --uses[leaf] == 0 && on_gradient) on_gradient(var_at(input.slot, leaf->value));
    }
  }
}

void Recording::run(Node& node) {
  const auto outputs = [&] { return std::span(slots).subspan(node.first_output, node.output_count); };
  if (std::ranges::none_of(outputs(), [](const Slot& slot) { return slot.grad.defined(); })) return;
  // The derivative allocates in its op's scope, and draws the random numbers of its op's step.
  const Scope restore_on_exit("");
  current_scope() = node.scope;
  std::optional<random::ScopedState> same_step;
  if (random::state().step != node.random_step) same_step.emplace(random::state().at_step(node.random_step));

  for (const auto& value : node.saved) value->prepare(node.op);
  for (Slot& slot : outputs()) {
    if (!slot.grad.defined()) slot.grad = Tensor::zeros(slot.shape, slot.dtype, slot.device);
  }
  Backward pass(*this, node);
  node.derivative(pass);
  report_backward(*this, node);
  for (Slot& slot : outputs()) slot.grad = {};
}

GradTarget Slot::target() {
  if (leaf) return grad_target(leaf);
  if (!grad.defined()) return {grad = Tensor::empty(shape, dtype, device), false};
  // A contribution that was kept without a copy may be another slot's gradient too.
  if (grad.storage().use_count() > 1 || grad.storage()->is_borrowed() || !grad.is_contiguous())
    grad = grad.clone();
  return {grad, true};
}

void Slot::add(const char* op, const Tensor& contribution) {
  require(contribution.defined() && contribution.shape() == shape && contribution.device() == device, op,
          ": a gradient of ", contribution, " does not fit a value of shape ", shape, " on ", device);
  if (!leaf && !grad.defined()) {
    grad = contribution.to(dtype);
  } else {
    target().put(contribution);
  }
}

void SavedValue::hold(const Tensor& tensor) {
  tensor_ = tensor;
  if (!tensor_.defined()) return;
  tensor_.storage()->change_savers(+1);
  version_ = tensor_.storage()->version;
}

SavedValue::~SavedValue() {
  if (tensor_.defined()) tensor_.storage()->change_savers(-1);
}

void SavedValue::prepare(const char* op) {
  require(!tensor_.defined() || tensor_.storage()->version == version_, op, ": the saved tensor '", name_,
          "' was changed in place between forward and backward");
}

const Tensor& Backward::saved(std::string_view name) const {
  for (const auto& value : node_.saved) {
    if (value->name() == name) return value->tensor();
  }
  fail(node_.op, ": no tensor was saved as '", name, "'");
}

const Tensor& Backward::output_grad(int output) const {
  require(0 <= output && output < node_.output_count, node_.op, ": there is no output ", output);
  return tape_.slots[node_.first_output + output].grad;
}

Tensor Backward::own_output_grad(int output) {
  output_grad(output);  // checks the index
  return dense(tape_.slots[node_.first_output + output].target().tensor);
}

const Tensor& Backward::loss_grad() const { return tape_.loss_grad; }

const Shape& Backward::input_shape(int input) const {
  require(0 <= input && input < std::ssize(node_.inputs), node_.op, ": there is no input ", input);
  return node_.inputs[input].shape;
}

bool Backward::needs_grad(int input) const {
  input_shape(input);  // checks the index
  return node_.inputs[input].slot != kNoSlot;
}

Slot& Backward::input_slot(int input) const {
  require(needs_grad(input), node_.op, ": input ", input, " needs no gradient; ask needs_grad first");
  return tape_.slots[node_.inputs[input].slot];
}

void Backward::add_grad(int input, const Tensor& contribution) {
  if (needs_grad(input)) input_slot(input).add(node_.op, contribution);
}

GradTarget Backward::input_grad(int input) { return input_slot(input).target(); }

std::pair<GradTarget, Tensor> Backward::input_grad_by_rows(int input) {
  const std::shared_ptr<Leaf>& leaf = input_slot(input).leaf;
  if (!leaf) return {input_grad(input), {}};
  return {grad_target(leaf, /*marks_rows=*/true), leaf->used_rows};
}

bool Backward::has_distinct_inputs() const {
  std::set<const void*> seen;
  return std::ranges::all_of(node_.inputs, [&](const Node::Input& input) {
    if (input.slot == kNoSlot) return true;
    const Slot& slot = tape_.slots[input.slot];
    return seen.insert(slot.leaf ? static_cast<const void*>(slot.leaf.get()) : &slot).second;
  });
}

}  // namespace ft
