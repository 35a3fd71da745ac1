#include "flashtape/autograd/tape.h"

#include <algorithm>
#include <atomic>
#include <span>

#include "flashtape/autograd/node.h"
#include "flashtape/autograd/observer.h"
#include "flashtape/core/storage.h"

namespace ft {
namespace {

using detail::Kept;
using detail::kNoSlot;

thread_local std::vector<Tape*> live_tapes;  // the last one records

GradTarget target_of(detail::Leaf& leaf) {
  const Tensor& value = leaf.value;
  if (!leaf.grad.defined()) {
    leaf.grad = Tensor::empty(value.shape(), accumulator_of(value.dtype()), value.device(), Role::gradient);
  }
  return {leaf.grad, std::exchange(leaf.has_grad, true)};
}

}  // namespace

Var Var::parameter(Tensor value) {
  require_floating("parameter", value);
  Var result;
  result.leaf_ = std::make_shared<detail::Leaf>();
  result.leaf_->value = std::move(value);
  return result;
}

const Tensor& Var::grad() const {
  require(leaf_ != nullptr, "grad: only parameters keep a gradient; make one with Var::parameter");
  if (const GradTarget target = target_of(*leaf_); !target.accumulate) target.tensor.fill(0);
  return leaf_->grad;
}

void Var::zero_grad() const {
  if (leaf_) leaf_->has_grad = false;
}

GradTarget Tape::Slot::target() {
  if (leaf) return target_of(*leaf);
  if (!grad.defined()) return {grad = Tensor::empty(shape, dtype, device), false};
  // A contribution that was kept without a copy may be another slot's gradient too.
  if (grad.storage().use_count() > 1 || !grad.is_contiguous()) grad = grad.clone();
  return {grad, true};
}

void Tape::Slot::add(const char* op, const Tensor& contribution) {
  require(contribution.defined() && contribution.shape() == shape && contribution.device() == device, op,
          ": a gradient of ", contribution, " does not fit a value of shape ", shape, " on ", device);
  if (!leaf && !grad.defined()) {
    grad = contribution.to(dtype);
  } else {
    target().put(contribution);
  }
}

Tape::Tape() {
  static std::atomic<uint64_t> tapes_made = 0;
  serial_ = ++tapes_made;
  live_tapes.push_back(this);
}

Tape::~Tape() { std::erase(live_tapes, this); }

int Tape::slot_of(const char* op, const Var& var) {
  if (!var.requires_grad()) return kNoSlot;
  if (var.leaf_) {
    slots_.emplace_back(var);
    return static_cast<int>(slots_.size()) - 1;
  }
  require(var.tape_ == serial_, op, ": an input was recorded on another tape, or one that has ended; ",
          "use its value() to treat it as a constant");
  return var.slot_;
}

Var Tape::var_at(int slot, const Tensor& value) const {
  Var var(value);
  if (slot == kNoSlot) return var;
  var.leaf_ = slots_[slot].leaf;
  var.tape_ = serial_;
  var.slot_ = slot;
  return var;
}

Tape* Tape::active() {
  Tape* tape = live_tapes.empty() ? nullptr : live_tapes.back();
  return tape != nullptr && !tape->spent_ && tape->listing_ == nullptr ? tape : nullptr;
}

bool Tape::records(const std::vector<Var>& inputs) {
  return active() != nullptr && std::ranges::any_of(inputs, &Var::requires_grad);
}

std::vector<Var> Tape::append(const char* op, const std::vector<Var>& inputs,
                              const std::vector<Tensor>& outputs, std::initializer_list<Saved> saved,
                              std::function<void(Backward&)> derivative) {
  std::vector<Var>* listing = live_tapes.empty() ? nullptr : live_tapes.back()->listing_;
  if (Observer::any() && derivative) {
    OpEvent event{
        op, false, listing != nullptr || std::ranges::any_of(inputs, &Var::requires_grad), {}, outputs};
    for (const Var& input : inputs) event.read.push_back(input.value());
    Observer::notify(std::move(event));
  }
  if (listing != nullptr) std::ranges::copy_if(inputs, std::back_inserter(*listing), &Var::requires_grad);
  std::vector<Var> results(outputs.begin(), outputs.end());
  if (!records(inputs)) return results;

  Tape& tape = *active();
  Node node{.op = op, .scope = detail::current_scope(), .derivative = std::move(derivative)};
  for (const Var& input : inputs) node.inputs.push_back({tape.slot_of(op, input), input.shape()});
  for (const Var& input : inputs) tape.uses_[input.leaf_.get()] += input.leaf_ ? 1 : 0;
  for (const Saved& tensor : saved) node.saved.push_back(tape.keep(tensor));
  node.first_output = static_cast<int>(tape.slots_.size());
  node.output_count = static_cast<int>(outputs.size());
  for (Var& result : results) {
    tape.slots_.emplace_back(result);
    result = tape.var_at(static_cast<int>(tape.slots_.size()) - 1, result.value());
  }
  tape.nodes_.push_back(std::move(node));
  return results;
}

void Tape::backward(const Var& loss) {
  require(loss.defined() && loss.value().numel() == 1, "backward: expected a loss of one element, got ",
          loss.value(), "; reduce it, or pass its gradient");
  backward(loss, Tensor::full(loss.shape(), 1, loss.dtype(), loss.device()));
}

void Tape::backward(const Var& output, const Tensor& output_grad) {
  require(!spent_, "backward: it has already run on this tape, and freed what was saved; use a new Tape");
  require(output.requires_grad(),
          "backward: the output depends on no parameter, or was computed with no Tape");
  const int slot = slot_of("backward", output);
  slots_[slot].add("backward", output_grad);
  spent_ = true;
  recipes_.clear();
  // On top for the while, so that a replay records here, and a derivative nowhere.
  const std::unique_ptr<Tape, void (*)(Tape*)> on_top(live_tapes.emplace_back(this),
                                                      [](Tape*) { live_tapes.pop_back(); });
  while (!nodes_.empty()) {
    Node node = std::move(nodes_.back());
    nodes_.pop_back();
    run(node);
    for (const Node::Input& input : node.inputs) {
      const detail::Leaf* leaf = input.slot == kNoSlot ? nullptr : slots_[input.slot].leaf.get();
      if (leaf != nullptr && --uses_[leaf] == 0 && hook_) hook_(var_at(input.slot, leaf->value));
    }
  }
  slots_.clear();
}

void Tape::run(Node& node) {
  const auto outputs = [&] { return std::span(slots_).subspan(node.first_output, node.output_count); };
  if (std::ranges::none_of(outputs(), [](const Slot& slot) { return slot.grad.defined(); })) return;
  const Scope restore_on_exit("");
  detail::current_scope() = node.scope;
  for (Kept& kept : node.saved) kept.get(node.op);
  for (Slot& slot : outputs()) {
    if (!slot.grad.defined()) slot.grad = Tensor::zeros(slot.shape, slot.dtype, slot.device);
  }
  if (node.replay) {
    replay(node);
  } else {
    Backward pass(*this, node);
    node.derivative(pass);
  }
  if (Observer::any()) report(node);
  for (Slot& slot : outputs()) slot.grad = {};
}

void Tape::report(const Node& node) const {
  OpEvent event{node.op, true, true, {}, {}};
  for (const Kept& kept : node.saved) {
    event.read.push_back(kept.peek());
    if (kept.peek().defined()) event.saved.push_back({kept.name(), kept.peek()});
  }
  for (int output = 0; output < node.output_count; ++output)
    event.read.push_back(slots_[node.first_output + output].grad);
  for (const Node::Input& input : node.inputs) {
    if (input.slot == kNoSlot || node.replay) continue;
    const Slot& slot = slots_[input.slot];
    event.written.push_back(slot.leaf && slot.leaf->has_grad ? slot.leaf->grad : slot.grad);
  }
  Observer::notify(std::move(event));
}

const Tensor& Backward::saved(std::string_view name) const {
  for (const Kept& kept : node_.saved) {
    if (kept.name() == name) return kept.peek();
  }
  fail(node_.op, ": no tensor was saved as '", name, "'");
}

const Tensor& Backward::output_grad(int output) const {
  require(0 <= output && output < node_.output_count, node_.op, ": there is no output ", output);
  return tape_.slots_[node_.first_output + output].grad;
}

const Shape& Backward::input_shape(int input) const {
  require(0 <= input && input < std::ssize(node_.inputs), node_.op, ": there is no input ", input);
  return node_.inputs[input].shape;
}

bool Backward::needs_grad(int input) const {
  input_shape(input);  // checks the index
  return node_.inputs[input].slot != kNoSlot;
}

Tape::Slot& Backward::input_slot(int input) const {
  require(needs_grad(input), node_.op, ": input ", input, " needs no gradient; ask needs_grad first");
  return tape_.slots_[node_.inputs[input].slot];
}

void Backward::add_grad(int input, const Tensor& contribution) {
  if (needs_grad(input)) input_slot(input).add(node_.op, contribution);
}

GradTarget Backward::input_grad(int input) { return input_slot(input).target(); }

}  // namespace ft
