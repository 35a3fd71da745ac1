#include "flashtape/train/trainer.h"

#include <bit>
#include <cmath>

#include "flashtape/autograd/replay.h"
#include "flashtape/train/curriculum.h"
#include "flashtape/train/step_inputs.h"
#include "flashtape/train/stopwatch.h"

namespace ft {
namespace {

constexpr int kStepsBetweenChecks = 250;  // of a CUDA graph, as between checkpoints by default
constexpr int kShortestRamp = 100;        // in steps, if twice as many are left

double now() {
  static const detail::Stopwatch watch;
  return watch.seconds();
}

TrainOptions checked(TrainOptions options, const Model* model, const BatchSource& training) {
  if (model == nullptr) fail("train: there is no model");
  require(std::min({options.steps, options.batch, options.accumulate, options.log_every}) >= 1,
          "train: the steps, the batch, the batches to accumulate and the steps between reports must be "
          "positive");
  require(options.batch <= INT32_MAX / options.accumulate, "train: a step can have at most 2^31 rows");
  require(options.warmup_steps >= 0 && options.eval_every >= 0, "train: step counts cannot be negative");
  for (const auto& [name, share] :
       {std::pair("the final rate's fraction", options.final_rate_fraction),
        std::pair("short_context", options.short_context),
        std::pair("sampled_softmax", options.sampled_softmax), std::pair("average", options.average)})
    require(0 <= share && share <= 1, "train: ", name, " must be from 0 to 1, got ", share);
  require(options.schedule != nullptr, "train: the schedule is empty");
  require(model->dtype() != DType::f16, "train: f16 gradients underflow without loss scaling; use bf16");
  require(!options.fp8 || model->dtype() == DType::bf16, "train: FP8 needs a model in bf16, not ",
          model->dtype(), "; add --dtype bf16");
  require(options.ring == 1 || dynamic_cast<const LanguageModel*>(model) != nullptr,
          "train: a ring needs a LanguageModel, with its own loss");
  require(options.ring == 1 || !training.facts().is_packed,
          "a ring cannot take packed documents or examples");
  options.context = detail::context_for(*model, options.context);
  if (!options.optimizer.on_skip) options.optimizer.on_skip = [](int) {};  // The next report throws instead.
  options.optimizer.keeps_average = options.optimizer.keeps_average || options.average > 0;
  return options;
}

}  // namespace

// This goes back through the changes of length, from the last one.
double TrainOptions::learning_rate(int step) const {
  require(stretches.size() % 2 == 0, "train: the stretches must be pairs of a step and a length");
  double place = step;  // on the schedule as it was before each change
  int length = steps;
  const auto scheduled = [&](double at) {
    return schedule(static_cast<int>(std::lround(at)),
                    {optimizer.learning_rate, length, warmup_steps, final_rate_fraction});
  };
  double rate = 0, share_of_earlier = 1;
  for (size_t i = stretches.size(); i > 0; i -= 2) {
    const int from = stretches[i - 2], earlier_length = stretches[i - 1];
    require(from <= std::min(length, earlier_length), "train: a stretch at step ", from,
            " is past the run's end");
    if (place > from && from < earlier_length) {
      place = from + (place - from) * (earlier_length - from) / std::max(1, length - from);
    } else if (place > from) {  // The gap between the last rate and the new schedule closes gradually.
      const int ramp = std::clamp((length - from) / 2, 1, std::max(warmup_steps, kShortestRamp));
      const double gap_left = std::max(0.0, 1 - (place - from) / ramp);
      rate += share_of_earlier * (scheduled(place) - gap_left * scheduled(from));
      share_of_earlier *= gap_left;
      place = from;
    }
    length = earlier_length;
  }
  rate += share_of_earlier * scheduled(place);
  return stretches.empty() ? rate : std::max(0.0, rate);
}

// A run that is continued after its end has the progress of a run of the new length.
double TrainOptions::progress(int step) const {
  double place = step;
  int length = steps;
  for (size_t i = stretches.size(); i >= 2; i -= 2) {
    const int from = stretches[i - 2], earlier_length = stretches[i - 1];
    if (place > from && from == earlier_length) break;
    if (place > from) place = from + (place - from) * (earlier_length - from) / std::max(1, length - from);
    length = earlier_length;
  }
  return place / length;
}

void TrainReport::set_validation(const Evaluation& result) {
  val_loss = result.loss;
  val_bits_per_byte = result.bits_per_byte;
  for (const auto& [name, value] : result.metrics) metrics["val_" + name] = value;
}

double detail::tokens_of_a_step(const TrainOptions& options, const BatchSource& data) {
  return (1 - data.facts().padding) * options.batch * options.accumulate * std::max(1, options.context);
}

Trainer::Trainer(std::shared_ptr<const Model> model, BatchSource training, BatchSource held_out,
                 const TrainOptions& options)
    : model_(std::move(model)),
      training_(std::move(training)),
      held_out_(std::move(held_out)),
      options_(checked(options, model_.get(), training_)),
      optimizer_(model_->parameters(), options_.optimizer),
      curriculum_(std::make_shared<detail::Curriculum>(*model_, training_, options_)),
      inputs_(std::make_shared<detail::StepInputs>(*model_, options_)),
      replay_(std::make_shared<detail::Replay>()),
      loss_(Tensor::zeros({}, accumulator_of(model_->dtype()), model_->device())),
      loss_sum_(loss_.clone()),
      started_(now()) {
  memory::reset_peak(model_->device());
}

void Trainer::run_step(int step) {
  const detail::Curriculum::Material material = curriculum_->draw(step, options_);
  if (inputs_->load(*model_, material.rows, material.sample, step)) *replay_ = {};
  random::set_state(inputs_->random_state(step));
  optimizer_.set_learning_rate(options_.learning_rate(step));

  const auto work = [&] {
    std::optional<Fp8Products> fp8;
    if (options_.fp8) fp8.emplace(options_.fp8_width);
    const detail::StepResult result =
        detail::accumulate_and_update(*model_, optimizer_, inputs_->batches(), inputs_->shares());
    loss_.copy_from(result.loss);
    for (const auto& [name, value] : result.metrics)
      metrics_.try_emplace(name, Tensor::like(value)).first->second.copy_from(value);
    loss_sum_.add_from(loss_);
    if (fp8) fp8_weights_ = fp8->taken_from(model_->parameters());
  };
  const bool wants_graph = options_.graph && detail::Replay::is_possible(model_->device()) &&
                           options_.optimizer.group.size() == 1 && !model_->is_dynamic() &&
                           inputs_->can_be_replayed();
  replayed_ = wants_graph && replay_->run(work, step % kStepsBetweenChecks == 0 || step == options_.steps);
  if (!wants_graph) work();
  if (replayed_) model_->parameters().mark_modified();
  if (options_.average > 0) average_weights(step);
}

// The average starts halfway, and forgets with a time constant of a tenth of the steps so far. A few dozen
// updates in that time are as good as one in each step.
void Trainer::average_weights(int step) {
  constexpr double kMemory = 0.1;
  const int every = static_cast<int>(std::bit_floor(static_cast<unsigned>(step / 96 + 1)));
  if (step % every == 0 && options_.progress(step) > 0.5)
    optimizer_.update_average(std::min(1.0, every / (kMemory * step)));
  if (options_.progress(step) >= 1) optimizer_.move_to_average(options_.average);
}

void Trainer::set_steps(int steps) {
  require(!finished() && steps > step_, "train: ", step_, " of ", options_.steps,
          " steps are done, so the run cannot end at step ", steps);
  options_.stretches.insert(options_.stretches.end(), {step_, std::exchange(options_.steps, steps)});
}

bool Trainer::evaluates() const {
  return finished() || (options_.eval_every > 0 && step_ % options_.eval_every == 0);
}

bool Trainer::step() {
  if (resumed_ == 0) resumed_ = now();
  run_step(step_ + 1);
  ++step_;
  if (model_->device() == Device::cpu) require_finite();  // there it costs no wait
  if (step_ == first_step_) {
    synchronize(model_->device());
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
                     .gradient_norm = optimizer_.gradient_norm(),
                     .steps = options_.steps};
  for (const auto& [name, value] : metrics_) report.metrics[name] = value.item();
  if (resumed_ != 0) step_seconds_ += now() - std::exchange(resumed_, 0);
  if (step_ >= first_step_) {
    const int timed = step_ - first_step_;
    const double tokens = detail::tokens_of_a_step(options_, training_);
    report.tokens_per_s = timed > 0 ? tokens * timed / step_seconds_ : tokens / first_seconds_;
    const double each = timed > 0 ? (now() - started_ - first_seconds_) / timed : first_seconds_;
    report.seconds_left = each * (options_.steps - step_);
  }
  if (evaluates()) {
    const Evaluation result = evaluate_on(
        held_out_, finished() ? std::nullopt : std::optional(detail::kInterimBatches), on_evaluation);
    require(std::isfinite(result.loss), "training diverged by step ", step_,
            ": the held-out loss is not finite; try a lower learning rate");
    if (result.done == 1 && result.tokens > 0) report.set_validation(result);
  }
  report.peak_bytes = memory::usage(model_->device()).peak;
  return report;
}

Evaluation Trainer::evaluate_on(const BatchSource& data, std::optional<int> batches,
                                const std::function<bool(const Evaluation&)>& on_progress) const {
  const auto rows = batches ? std::optional(int64_t{*batches} * options_.batch) : std::nullopt;
  return evaluate(*model_, data,
                  {options_.batch, options_.context, rows, on_progress, options_.optimizer.group,
                   options_.attention, options_.token_bytes});
}

TrainReport train(const Model& model, const BatchSource& training, const BatchSource& held_out,
                  const TrainOptions& options, const std::function<bool(const TrainReport&)>& on_report) {
  const std::shared_ptr<const Model> not_owned(&model, [](const Model*) {});
  Trainer trainer(not_owned, training, held_out, options);
  while (true) {
    if (!trainer.step()) continue;
    TrainReport report = trainer.report();
    if ((on_report && !on_report(report)) || trainer.finished()) return report;
  }
}

}  // namespace ft
