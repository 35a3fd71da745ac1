#include "flashtape/autograd/gradient_check.h"

#include <cmath>
#include <numeric>

#include "flashtape/autograd/tape.h"
#include "flashtape/core/random.h"

namespace ft {
namespace {

std::vector<Var> parameters_in_f64(const std::vector<Tensor>& inputs) {
  std::vector<Var> vars;
  for (const Tensor& input : inputs) {
    const Tensor host = input.to(Device::cpu);
    vars.push_back(is_floating(host.dtype()) ? Var::parameter(host.to(DType::f64).clone()) : Var(host));
  }
  return vars;
}

// The same values, in every second element of a buffer.
Tensor with_gaps(const Tensor& x) {
  Tensor spread = Tensor::zeros({x.numel(), 2}, x.dtype()).select(1, 0).reshape(x.shape());
  spread.copy_from(x);
  return spread;
}

}  // namespace

void check_gradients(const std::function<Var(const std::vector<Var>&)>& function,
                     const std::vector<Tensor>& inputs, double tolerance) {
  constexpr double kStep = 1e-6;
  const random::State start = random::state();
  const auto call = [&](const std::vector<Var>& vars) {
    random::set_state(start);
    return function(vars);
  };
  const std::vector<Var> vars = parameters_in_f64(inputs), twins = parameters_in_f64(inputs);
  const Tensor output = call(vars).value();
  require(output.dtype() == DType::f64, "gradient check: the function turned f64 inputs into ", output);

  // Random weights reduce the output to one number, whose gradient depends on every element.
  const Tensor output_grad = random::normal(output.shape(), 1, DType::f64);
  const std::vector<double> weights = output_grad.to_vector<double>();
  for (const bool strided : {false, true}) {
    Tape tape;
    tape.backward(call(strided ? twins : vars), strided ? with_gaps(output_grad) : output_grad.clone());
  }
  const auto weighted_output = [&] {
    const std::vector<double> values = call(vars).value().to_vector<double>();
    return std::inner_product(values.begin(), values.end(), weights.begin(), 0.0);
  };

  for (size_t input = 0; input < vars.size(); ++input) {
    if (!vars[input].requires_grad()) continue;
    const std::vector<double> found = vars[input].grad().to_vector<double>(),
                              found_strided = twins[input].grad().to_vector<double>();
    auto* values = vars[input].value().mutable_data<double>();
    for (size_t i = 0; i < found.size(); ++i) {
      const double original = values[i];
      values[i] = original + kStep;
      const double above = weighted_output();
      values[i] = original - kStep;
      const double expected = (above - weighted_output()) / (2 * kStep);
      values[i] = original;
      const auto compare = [&](double gradient, const char* hint) {
        require(std::abs(gradient - expected) <= tolerance * std::max(1.0, std::abs(expected)),
                "gradient check: element ", i, " of input ", input, " has gradient ", gradient,
                " on the tape, but ", expected, " by finite differences", hint);
      };
      compare(found[i], "");
      compare(found_strided[i], ", when the output's gradient is strided; read it through contiguous()");
    }
  }
}

}  // namespace ft
