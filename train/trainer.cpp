#include "flashtape/train/trainer.h"

#include <cmath>
#include <numbers>
#include <numeric>

#include "flashtape/autograd/observer.h"
#include "flashtape/autograd/tape.h"
#include "flashtape/core/kernel.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/train/replay.h"
#include "flashtape/train/stopwatch.h"

namespace ft {
namespace {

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

// Each batch's loss counts by its share of the step's targets. Ranks sum their gradients during the last
// backward.
Tensor weighted_step(const Gpt& model, Optimizer& optimizer, std::span<const Batch> batches,
                     const std::vector<double>& shares, const Reading& reading) {
  const Group& group = optimizer.options().group;
  Tensor total;
  for (size_t i = 0; i < batches.size(); ++i) {
    Tape tape;
    if (i + 1 == batches.size()) optimizer.sum_gradients_during(tape);
    Var loss = model.loss(batches[i].inputs, batches[i].targets, reading);
    if (shares[i] != 1) loss = loss * shares[i];
    tape.backward(loss);
    total = i > 0 ? (Var(total) + loss.value()).value() : loss.value();
  }
  group.all_reduce(total).wait();
  optimizer.step();
  return total;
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

Tensor train_step(const Gpt& model, Optimizer& optimizer, const Batch& batch) {
  return train_step(model, optimizer, std::span(&batch, 1));
}

Tensor train_step(const Gpt& model, Optimizer& optimizer, std::span<const Batch> batches,
                  const Reading& reading) {
  require(!batches.empty(), "train_step: there is no batch");
  const Group& group = optimizer.options().group;
  std::vector<double> shares;
  for (const Batch& batch : batches)
    shares.push_back(batches.size() > 1 || group.size() > 1 ? counted_targets(batch) : 1);
  const double all = std::max(1.0, group.sum(std::accumulate(shares.begin(), shares.end(), 0.0)));
  for (double& share : shares) share /= all;
  return weighted_step(model, optimizer, batches, shares, reading);
}

Trainer::Trainer(Gpt model, Dataset training, Dataset held_out, const TrainOptions& options)
    : model_(std::move(model)),
      training_(std::move(training)),
      held_out_(std::move(held_out)),
      options_(checked(options, model_, training_, held_out_)),
      optimizer_(model_.parameters(), options.optimizer),
      ring_(options.ring == 1 ? Group() : options.optimizer.group, options.ring,
            std::max(2, options_.context)),
      reading_{.document_start = options.document_start},
      replay_(std::make_shared<detail::Replay>()),
      loss_(Tensor::zeros({}, accumulator_of(model_.parameters().dtype()), model_.device())),
      loss_sum_(loss_.clone()),
      started_(now()) {
  const Group& group = options_.optimizer.group;
  const int rings = group.size() / options_.ring, ring = group.rank() / options_.ring;
  require(options_.batch >= rings, "a batch of ", options_.batch, " cannot be shared by ", rings,
          options_.ring > 1 ? " rings" : " ranks");
  require(options_.ring == 1 || !options_.document_start, "a ring cannot take packed documents");
  first_window_ = int64_t{options_.batch} * ring / rings;
  windows_ = int64_t{options_.batch} * (ring + 1) / rings - first_window_;
  if (options_.ring > 1) {
    reading_.positions = ring_.share_of(Tensor::range(options_.context, model_.device()).reshape({1, -1}));
    reading_.attention = [ring = ring_](const Var& q, const Var& k, const Var& v,
                                        const AttentionOptions& given) {
      return ring_attention(q, k, v, ring, given);
    };
  }
  const Shape shape{options_.accumulate, windows_,
                    options_.ring > 1 ? reading_.positions.dim(1) : options_.context};
  const Device device =
      options_.document_start ? Device::cpu : model_.device();  // the host finds the documents
  batch_ = {Tensor::empty(shape, DType::i32, device), Tensor::empty(shape, DType::i32, device)};
  memory::reset_peak(model_.device());
}

void Trainer::run_step(const Batch& all) {
  const auto own = [&](const Tensor& x) {
    const Tensor windows = x.reshape({options_.accumulate, options_.batch, -1})
                               .slice(1, first_window_, first_window_ + windows_);
    return options_.ring > 1 ? ring_.share_of(windows.transpose(1, 2)).transpose(1, 2) : windows;
  };
  batch_.inputs.copy_from(own(all.inputs));
  batch_.targets.copy_from(own(all.targets));
  const auto work = [&] {
    std::vector<Batch> batches(options_.accumulate);
    for (int i = 0; i < options_.accumulate; ++i)
      batches[i] = {batch_.inputs.select(0, i), batch_.targets.select(0, i)};
    // Every target of a random batch counts.
    const double share =
        static_cast<double>(batches[0].targets.numel()) / static_cast<double>(all.targets.numel());
    loss_.copy_from(weighted_step(model_, optimizer_, batches, std::vector(batches.size(), share), reading_));
    loss_sum_.add_from(loss_);
  };
  const bool graph = options_.graph && model_.device() == Device::cuda &&
                     options_.optimizer.group.size() == 1 && !options_.document_start && !Observer::any() &&
                     !detail::dry_run();
  graph ? (*replay_)(work) : work();
  model_.parameters()
      .flat()
      .value.mutable_raw();  // a replay does not tell tapes that the weights have changed
}

bool Trainer::evaluates() const {
  return finished() || (options_.eval_every > 0 && step_ % options_.eval_every == 0);
}

bool Trainer::step() {
  if (resumed_ == 0) resumed_ = now();
  ++step_;
  random::set_state({options_.seed, step_, 0, static_cast<int32_t>(first_window_), ring_.member()});
  optimizer_.set_learning_rate(options_.learning_rate(step_));
  // Drawn as one batch, so that the same windows come however they are divided.
  run_step(
      training_.random_batch(options_.batch * options_.accumulate, options_.context, options_.seed, step_));
  if (model_.device() == Device::cpu) require_finite();  // there it costs no wait
  if (step_ == first_step_) {
    synchronize(model_.device());
    first_seconds_ = now() - std::exchange(resumed_, 0);
  }
  return step_ == 1 || step_ % options_.log_every == 0 || evaluates();
}

// The optimiser leaves out a step whose gradients are not finite, and does not count it.
void Trainer::require_finite() const {
  if (detail::dry_run()) return;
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
    const auto windows =
        finished() ? std::nullopt : std::optional(int64_t{detail::kInterimBatches} * options_.batch);
    const Evaluation result = evaluate(model_, held_out_,
                                       {options_.batch, options_.context, windows, on_evaluation,
                                        options_.document_start, options_.optimizer.group});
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
  const Group& group = options.group;
  const int64_t batch_size = detail::ceil_div(options.batch, group.size());
  Evaluation own;
  int64_t done = 0;
  for (int64_t first = group.rank() * batch_size; first < count; first += group.size() * batch_size) {
    const int64_t windows = std::min(batch_size, count - first);
    const Batch batch = data.windows(context, first * every, windows, every);
    const double tokens = counted_targets(batch);
    const double loss = model.evaluation_loss(batch.inputs, batch.targets, {options.document_start}).item();
    own.tokens += static_cast<int64_t>(tokens);
    own.loss += (loss - own.loss) * tokens / static_cast<double>(own.tokens);
    done += windows;
    own.done = static_cast<double>(first + windows) / static_cast<double>(count);
    if (options.on_progress && !options.on_progress(own)) break;
  }
  const auto own_tokens = static_cast<double>(own.tokens);
  const double tokens = group.sum(own_tokens);
  return {group.sum(own.loss * (own_tokens / tokens)), static_cast<int64_t>(tokens),
          group.sum(static_cast<double>(done)) / static_cast<double>(count)};
}

}  // namespace ft
