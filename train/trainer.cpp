#include "flashtape/train/trainer.h"

#include <cmath>
#include <numbers>

#include "flashtape/autograd/tape.h"
#include "flashtape/core/kernel.h"
#include "flashtape/train/stopwatch.h"

namespace ft {
namespace {

constexpr int kReportEvery = 10;  // a report waits for the GPU, so not every step makes one
constexpr int64_t kInterimBatches = 100;

void check(const Gpt& model, const Dataset& training, const Dataset& held_out, const TrainOptions& options) {
  require(options.steps >= 1, "train: the number of steps must be positive, got ", options.steps);
  require(options.warmup_steps >= 0 && options.eval_every >= 0, "train: step counts cannot be negative");
  require(model.parameters().dtype() != DType::f16,
          "train: f16 gradients underflow without loss scaling; use bf16");
  const int context = model.config().context;
  require(training.size() > context && held_out.size() > context, "too little text: a context of ", context,
          " needs at least ", context + 1, " tokens to train on and as many held out, but there are ",
          training.size(), " and ", held_out.size());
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
  if (step <= warmup_steps) return optimizer.learning_rate * step / warmup_steps;
  const double progress = std::min(1.0, static_cast<double>(step - warmup_steps) / (steps - warmup_steps));
  const double cosine = (1 + std::cos(std::numbers::pi * progress)) / 2;
  return optimizer.learning_rate * std::lerp(final_rate_fraction, 1, cosine);
}

Tensor train_step(const Gpt& model, AdamW& optimizer, const Batch& batch) {
  Tape tape;
  const Var loss = model.loss(batch.inputs, batch.targets);
  tape.backward(loss);
  optimizer.step();
  return loss.value();
}

TrainReport train(const Gpt& model, const Dataset& training, const Dataset& held_out,
                  const TrainOptions& options, const std::function<bool(const TrainReport&)>& on_report) {
  check(model, training, held_out, options);
  const int context = model.config().context;
  AdamW optimizer(model.parameters(), options.optimizer);
  memory::reset_peak(model.device());
  TrainReport report;
  const detail::Stopwatch total;
  double other_seconds = 0;  // evaluating and reporting
  double first_seconds = 0;  // the first step loads kernels and maps memory, so the rate leaves it out

  for (int step = 1; step <= options.steps; ++step) {
    random::set_state({.seed = options.seed, .step = step});
    optimizer.set_learning_rate(options.learning_rate(step));
    const Tensor loss =
        train_step(model, optimizer, training.random_batch(options.batch, context, options.seed, step));

    const bool last = step == options.steps;
    const bool evaluates = last || (options.eval_every > 0 && step % options.eval_every == 0);
    if (!evaluates && step != 1 && step % kReportEvery != 0) continue;
    report = {.step = step, .train_loss = loss.item(), .learning_rate = options.learning_rate(step)};
    require(std::isfinite(report.train_loss) && std::isfinite(optimizer.gradient_norm()),
            "training diverged by step ", step,
            ": the loss or its gradient is not finite; try a lower learning rate");
    const detail::Stopwatch other;
    const double seconds = total.seconds();
    const double step_seconds = (seconds - other_seconds - first_seconds) / std::max(1, step - 1);
    if (step == 1) first_seconds = seconds;
    report.tokens_per_s = options.batch * static_cast<double>(context) / step_seconds;
    report.seconds_left = (step_seconds + other_seconds / step) * (options.steps - step);
    if (evaluates) {
      const auto windows = last ? std::nullopt : std::optional(kInterimBatches * options.batch);
      report.val_loss = evaluate(model, held_out, {.batch = options.batch, .most_windows = windows}).loss;
    }
    report.peak_bytes = memory::usage(model.device()).peak;
    if (on_report && !on_report(report)) break;
    other_seconds += other.seconds();
  }
  return report;
}

Evaluation evaluate(const Gpt& model, const Dataset& data, const EvaluateOptions& options) {
  require(data.size() >= 2, "evaluate: the text needs at least 2 tokens, but has ", data.size());
  require(options.batch >= 1 && options.most_windows.value_or(1) >= 1,
          "evaluate: the counts must be positive");
  const int context = model.config().context;
  const int64_t all = data.window_count(context);
  const int64_t every = detail::ceil_div(all, std::min(all, options.most_windows.value_or(all)));
  const int64_t count = detail::ceil_div(all, every);
  Evaluation result;
  for (int64_t done = 0; done < count; done += options.batch) {
    const Batch batch =
        data.windows(context, done * every, std::min<int64_t>(options.batch, count - done), every);
    const auto* targets = batch.targets.data<int32_t>();
    const int64_t tokens =
        std::count_if(targets, targets + batch.targets.numel(), [](int32_t id) { return id >= 0; });
    const double loss = model.evaluation_loss(batch.inputs, batch.targets).item();
    result.tokens += tokens;
    result.loss += (loss - result.loss) * static_cast<double>(tokens) / static_cast<double>(result.tokens);
    if (options.on_progress) options.on_progress(result);
  }
  return result;
}

}  // namespace ft
