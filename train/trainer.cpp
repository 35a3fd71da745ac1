#include "flashtape/train/trainer.h"

#include <cmath>
#include <numbers>

#include "flashtape/autograd/tape.h"
#include "flashtape/core/kernel.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/train/stopwatch.h"

namespace ft {
namespace {

constexpr int64_t kInterimBatches = 100;

double now() {
  static const detail::Stopwatch watch;
  return watch.seconds();
}

int window_of(const Gpt& model, int context) {
  require(0 <= context && context <= model.config().context, "the context can be at most the model's, ",
          model.config().context, ", got ", context);
  return context > 0 ? context : model.config().context;
}

TrainOptions checked(TrainOptions options, const Gpt& model, const Dataset& training,
                     const Dataset& held_out) {
  require(std::min({options.steps, options.batch, options.accumulate, options.log_every}) >= 1,
          "train: the steps, the batch, the batches to accumulate and the steps between reports must be "
          "positive");
  require(options.batch <= INT32_MAX / options.accumulate, "train: a step can have at most 2^31 windows");
  require(options.warmup_steps >= 0 && options.eval_every >= 0, "train: step counts cannot be negative");
  require(0 <= options.final_rate_fraction && options.final_rate_fraction <= 1,
          "train: the final rate's fraction must be from 0 to 1, got ", options.final_rate_fraction);
  require(model.parameters().dtype() != DType::f16,
          "train: f16 gradients underflow without loss scaling; use bf16");
  const int context = options.context = window_of(model, options.context);
  require(training.size() > context && held_out.size() > context, "too little text: a context of ", context,
          " needs at least ", context + 1, " tokens to train on and as many held out, but there are ",
          training.size(), " and ", held_out.size());
  return options;
}

double counted_targets(const Batch& batch) {
  return static_cast<double>(
      std::ranges::count_if(batch.targets.to_vector<int32_t>(), [](int32_t id) { return id >= 0; }));
}

}  // namespace

TrainOptions TrainOptions::preset(std::string_view name) {
  GptConfig::preset(name);  // checks the name
  if (name == "tiny") return {};
  if (name == "small") return {.steps = 5000, .batch = 64};
  return {
      .steps = 5000, .batch = 32, .optimizer = {.learning_rate = 6e-4, .beta2 = 0.95}, .warmup_steps = 200};
}

double TrainOptions::learning_rate(int step) const {
  if (warmup_steps > 0 && step <= warmup_steps) return optimizer.learning_rate * step / warmup_steps;
  const double progress = std::min(1.0, static_cast<double>(step - warmup_steps) / (steps - warmup_steps));
  const double cosine = (1 + std::cos(std::numbers::pi * progress)) / 2;
  return optimizer.learning_rate * std::lerp(final_rate_fraction, 1, cosine);
}

Tensor train_step(const Gpt& model, AdamW& optimizer, const Batch& batch) {
  return train_step(model, optimizer, std::span(&batch, 1));
}

Tensor train_step(const Gpt& model, AdamW& optimizer, std::span<const Batch> batches,
                  std::optional<int32_t> document_start) {
  require(!batches.empty(), "train_step: there is no batch");
  const bool several = batches.size() > 1;
  double counted = 0;
  for (const Batch& batch : batches) counted += several ? counted_targets(batch) : 0;
  Tensor total;
  for (const Batch& batch : batches) {
    Tape tape;
    Var loss = model.loss(batch.inputs, batch.targets, document_start);
    if (several) loss = loss * (counted_targets(batch) / std::max(counted, 1.0));
    tape.backward(loss);
    total = total.defined() ? (Var(total) + loss.value()).value() : loss.value();
  }
  optimizer.step();
  return total;
}

Trainer::Trainer(Gpt model, Dataset training, Dataset held_out, const TrainOptions& options, int steps_done)
    : model_(std::move(model)),
      training_(std::move(training)),
      held_out_(std::move(held_out)),
      options_(checked(options, model_, training_, held_out_)),
      optimizer_(model_.parameters(), options.optimizer),
      first_step_(steps_done + 1),
      step_(steps_done),
      loss_(Tensor::zeros({}, accumulator_of(model_.parameters().dtype()), model_.device())),
      loss_sum_(loss_.clone()),
      started_(now()) {
  optimizer_.state().at("steps").fill(steps_done);
  memory::reset_peak(model_.device());
}

bool Trainer::evaluates() const {
  return finished() || (options_.eval_every > 0 && step_ % options_.eval_every == 0);
}

bool Trainer::step() {
  if (resumed_ == 0) resumed_ = now();
  ++step_;
  random::set_state({.seed = options_.seed, .step = step_});
  optimizer_.set_learning_rate(options_.learning_rate(step_));
  // Drawn as one batch, so that the same windows come however they are divided.
  const int size = options_.batch;
  const Batch all =
      training_.random_batch(size * options_.accumulate, options_.context, options_.seed, step_);
  std::vector<Batch> batches;
  for (int64_t first = 0; first < all.inputs.dim(0); first += size)
    batches.push_back({all.inputs.slice(0, first, first + size), all.targets.slice(0, first, first + size)});
  loss_.copy_from(train_step(model_, optimizer_, batches, options_.document_start));
  loss_sum_.add_from(loss_);
  if (model_.device() == Device::cpu) require_finite();  // there it costs no wait
  if (step_ == first_step_) {
    synchronize(model_.device());
    first_seconds_ = now() - std::exchange(resumed_, 0);
  }
  return step_ == 1 || step_ % options_.log_every == 0 || evaluates();
}

// The optimiser leaves out a step whose gradients are not finite, and does not count it.
void Trainer::require_finite() const {
  require(std::isfinite(loss_sum_.item()) && optimizer_.steps() == step_, "training diverged by step ", step_,
          ": the loss or its gradient is not finite; try a lower learning rate");
}

TrainReport Trainer::report(const std::function<bool(const Evaluation&)>& on_evaluation) {
  require_finite();
  TrainReport report{.step = step_,
                     .train_loss = loss_.item(),
                     .learning_rate = options_.learning_rate(step_),
                     .gradient_norm = optimizer_.gradient_norm()};
  if (resumed_ != 0) step_seconds_ += now() - std::exchange(resumed_, 0);
  if (step_ >= first_step_) {
    const int timed = step_ - first_step_;
    const double tokens = static_cast<double>(options_.batch) * options_.accumulate * options_.context;
    report.tokens_per_s = timed > 0 ? tokens * timed / step_seconds_ : tokens / first_seconds_;
    const double each = timed > 0 ? (now() - started_ - first_seconds_) / timed : first_seconds_;
    report.seconds_left = each * (options_.steps - step_);
  }
  if (evaluates()) {
    const auto windows = finished() ? std::nullopt : std::optional(kInterimBatches * options_.batch);
    const Evaluation result =
        evaluate(model_, held_out_,
                 {options_.batch, options_.context, windows, on_evaluation, options_.document_start});
    require(std::isfinite(result.loss), "training diverged by step ", step_,
            ": the held-out loss is not finite; try a lower learning rate");
    if (result.done == 1) report.val_loss = result.loss;
  }
  report.peak_bytes = memory::usage(model_.device()).peak;
  return report;
}

TrainReport train(const Gpt& model, const Dataset& training, const Dataset& held_out,
                  const TrainOptions& options, const std::function<bool(const TrainReport&)>& on_report) {
  Trainer trainer(model, training, held_out, options);
  while (true) {
    if (!trainer.step()) continue;
    const TrainReport report = trainer.report();
    if ((on_report && !on_report(report)) || trainer.finished()) return report;
  }
}

Evaluation evaluate(const Gpt& model, const Dataset& data, const EvaluateOptions& options) {
  require(data.size() >= 2, "evaluate: the text needs at least 2 tokens, but has ", data.size());
  require(options.batch >= 1 && options.most_windows.value_or(1) >= 1,
          "evaluate: the counts must be positive");
  const int context = window_of(model, options.context);
  const int64_t all = data.window_count(context);
  const int64_t every = detail::ceil_div(all, std::min(all, options.most_windows.value_or(all)));
  const int64_t count = detail::ceil_div(all, every);
  Evaluation result;
  for (int64_t first = 0; first < count; first += options.batch) {
    const int64_t windows = std::min<int64_t>(options.batch, count - first);
    const Batch batch = data.windows(context, first * every, windows, every);
    const double tokens = counted_targets(batch);
    const double loss = model.evaluation_loss(batch.inputs, batch.targets, options.document_start).item();
    result.tokens += static_cast<int64_t>(tokens);
    result.loss += (loss - result.loss) * tokens / static_cast<double>(result.tokens);
    result.done = static_cast<double>(first + windows) / static_cast<double>(count);
    if (options.on_progress && !options.on_progress(result)) break;
  }
  return result;
}

}  // namespace ft
