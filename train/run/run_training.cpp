// A run's loop: when it evaluates, what it saves, and what it refuses to save.
#include <cmath>

#include "flashtape/core/files/files.h"
#include "flashtape/core/files/output.h"
#include "flashtape/train/optimizer/formulas.h"
#include "flashtape/train/run/run_state.h"

namespace ft {

using namespace detail;

std::string Run::State::with_advice(const OutOfMemory& error) const {
  if (group.size() > 1 || !resolved.task.model || resolved.task.recipe.context == 0) return error.what();
  return join(error.what(), "\n", flags_that_fit(step_setup(), memory::limit(model->device())));
}

// On a network file system, a look at the folder can take as long as a step, so it is done only now and then.
bool Run::State::planned_to_stop() {
  if (leads() && !stop_file_was_seen && clock.seconds() >= next_look_for_stop_file) {
    next_look_for_stop_file = clock.seconds() + 0.25;
    stop_file_was_seen = present(folder.stop_file());
    if (stop_file_was_seen) note("Found " + folder.stop_file().string() + ", so the run saves and stops");
  }
  return (hooks.should_stop && hooks.should_stop(trainer->steps_done())) || stop_file_was_seen;
}

bool Run::State::step() {
  try {
    return trainer->step();
  } catch (const OutOfMemory& error) {
    throw OutOfMemory(with_advice(error));
  }
}

// The losses of a loaded model before any step, against which the run's progress shows. Nothing is saved.
void Run::State::report_start() {
  const auto on_progress = [&](const Evaluation& so_far) {
    if (hooks.on_evaluation) hooks.on_evaluation(so_far);
    return !hooks.interrupted || !hooks.interrupted();
  };
  const Evaluation held_out = trainer->evaluate_on(resolved.task.held_out, kInterimBatches, on_progress);
  if (held_out.done < 1 || held_out.tokens == 0) return;
  TrainReport report{.train_loss = loss_on(resolved.task.training, 1),
                     .peak_bytes = memory::usage(model->device()).peak,
                     .steps = trainer->options().steps};
  report.set_validation(held_out);
  if (metrics) metrics->add(report);
  if (hooks.on_report) hooks.on_report(report);
}

void Run::State::correct_steps(TrainReport& report) {
  if (!budget || trainer->finished()) return;
  const int steps = budget->corrected_steps(trainer->options(), report);
  if (steps == trainer->options().steps) return;
  trainer->set_steps(steps);
  settings.steps = report.steps = steps;
  settings.stretches = trainer->options().stretches;
  config_is_written = false;
}

// On a stop. Whoever presses Ctrl-C soon after an overwrite began may well have named the wrong folder, and
// those few steps are worth less than the run that they would replace.
bool Run::State::keeps_earlier_run(bool checkpoint_is_due) {
  constexpr int kFewSteps = 250;
  const bool is_early = !checkpoint_is_due && !trainer->evaluates() && trainer->steps_done() < kFewSteps;
  return earlier_run_remains && is_early && !on_any_rank(planned_to_stop());
}

// A request to stop that comes during an evaluation cuts it short, and a resume then does it again. But a
// stop that was planned for this step lets it end, and so does a run that must be evaluated before it can
// replace another.
TrainReport Run::State::report(bool stop_is_planned) {
  return trainer->report([&](const Evaluation& so_far) {
    if (hooks.on_evaluation) hooks.on_evaluation(so_far);
    return stop_is_planned || earlier_run_remains || !asked_to_stop();
  });
}

// At the start of a resume: does the evaluation that a stop cut short, or that the summary of a finished run
// needs.
void Run::State::finish_evaluation() {
  const bool was_cut_short = progress.contains("evaluation_is_due");
  if (!was_cut_short && !trainer->finished()) return;
  const double train_loss = summary.last.train_loss;
  TrainReport& last = summary.last = report(false);
  last.train_loss = train_loss;
  // The first release did not mark its checkpoints, so there a best/ that is behind is the only sign.
  const bool best_is_behind =
      summary.best_step != last.step && last.val_loss < summary.best_val_loss.value_or(INFINITY);
  if (!last.val_loss || !on_any_rank(was_cut_short || (leads() && best_is_behind))) return;
  if (std::optional<TrainReport> row = metrics ? metrics->take_last(last.step) : std::nullopt) {
    row->val_loss = last.val_loss;
    row->val_bits_per_byte = last.val_bits_per_byte;
    row->metrics.insert(last.metrics.begin(), last.metrics.end());
    row->steps = last.steps;
    last = *row;
  }
  record(last, true, trainer->finished());
  if (hooks.on_report && !trainer->finished()) hooks.on_report(last);
}

double Run::State::loss_on(const BatchSource& data, int batches) const {
  const auto on_progress = [&](const Evaluation& so_far) {
    if (hooks.on_evaluation && batches > 1) hooks.on_evaluation(so_far);
    return true;
  };
  return trainer->evaluate_on(data, batches, on_progress).loss;
}

// Every model is checked before it is saved: by the step's held-out loss, or if it has none, on one held-out
// batch. A model that has only overfitted still does well on its training data. Returns "" for a model that
// is worth saving.
std::string Run::State::sign_of_divergence(const TrainReport& report) const {
  constexpr double kLargestWeightSize = 1000;  // as a root mean square; that of a trained model is under 1
  const auto* language_model = dynamic_cast<const LanguageModel*>(model.get());
  const Tensor& weights = model->parameters().flat().master;
  // Tensor ranks hold different weights, but must come to the same verdict.
  const double mean_square = squared_norm(weights).item() / static_cast<double>(weights.numel());
  const double weight_size = std::sqrt(group.sum(mean_square) / group.size());
  require(std::isfinite(weight_size), "training diverged by step ", report.step,
          ": the size of the weights is not finite; try a lower learning rate");
  // Such weights overflow the norms, which then give zeros. The loss is that of guessing, and would pass.
  if (language_model != nullptr && weight_size > kLargestWeightSize)
    return join("the weights have a root mean square of ", weight_size);

  // To replace another run, which may be the very one that it started from, a model must be about as good as
  // at its start. Otherwise the measure is the loss of guessing, which is known only for a language model.
  const double start = first_loss.value_or(0);
  double highest_loss = start + 1;
  if (!earlier_run_remains) {
    if (language_model == nullptr) return "";
    highest_loss = 2 * std::max(start, std::log(language_model->vocab()));
  }
  const double held_out = report.val_loss ? *report.val_loss : loss_on(resolved.task.held_out, 1);
  if (held_out <= highest_loss || loss_on(resolved.task.training, 1) <= highest_loss) return "";
  return join("the held-out loss is ", held_out, ", and the run began at ", start);
}

// Logs a report, and saves what is due. After the last report there must be a checkpoint.
void Run::State::record(TrainReport& report, bool checkpoint_is_due, bool is_last) {
  if (first_loss.value_or(0) == 0)
    first_loss = report.train_loss;  // A step with nothing to score has a loss of 0.
  const bool model_is_due = checkpoint_is_due || report.val_loss;
  const std::string divergence = model_is_due ? sign_of_divergence(report) : "";
  const bool takes_over = earlier_run_remains && model_is_due && divergence.empty();
  if (takes_over && !report.val_loss) report.val_loss = loss_on(resolved.task.held_out, kInterimBatches);
  if (metrics) metrics->add(report);
  if (metrics && !earlier_run_remains) metrics->publish();
  if (!divergence.empty()) {
    require(!is_last, "training diverged by step ", report.step, ": ", divergence,
            "; try a lower learning rate");
    return note(join("Step ", report.step, " is not saved, since it has diverged: ", divergence));
  }

  const bool is_best = report.val_loss && *report.val_loss < summary.best_val_loss.value_or(INFINITY);
  if (is_best) {
    summary.best_step = report.step;
    summary.best_val_loss = report.val_loss;
  }
  // Every rank helps to gather a model or a checkpoint, but only rank 0 knows whether this model is the best.
  std::optional<Safetensors> best, checkpoint;
  if (report.val_loss && on_any_rank(leads() && is_best)) best = resolved.contents(*model);
  if (checkpoint_is_due || takes_over) checkpoint = checkpoint_of(report);
  if (checkpoint && deterministic()) budget.reset();  // A resume from here must end on this run's bits.
  earlier_run_remains = earlier_run_remains && !takes_over;
  if (!metrics) return;

  std::optional<Transaction> whole_folder;
  if (takes_over) whole_folder.emplace(folder.checkpoint_file());
  if (best) folder.write_best(*best, {report.step, report.val_loss.value_or(0)});
  if (checkpoint) folder.write_checkpoint(*checkpoint);
  if (checkpoint && !std::exchange(config_is_written, true)) folder.write_config(settings);
  if (whole_folder) {
    folder.remove_previous_checkpoint();
    resolved.write_beside(folder.path());
    metrics->publish();
    whole_folder->commit();
  }
}

Safetensors Run::State::checkpoint_of(const TrainReport& report) {
  progress.update(
      {{"step", report.step}, {"train_loss", report.train_loss}, {"best_step", summary.best_step}});
  if (summary.best_val_loss) progress["best_val_loss"] = *summary.best_val_loss;
  progress.erase("evaluation_is_due");
  if (trainer->evaluates() && !report.val_loss) progress["evaluation_is_due"] = true;
  Safetensors file = resolved.contents(*model);
  file.metadata.insert({{kSettingsKey, settings.to_json()}, {kProgressKey, to_text(progress)}});
  for (const auto& [name, tensor] : trainer->optimizer().state())
    file.tensors[join(kOptimizerPrefix, name)] = tensor;
  return file;
}

RunSummary Run::train() {
  State& s = *state_;
  const ScopedSettings applied(s.settings);
  const Trainer& trainer = *s.trainer;
  const int every = s.settings.checkpoint_every.value_or(0);
  const bool is_new = trainer.steps_done() == 0;
  if (s.leads() && !s.earlier_run_remains) s.resolved.write_beside(s.folder.path());
  if (!is_new) s.finish_evaluation();
  // With these settings, a run that dies before its first checkpoint can start again.
  if (is_new && !s.earlier_run_remains && s.leads()) s.folder.write_config(s.settings);
  if (is_new && s.settings.init) s.report_start();

  bool stop = !is_new && s.on_any_rank(s.asked_to_stop());
  for (bool is_first = true; !trainer.finished() && !stop; is_first = false) {
    const bool report_is_due = s.step();
    if (is_first && trainer.options().fp8) s.note(describe_fp8(trainer.fp8_weights()));
    stop = s.on_any_rank(s.asked_to_stop());
    const bool checkpoint_is_due = every > 0 && trainer.steps_done() % every == 0;
    if (!report_is_due && !checkpoint_is_due && !stop) continue;
    TrainReport& report = s.summary.last = s.report(stop);
    stop = stop || s.on_any_rank(s.asked_to_stop());
    s.summary.kept_earlier_run = stop && s.keeps_earlier_run(checkpoint_is_due);
    if (s.summary.kept_earlier_run) break;
    s.correct_steps(report);
    const bool is_last = stop || trainer.finished();
    s.record(report, checkpoint_is_due || is_last, is_last);
    if (s.hooks.on_report && !is_last) s.hooks.on_report(report);
  }
  if (s.stop_file_was_seen) s.folder.remove_stop_file();
  s.summary.finished = trainer.finished() && s.summary.last.val_loss;
  return s.summary;
}

}  // namespace ft
