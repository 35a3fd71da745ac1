#include "flashtape/autograd/gradient_check.h"

#include <cmath>
#include <numeric>

#include "flashtape/autograd/tape.h"
#include "flashtape/core/random.h"

namespace ft {

void check_gradients(const std::function<Var(const std::vector<Var>&)>& function,
                     const std::vector<Tensor>& inputs, double tolerance) {
  constexpr double kStep = 1e-6;
  std::vector<Var> vars;
  for (const Tensor& input : inputs) {
    const Tensor host = input.to(Device::cpu);
    vars.push_back(is_floating(host.dtype()) ? Var::parameter(host.to(DType::f64).clone()) : Var(host));
  }
  const random::State start = random::state();

  // Random weights reduce the output to one number, whose gradient depends on every element.
  std::vector<double> weights;
  {
    Tape tape;
    const Var output = function(vars);
    require(output.dtype() == DType::f64, "gradient check: the function turned f64 inputs into ",
            output.value());
    const Tensor output_grad = random::normal(output.shape(), 1, DType::f64);
    weights = output_grad.to_vector<double>();
    tape.backward(output, output_grad);
  }
  const auto weighted_output = [&] {
    random::set_state(start);
    const std::vector<double> output = function(vars).value().to_vector<double>();
    return std::inner_product(output.begin(), output.end(), weights.begin(), 0.0);
  };

  for (size_t input = 0; input < vars.size(); ++input) {
    if (!vars[input].requires_grad()) continue;
    const std::vector<double> found = vars[input].grad().to_vector<double>();
    auto* values = vars[input].value().mutable_data<double>();
    for (size_t i = 0; i < found.size(); ++i) {
      const double original = values[i];
      values[i] = original + kStep;
      const double above = weighted_output();
      values[i] = original - kStep;
      const double expected = (above - weighted_output()) / (2 * kStep);
      values[i] = original;
      require(std::abs(found[i] - expected) <= tolerance * std::max(1.0, std::abs(expected)),
              "gradient check: element ", i, " of input ", input, " has gradient ", found[i],
              " on the tape, but ", expected, " by finite differences");
    }
  }
}

}  // namespace ft
