// Two ways to trade time for memory. Both call `fn` again during backward, with the same random numbers, so
// the gradients do not change by a bit. They keep a copy of `fn`, and what that refers to must live until
// then. Backward throws if a tensor that `fn` read has been changed in place.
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

// fn(inputs...), for which the tape saves only the inputs. Backward replays it, and then goes through it.
// Gradients flow through the result alone: another Var that leaves `fn` is an error to use on the tape.
template <class F, class... Inputs>
Var checkpoint(const F& fn, const Inputs&... inputs) {
  return detail::checkpoint_call(detail::spread(fn, std::index_sequence_for<Inputs...>()), {inputs...});
}

// fn(inputs...), recorded as usual. But an op that saves the result, or a view of it, keeps instead the
// recipe for it: `fn` and the inputs. Backward rebuilds it once, when the first of those ops needs it.
template <class F, class... Inputs>
Var rebuildable(const F& fn, const Inputs&... inputs) {
  return detail::rebuildable_call(detail::spread(fn, std::index_sequence_for<Inputs...>()), {inputs...});
}

}  // namespace ft
