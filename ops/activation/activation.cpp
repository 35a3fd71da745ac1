#include "flashtape/ops/activation/activation.h"

#include "flashtape/autograd/tape.h"
#include "flashtape/ops/activation/formulas.h"

namespace ft {
namespace {

template <template <class> class Function>
Var activate(const char* op, const Var& x) {
  using Formula = detail::Activation<Function>;
  require_floating(op, x.value());
  return record(op, {x}, detail::map(Formula(), x.value()), {{"x", x.value()}}, [](Backward& pass) {
    pass.add_grad(0, detail::map(Formula(), pass.saved("x"), pass.output_grad()));
  });
}

}  // namespace

Var exp(const Var& x) { return activate<detail::Exp>("exp", x); }
Var log(const Var& x) { return activate<detail::Log>("log", x); }
Var sqrt(const Var& x) { return activate<detail::Sqrt>("sqrt", x); }
Var tanh(const Var& x) { return activate<detail::Tanh>("tanh", x); }
Var sigmoid(const Var& x) { return activate<detail::Sigmoid>("sigmoid", x); }
Var relu(const Var& x) { return activate<detail::Relu>("relu", x); }
Var silu(const Var& x) { return activate<detail::Silu>("silu", x); }
Var gelu(const Var& x) { return activate<detail::Gelu>("gelu", x); }

}  // namespace ft
