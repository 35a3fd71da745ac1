#include "flashtape/core/random.h"

#include <array>

#include "flashtape/core/kernel.h"
#include "flashtape/core/philox.h"

namespace ft::random {
namespace {

thread_local State current;
thread_local std::array<Tensor, 2> step_on_device;  // made when a device first draws

}  // namespace

State state() { return current; }

void set_state(const State& state) {
  for (const Tensor& step : step_on_device) {
    if (step.defined() && state.step != current.step) step.fill(state.step);
  }
  current = state;
}

State fork(uint64_t index) {
  // Ops count their keys from 0, so these count from the other end.
  return {.seed = detail::Philox(current.seed).bits64(~index), .step = current.step};
}

Stream next_stream(Device device) {
  if (detail::dry_run()) return {current.op++, &current.step, current.step};
  Tensor& step = step_on_device[static_cast<size_t>(device)];
  if (!step.defined()) step = Tensor::full({}, current.step, DType::i32, device);
  return {detail::Philox(current.seed).bits64(current.op++), step.data<int32_t>(), current.step};
}

Tensor normal(const Shape& shape, double deviation, DType dtype, Device device) {
  require(is_floating(dtype), "normal: expected a floating dtype, got ", dtype);
  const Stream stream = next_stream(device);
  if (deviation == 0) return Tensor::zeros(shape, dtype, device);
  const Tensor out = Tensor::empty(shape, DType::f32, device);
  const detail::DrawNormal draw{stream, static_cast<float>(deviation), out.numel(),
                                out.mutable_data<float>()};
  detail::run(device, detail::Each<detail::DrawNormal>{detail::ceil_div(out.numel(), 4), draw});
  return out.to(dtype);
}

Tensor uniform(const Shape& shape, double low, double high, DType dtype, Device device) {
  require(is_floating(dtype), "uniform: expected a floating dtype, got ", dtype);
  const auto least = static_cast<float>(low), bound = static_cast<float>(high);
  require(least < bound && std::isfinite(bound - least),
          "uniform: expected finite bounds with low < high, got ", low, " and ", high);
  const Stream stream = next_stream(device);
  const Tensor out = Tensor::empty(shape, DType::f32, device);
  const detail::DrawUniform draw{stream, least, bound - least, std::nextafter(bound, least),
                                 out.mutable_data<float>()};
  detail::run(device, detail::Each<detail::DrawUniform>{out.numel(), draw});
  return out.to(dtype);
}

Tensor integers(const Shape& shape, int32_t bound, Device device) {
  require(bound > 0, "integers: the bound must be positive, got ", bound);
  const Stream stream = next_stream(device);
  Tensor out = Tensor::empty(shape, DType::i32, device);
  const detail::DrawInteger draw{stream, static_cast<uint64_t>(bound), out.mutable_data<int32_t>()};
  detail::run(device, detail::Each<detail::DrawInteger>{out.numel(), draw});
  return out;
}

}  // namespace ft::random
