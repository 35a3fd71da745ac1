#include "flashtape/train/adamw.h"

#include "flashtape/train/adamw_formulas.h"

namespace ft {

using namespace detail;

AdamW::AdamW(const Parameters& parameters, const AdamWOptions& options)
    : parameters_(parameters), options_(options) {
  set_learning_rate(options.learning_rate);
  require(0 <= options.beta1 && options.beta1 < 1 && 0 <= options.beta2 && options.beta2 < 1,
          "AdamW: the betas must be in [0, 1), got ", options.beta1, " and ", options.beta2);
  require(options.epsilon > 0, "AdamW: epsilon must be positive, got ", options.epsilon);
  require(options.weight_decay >= 0, "AdamW: the weight decay cannot be negative, got ",
          options.weight_decay);
  require(options.clip >= 0, "AdamW: the clipping norm cannot be negative, got ", options.clip);
  const Tensor& master = parameters_.flat().master;
  for (Tensor* state : {&mean_, &variance_}) {
    *state = Tensor::empty(master.shape(), master.dtype(), master.device(), Role::optimizer);
    state->fill(0);
  }
  squared_norm_ = Tensor::empty({1, 1, 1}, master.dtype(), master.device(), Role::optimizer);
  squared_norm_.fill(0);
}

void AdamW::set_learning_rate(double rate) {
  require(rate >= 0 && std::isfinite(rate), "AdamW: the learning rate must be 0 or more, got ", rate);
  options_.learning_rate = rate;
}

double AdamW::gradient_norm() const { return std::sqrt(squared_norm_.item()); }

void AdamW::step() {
  for (const Parameters::Entry& entry : parameters_.entries()) entry.var.grad();  // zeroes any that is stale
  const Parameters::Flat& flat = parameters_.flat();
  const Device device = parameters_.device();
  const int64_t count = flat.grad.numel();
  const auto t = static_cast<double>(++steps_);
  const AdamWOptions& o = options_;
  dispatch_floating(parameters_.dtype(), [&]<class T>() {
    using R = Real<T>;
    // Summed as rows of 128, which the flat buffers are whole multiples of, so that the GPU reads them wide.
    const Tensor squares = sum_terms(device, 1, count / 128, 128, SquareTerm<R>{{flat.grad.data<R>()}});
    squared_norm_.copy_from(sum_to(squares, {1, 1, 1}));
    const AdamWUpdate<T> update{.step_size = R(o.learning_rate / (1 - std::pow(o.beta1, t))),
                                .variance_correction = R(1 / (1 - std::pow(o.beta2, t))),
                                .beta1 = R(o.beta1),
                                .beta2 = R(o.beta2),
                                .epsilon = R(o.epsilon),
                                .clip = o.clip > 0 ? R(o.clip) : kInfinity<R>,
                                .decay = R(1 - o.learning_rate * o.weight_decay),
                                .matrix_elements = flat.matrix_elements,
                                .squared_norm = squared_norm_.data<R>(),
                                .grad = flat.grad.data<R>(),
                                .master = flat.master.mutable_data<R>(),
                                .mean = mean_.mutable_data<R>(),
                                .variance = variance_.mutable_data<R>(),
                                .value = flat.value.mutable_data<T>()};
    run_as<T>(device, Each<AdamWUpdate<T>>{count, update});
  });
  parameters_.zero_grad();
}

}  // namespace ft
