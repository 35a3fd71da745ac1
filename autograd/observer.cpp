#include "flashtape/autograd/observer.h"

#include <utility>

#include "flashtape/autograd/recording.h"
#include "flashtape/core/host_values.h"
#include "flashtape/core/storage.h"

namespace ft {
namespace {

using Callback = std::function<void(const OpEvent&)>;

thread_local std::vector<std::weak_ptr<Callback>>
    observers;  // weak, since any thread may destroy an Observer
thread_local bool notifying = false;
thread_local double unreported_flops = 0;

}  // namespace

Observer::Observer(Callback on_op) : on_op_(std::make_shared<Callback>(std::move(on_op))) {
  observers.push_back(on_op_);
  unreported_flops = 0;
}

bool Observer::any() {
  if (notifying) return false;
  std::erase_if(observers, [](const std::weak_ptr<Callback>& observer) { return observer.expired(); });
  return !observers.empty();
}

void Observer::notify(OpEvent event) {
  if (!any()) return;
  for (auto* tensors : {&event.read, &event.written})
    std::erase_if(*tensors, [](const Tensor& x) { return !x.defined(); });
  event.scope = *detail::current_scope();
  event.flops = std::exchange(unreported_flops, 0);
  struct Guard {
    ~Guard() { notifying = false; }
  } const guard;
  notifying = true;
  for (const std::weak_ptr<Callback>& observer : observers) {
    if (const std::shared_ptr<Callback> on_op = observer.lock()) (*on_op)(event);
  }
}

void detail::report_forward(const char* op, const std::vector<Var>& inputs,
                            const std::vector<Tensor>& outputs) {
  note_host_values(reinterpret_cast<uintptr_t>(op), outputs.empty() ? 0 : outputs[0].numel());
  if (!Observer::any()) return;
  const auto is_of_a_model = [](const Var& x) { return x.requires_grad() || x.origin().leaf; };
  OpEvent event{op, false, std::ranges::any_of(inputs, is_of_a_model), {}, outputs};
  for (const Var& input : inputs) event.read.push_back(input.value());
  Observer::notify(std::move(event));
}

void detail::report_backward(const Recording& tape, const Node& node) {
  if (!Observer::any()) return;
  OpEvent event{node.op, true, true, {}, {}};
  for (const auto& value : node.saved) {
    event.read.push_back(value->tensor());
    if (value->tensor().defined()) event.saved.push_back({value->name(), value->tensor()});
  }
  for (int output = 0; output < node.output_count; ++output)
    event.read.push_back(tape.slots[node.first_output + output].grad);
  // A checkpoint writes no gradient itself: the nodes that it has just recorded will.
  const bool writes_gradients = std::string_view(node.op) != "checkpoint";
  for (const Node::Input& input : node.inputs) {
    if (input.slot == kNoSlot || !writes_gradients) continue;
    const Slot& slot = tape.slots[input.slot];
    event.written.push_back(slot.leaf && slot.leaf->has_grad ? slot.leaf->grad : slot.grad);
  }
  Observer::notify(std::move(event));
}

void detail::count_flops(double flops) { unreported_flops += flops; }

}  // namespace ft
