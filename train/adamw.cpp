#include "flashtape/train/adamw.h"

#include "flashtape/train/adamw_formulas.h"

namespace ft {

using namespace detail;

AdamW::AdamW(const Parameters& parameters, const AdamWOptions& options)
    : parameters_(parameters), options_(options) {
  require(0 <= options.beta1 && options.beta1 < 1 && 0 <= options.beta2 && options.beta2 < 1,
          "AdamW: the betas must be in [0, 1), got ", options.beta1, " and ", options.beta2);
  require(options.epsilon > 0, "AdamW: epsilon must be positive, got ", options.epsilon);
  require(options.weight_decay >= 0, "AdamW: the weight decay cannot be negative, got ",
          options.weight_decay);
  require(options.clip >= 0, "AdamW: the clipping norm cannot be negative, got ", options.clip);
  const Tensor& master = parameters_.flat().master;
  const auto zeros = [&](const Shape& shape, DType dtype) {
    Tensor result = Tensor::empty(shape, dtype, master.device(), Role::optimizer);
    result.fill(0);
    return result;
  };
  mean_ = zeros(master.shape(), master.dtype());
  variance_ = zeros(master.shape(), master.dtype());
  learning_rate_ = zeros({}, master.dtype());
  steps_ = zeros({}, DType::i32);
  factors_ = zeros({sizeof(AdamWFactors<float>) / sizeof(float)}, master.dtype());
  set_learning_rate(options.learning_rate);
}

void AdamW::set_learning_rate(double rate) {
  require(rate >= 0 && std::isfinite(rate), "AdamW: the learning rate must be 0 or more, got ", rate);
  learning_rate_.fill(rate);
}

double AdamW::gradient_norm() const { return factors_.select(0, 0).item(); }
int AdamW::steps() const { return static_cast<int>(steps_.item()); }

std::map<std::string, Tensor> AdamW::state() const {
  std::map<std::string, Tensor> views{{"steps", steps_}};
  for (const Parameters::Entry& entry : parameters_.entries()) {
    views["mean/" + entry.name] = parameters_.part_of(mean_, entry);
    views["variance/" + entry.name] = parameters_.part_of(variance_, entry);
  }
  return views;
}

// Summed as rows of 128, which the flat buffers are whole multiples of, so that the GPU reads them wide.
Tensor detail::squared_norm(const Tensor& flat) {
  Tensor squares;
  dispatch_floating(flat.dtype(), [&]<class T>() {
    squares =
        sum_terms(flat.device(), 1, flat.numel() / 128, 128, SquareTerm<Real<T>>{{flat.data<Real<T>>()}});
  });
  return sum_to(squares, {1, 1, 1});
}

void AdamW::step() {
  for (const Parameters::Entry& entry : parameters_.entries()) entry.var.grad();  // zeroes any that is stale
  const Parameters::Flat& flat = parameters_.flat();
  const Device device = parameters_.device();
  const Tensor squares = squared_norm(flat.grad);
  dispatch_floating(parameters_.dtype(), [&]<class T>() {
    using R = Real<T>;
    auto* factors = static_cast<AdamWFactors<R>*>(factors_.mutable_raw());
    run_as<T>(device, Each<AdamWStart<R>>{1,
                                          {options_, squares.data<R>(), learning_rate_.data<R>(),
                                           steps_.mutable_data<int32_t>(), factors}});
    const AdamWUpdate<T> update{.beta1 = R(options_.beta1),
                                .beta2 = R(options_.beta2),
                                .epsilon = R(options_.epsilon),
                                .matrix_elements = flat.matrix_elements,
                                .factors = factors,
                                .grad = flat.grad.data<R>(),
                                .master = flat.master.mutable_data<R>(),
                                .mean = mean_.mutable_data<R>(),
                                .variance = variance_.mutable_data<R>(),
                                .value = flat.value.mutable_data<T>()};
    run_as<T>(device, Each<AdamWUpdate<T>>{flat.grad.numel(), update});
  });
  parameters_.zero_grad();
}

}  // namespace ft
