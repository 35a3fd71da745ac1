// Activation recomputation: two ways to trade time for memory. Both call `fn` again during backward, with the
// same random numbers, so the gradients are bit for bit the same. They keep a copy of `fn`, so whatever it
// refers to must live until then. Backward throws if a tensor that `fn` read has been changed in place.
#pragma once

#include <utility>

#include "flashtape/autograd/tape.h"

namespace ft {
namespace detail {

using Function = std::function<Var(const std::vector<Var>&)>;
Var checkpoint_call(const Function& fn, const std::vector<Var>& inputs);
Var rebuildable_call(const Function& fn, const std::vector<Var>& inputs);

// Whether backward will need the gradient of `x`. Unlike Tape::records, this also holds in the runs of a
// recomputed function that no tape records. An op that picks its kernel by it therefore picks the same one
// each time.
bool will_need_gradient(const Var& x);

template <class F, size_t... I>
Function spread(const F& fn, std::index_sequence<I...> /*inputs*/) {
  return [fn](const std::vector<Var>& inputs) -> Var { return fn(inputs[I]...); };
}

}  // namespace detail

// Returns fn(inputs...), but the tape saves only the inputs. Backward runs `fn` again and differentiates that
// second run. Gradients flow only through the result: using any other Var from inside `fn` on the tape is an
// error.
template <class F, class... Inputs>
Var checkpoint(const F& fn, const Inputs&... inputs) {
  return detail::checkpoint_call(detail::spread(fn, std::index_sequence_for<Inputs...>()), {inputs...});
}

// Returns fn(inputs...), whose ops are recorded as usual. But a later op that would save the result, or a
// view of it, keeps `fn` and the inputs instead. Backward recomputes the result once, when it is first
// needed.
template <class F, class... Inputs>
Var rebuildable(const F& fn, const Inputs&... inputs) {
  return detail::rebuildable_call(detail::spread(fn, std::index_sequence_for<Inputs...>()), {inputs...});
}

}  // namespace ft
