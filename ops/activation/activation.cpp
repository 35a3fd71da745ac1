#include "flashtape/ops/activation/activation.h"

#include "flashtape/autograd/tape.h"
#include "flashtape/core/host_values.h"
#include "flashtape/ops/activation/formulas.h"

namespace ft {
namespace {

template <class Function>
Var elementwise(const char* op, const Var& x, const Function& function) {
  require_floating(op, x.value());
  return detail::record_elementwise<detail::LibraryCompiler>(op, function, x.dtype(), ~0U, x);
}

template <template <class> class Function>
Var activate(const char* op, const Var& x) {
  return elementwise(op, x, detail::Activation<Function>());
}

template <template <class> class Function>
Var gate(const char* op, const Var& x) {
  require_floating(op, x.value());
  require(x.rank() >= 1 && x.dim(-1) % 2 == 0, op, ": expected x [..., 2 N], got ", x.shape());
  return record(op, {x}, detail::apply_gates<Function>(x.value()), {{"x", x.value()}}, [](Backward& pass) {
    pass.add_grad(0, detail::gates_backward<Function>(pass.saved("x"), pass.output_grad()));
  });
}

}  // namespace

Var exp(const Var& x) { return activate<detail::Exp>("exp", x); }
Var log(const Var& x) { return activate<detail::Log>("log", x); }
Var sqrt(const Var& x) { return activate<detail::Sqrt>("sqrt", x); }
Var abs(const Var& x) { return activate<detail::Abs>("abs", x); }
Var sin(const Var& x) { return activate<detail::Sin>("sin", x); }
Var cos(const Var& x) { return activate<detail::Cos>("cos", x); }
Var pow(const Var& x, double exponent) {
  detail::note_host_values(exponent);
  return elementwise("pow", x, detail::Power(exponent));
}
Var tanh(const Var& x) { return activate<detail::Tanh>("tanh", x); }
Var sigmoid(const Var& x) { return activate<detail::Sigmoid>("sigmoid", x); }
Var log_sigmoid(const Var& x) { return activate<detail::LogSigmoid>("log_sigmoid", x); }
Var relu_squared(const Var& x) { return activate<detail::ReluSquared>("relu_squared", x); }
Var relu(const Var& x) { return activate<detail::Relu>("relu", x); }
Var silu(const Var& x) { return activate<detail::Silu>("silu", x); }
Var gelu(const Var& x) { return activate<detail::Gelu>("gelu", x); }
Var gelu_erf(const Var& x) { return activate<detail::GeluErf>("gelu_erf", x); }

Var clamp(const Var& x, double low, double high) {
  detail::note_host_values(low, high);
  return elementwise("clamp", x, detail::Clamp(low, high));
}

Var swiglu(const Var& x) { return gate<detail::Silu>("swiglu", x); }
Var geglu(const Var& x) { return gate<detail::Gelu>("geglu", x); }

}  // namespace ft
