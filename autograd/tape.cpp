#include "flashtape/autograd/tape.h"

#include <algorithm>
#include <atomic>

#include "flashtape/core/storage.h"

namespace ft {
namespace {

constexpr int kNoSlot = -1;  // of an input that needs no gradient

thread_local std::vector<Tape*> live_tapes;  // the last one records

// A saved tensor, booked as such in the ledger for as long as this lives.
class Kept {
 public:
  explicit Kept(const Saved& saved) : saved_(saved) {
    if (!saved_.tensor.defined()) return;
    saved_.tensor.storage()->change_savers(+1);
    version_ = saved_.tensor.storage()->version;
  }
  Kept(Kept&&) noexcept = default;
  ~Kept() {
    if (saved_.tensor.defined()) saved_.tensor.storage()->change_savers(-1);
  }

  const Saved* operator->() const { return &saved_; }
  bool changed() const { return saved_.tensor.defined() && saved_.tensor.storage()->version != version_; }

 private:
  Saved saved_;
  uint64_t version_ = 0;
};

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

struct Tape::Node {
  struct Input {
    int slot;
    Shape shape;
  };

  const char* op;
  const std::string* scope;
  std::vector<Input> inputs;
  int first_output;
  int output_count;
  std::vector<Kept> saved;
  std::function<void(Backward&)> derivative;
};

// The gradient of one Var. It describes the value without keeping it alive.
struct Tape::Slot {
  explicit Slot(const Var& var)
      : shape(var.shape()), dtype(var.dtype()), device(var.device()), leaf(var.leaf_) {}

  GradTarget target() {
    if (leaf) return target_of(*leaf);
    if (!grad.defined()) return {grad = Tensor::empty(shape, dtype, device), false};
    // A contribution that was kept without a copy may be another slot's gradient too.
    if (grad.storage().use_count() > 1 || !grad.is_contiguous()) grad = grad.clone();
    return {grad, true};
  }

  void add(const char* op, const Tensor& contribution) {
    require(contribution.defined() && contribution.shape() == shape && contribution.device() == device, op,
            ": a gradient of ", contribution, " does not fit a value of shape ", shape, " on ", device);
    if (!leaf && !grad.defined()) {
      grad = contribution.to(dtype);
    } else {
      target().put(contribution);
    }
  }

  Shape shape;
  DType dtype;
  Device device;
  std::shared_ptr<detail::Leaf> leaf;  // a parameter's gradient goes straight there
  Tensor grad;
};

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

std::vector<Var> Tape::append(const char* op, const std::vector<Var>& inputs,
                              const std::vector<Tensor>& outputs, std::initializer_list<Saved> saved,
                              std::function<void(Backward&)> derivative) {
  std::vector<Var> results(outputs.begin(), outputs.end());
  if (live_tapes.empty() || live_tapes.back()->spent_) return results;
  if (std::none_of(inputs.begin(), inputs.end(), std::mem_fn(&Var::requires_grad))) return results;

  Tape& tape = *live_tapes.back();
  Node node{op, detail::current_scope(), {}, 0, static_cast<int>(outputs.size()), {}, std::move(derivative)};
  for (const Var& input : inputs) node.inputs.push_back({tape.slot_of(op, input), input.shape()});
  for (const Saved& tensor : saved) node.saved.emplace_back(tensor);
  node.first_output = static_cast<int>(tape.slots_.size());
  for (Var& result : results) {
    result.tape_ = tape.serial_;
    result.slot_ = static_cast<int>(tape.slots_.size());
    tape.slots_.emplace_back(result);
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
  for (; !nodes_.empty(); nodes_.pop_back()) run(nodes_.back());
  slots_.clear();
}

void Tape::run(Node& node) {
  const auto first = slots_.begin() + node.first_output;
  const auto last = first + node.output_count;
  if (std::none_of(first, last, [](const Slot& slot) { return slot.grad.defined(); })) return;
  for (const Kept& kept : node.saved) {
    require(!kept.changed(), node.op, ": the saved tensor '", kept->name,
            "' was changed in place between forward and backward");
  }
  const Scope restore_on_exit("");
  detail::current_scope() = node.scope;
  for (auto slot = first; slot != last; ++slot) {
    if (!slot->grad.defined()) slot->grad = Tensor::zeros(slot->shape, slot->dtype, slot->device);
  }
  Backward pass(*this, node);
  node.derivative(pass);
  for (auto slot = first; slot != last; ++slot) slot->grad = {};
}

const Tensor& Backward::saved(std::string_view name) const {
  for (const Kept& kept : node_.saved) {
    if (kept->name == name) return kept->tensor;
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
