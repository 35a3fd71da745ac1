// What wide.cpp and every_op.cpp share.
#pragma once

#include <flashtape/flashtape.h>

#include <algorithm>
#include <chrono>

using ft::Tensor;
using ft::Var;
using Vars = std::vector<Var>;
using Op = std::function<Var(const Vars&)>;

// The median of five bursts after two to warm up, as wide.py times PyTorch.
inline double median_ms(ft::Device device, const std::function<void()>& work, int burst) {
  std::vector<double> times;
  for (int round = 0; round < 7; ++round) {
    ft::synchronize(device);
    const auto start = std::chrono::steady_clock::now();
    for (int i = 0; i < burst; ++i) work();
    ft::synchronize(device);
    times.push_back(
        std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count() / burst);
  }
  std::sort(times.begin() + 2, times.end());
  return times[4];
}

// The floating inputs are intermediate results, as in a model, so that no gradient is added to a parameter's
// buffer. An op whose result has no gradient runs forward only.
inline std::function<void()> forward_and_backward(const std::vector<Tensor>& values, const Op& op,
                                                  bool contiguous_gradients) {
  const Var anchor = Var::parameter(Tensor::zeros({1}, ft::DType::f32, values[0].device()));
  const auto finish = [contiguous_gradients](ft::Backward& pass) {
    if (contiguous_gradients) pass.output_grad().contiguous();
  };
  return [=, gradient = Tensor()]() mutable {
    ft::Tape tape;
    Vars inputs;
    for (const Tensor& x : values)
      inputs.push_back(is_floating(x.dtype()) ? ft::record("source", {anchor}, x, {}, finish) : x);
    const Var result = op(inputs);
    if (!result.requires_grad()) return;
    if (!gradient.defined())
      gradient = ft::random::normal(result.shape(), 1, result.dtype(), result.device());
    tape.backward(result, gradient);
  };
}
