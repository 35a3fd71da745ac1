#include "flashtape/autograd/observer.h"

#include <utility>

#include "flashtape/core/storage.h"

namespace ft {
namespace {

thread_local std::vector<Observer*> observers;
thread_local bool notifying = false;
thread_local double unreported_flops = 0;

}  // namespace

Observer::Observer(std::function<void(const OpEvent&)> on_op) : on_op_(std::move(on_op)) {
  observers.push_back(this);
  unreported_flops = 0;
}

Observer::~Observer() { std::erase(observers, this); }

bool Observer::any() { return !observers.empty() && !notifying; }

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
  for (const Observer* observer : observers) observer->on_op_(event);
}

void detail::count_flops(double flops) { unreported_flops += flops; }

}  // namespace ft
