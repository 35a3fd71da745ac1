#include "flashtape/ops/map/map.h"

#include "flashtape/core/host_values.h"

namespace ft::detail {

const char* saved_name(size_t input, size_t count) {
  return count == 1 ? "x" : std::array{"a", "b", "c", "d", "e", "f"}.at(input);
}

Tensor elementwise_result(const char* op, const Loops& loops, std::span<const Tensor> inputs, DType dtype) {
  Shape shape;
  for (const Tensor& x : inputs) shape = broadcast_shapes(op, shape, x.shape());
  const Tensor& largest = largest_of(inputs);
  std::vector<Tensor> operands{largest.shape() == shape ? empty_in_order_of(largest, shape, dtype)
                                                        : Tensor::empty(shape, dtype, largest.device())};
  operands.insert(operands.end(), inputs.begin(), inputs.end());
  run_loops(loops, shape, operands);
  return operands[0];
}

void add_elementwise_grads(Backward& pass, const Tensor& dy, const Loops& plain, const Loops& summing) {
  const int count = plain.outputs;
  std::vector<Tensor> operands(count);
  operands.push_back(dy);
  for (int i = 0; i < count; ++i) {
    const Tensor& x = pass.saved(saved_name(i, count));
    operands.push_back(x.defined() ? x : dy);
  }
  const Tensor model = largest_of(operands);
  bool sums = false;
  for (int i = 0; i < count; ++i) {
    if (!pass.needs_grad(i)) continue;
    const DType dtype = operands[count + 1 + i].dtype();
    const bool was_broadcast = pass.input_shape(i).numel() != dy.numel();
    operands[i] =
        empty_in_order_of(model, pass.input_shape(i), was_broadcast ? accumulator_of(dtype) : dtype);
    sums |= was_broadcast;
  }
  run_loops(sums ? summing : plain, dy.shape(), operands);
  for (int i = 0; i < count; ++i) pass.add_grad(i, operands[i]);
}

DType checked_map_dtype(const std::vector<Var>& inputs, bool has_gpu_kernels) {
  const auto floating =
      std::ranges::find_if(inputs, [](const Var& x) { return x.defined() && is_floating(x.dtype()); });
  require(floating != inputs.end(), "map: expected at least one floating input, but the first is ",
          inputs[0].value());
  for (const Var& x : inputs) {
    require(x.defined() && x.device() == floating->device() &&
                (!is_floating(x.dtype()) || x.dtype() == floating->dtype()),
            "map: expected one floating dtype and one device, got ", floating->value(), " and ", x.value());
  }
  require(
      floating->device() == Device::cpu || has_gpu_kernels || dry_run(),
      "map: the inputs are on the GPU, but nvcc did not compile this formula; move the call to a .cu file, "
      "or give its file the CMake property LANGUAGE CUDA");
  return floating->dtype();
}

// A part of the formula that reads only small inputs, as 1 + tanh(scale) does, becomes an op of its own. It
// is then computed once for each of its own elements.
Var record_steps(const Steps& steps, const std::vector<Var>& inputs, DType dtype) {
  constexpr int64_t kLeastElements = 1 << 15;  // for which another op pays
  std::vector<Tensor> values;
  std::vector<Shape> shapes;
  Shape shape;
  for (const Var& x : inputs) {
    values.push_back(x.value());
    shape = broadcast_shapes("map", shape, shapes.emplace_back(x.shape()));
  }
  const int small = steps.last_small_value(shapes, shape.numel() / 4);
  if (small >= 0 && shape.numel() >= kLeastElements && values[0].device() == Device::cpu) {
    const std::vector<int> taken = steps.inputs_of(small),
                           still_read = steps.inputs_of(steps.result(), small);
    std::vector<int> kept;
    std::vector<Var> inner, outer;
    for (int i = 0; i < std::ssize(inputs); ++i) {
      const bool is_taken = std::ranges::binary_search(taken, i);
      if (is_taken) inner.push_back(inputs[i]);
      if (!is_taken || std::ranges::binary_search(still_read, i))
        kept.push_back(i), outer.push_back(inputs[i]);
    }
    if (kept.size() < kMaxOutputs) {
      kept.push_back(small);
      outer.push_back(record_steps(steps.between(taken, small), inner, accumulator_of(dtype)));
      return record_steps(steps.between(kept, steps.result()), outer, dtype);
    }
  }
  const Tensor y = elementwise_result("map", steps, values, dtype);
  const auto saved = [&](size_t i) {
    return i < values.size() ? Saved{saved_name(i, values.size()), values[i]} : Saved{"", Tensor()};
  };
  return record_op("map", inputs, {y}, {saved(0), saved(1), saved(2), saved(3), saved(4), saved(5)},
                   [steps, sums = inputs.size() > 1](Backward& pass) {
                     add_elementwise_grads(pass, pass.output_grad(), steps.gradients(false),
                                           steps.gradients(sums));
                   })[0];
}

Number noted(double number) {
  note_host_values(number);
  return Number(number);
}

}  // namespace ft::detail
