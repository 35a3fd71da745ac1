#include <fmt/format.h>

#include <cmath>
#include <csignal>

#include "flashtape/core/files/output.h"
#include "flashtape/train/cli/command.h"
#include "flashtape/train/run/metrics.h"
#include "flashtape/train/run/run_folder.h"

namespace ft::cli {
namespace {

struct TrainCommand : Command {
  TrainCommand(CLI::App& parent, const Task& own)
      : Command(parent, own, "train",
                own.model
                    ? "Train the model"
                    : "Train a GPT from scratch, or fine-tune a model on text, chats, preferences or rewards",
                detail::kSteps) {
    if (has_own_model()) set_help("--init", "Start from the weights in a run's folder or a safetensors file");
    CLI::Option* resuming = app.add_flag("--resume", resume, "Continue the run in --out, with its settings");
    app.add_flag("--overwrite", overwrite, "Replace the run in --out")->excludes(resuming);
    app.add_option("--trace", trace, "Write a Perfetto trace of the first three steps to this file");
    app.add_flag("--find-nan", find_nan, "Stop at the first op that makes a NaN, and name it (slow)");
    app.add_option("--stop-at", stop_at, "Save and exit after this step")->check(at_least(1));
    describe_use(
        {"--data", "--val-data", "--out", "--init", "--lora", "--preset", "--depth", "--context", "--steps",
         "--epochs", "--minutes", "--batch", "--learning-rate", "--resume", "--overwrite"},
        {"train --data my.txt --preset modern --minutes 2 --out runs/mine",
         "train --init HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora 16 --out runs/tuned",
         "train --init runs/tuned --data questions.jsonl --reward exact --lora 16 --out runs/grpo"});
  }
  void check_usage() override {
    if (!settings.out) throw CLI::RequiredError("--out");
    if (!settings.data && !resume && !task.training.defined()) throw CLI::RequiredError("--data");
  }
  bool joins_ranks() const override { return true; }
  int run() override;

  std::chrono::steady_clock::time_point started = std::chrono::steady_clock::now();  // before the device is
  bool resume = false, find_nan = false;
  std::string trace;
  std::optional<int> stop_at;
};

volatile std::sig_atomic_t stop_was_requested = 0;

// The trace's folder may be the run's, so this is checked once the run has made it.
void check_trace(const TrainCommand& command, const Run& run) {
  if (command.trace.empty()) return;
  std::vector<detail::Path> others = detail::RunFolder(command.settings.out.value_or("")).files();
  others.emplace_back(command.trace);
  detail::require_apart(others, {});
  command.check_outputs({{command.trace, kTraceFile}}, run.data_files());
}

// An older config has no checksum of `init`, but a run that started from its own folder has surely
// replaced that model.
void refuse_config_of_overwritten_start(const TrainCommand& command) {
  const Settings& settings = command.settings;
  if (!settings.init || settings.init_checksum || command.flags.init || command.resume) return;
  const detail::RunFolder run(
      std::filesystem::absolute(command.config.empty() ? "." : command.config).parent_path());
  require(!detail::same_file(run.config_file(), command.config) || !run.has_model() ||
              !detail::run_holds(run.path(), detail::folder_of_model(*settings.init)),
          "the run in ", run.path().string(), " has replaced the model that it started from, so ",
          command.config,
          " would not repeat it. To start from the model as it is now, name that with --init");
}

// A resolved config lists every setting, so a config's value counts only if it is not the default.
void note_unused_settings(const TrainCommand& command, const Run& run, int ranks) {
  const Settings &flags = command.flags, &given = command.settings;
  const auto chosen = [&](auto field, auto by_default) {
    return flags.*field || (given.*field).value_or(by_default) != by_default;
  };
  if (const GptConfig* config = detail::config_of(run.model())) {
    const bool has_rope = config->position_kind() == PositionKind::rotary;
    note_no_effect(chosen(&Settings::rope_theta, GptConfig().rope_theta) && !has_rope, "--rope-theta",
                   "without RoPE, which --form llama and --positions rotary have");
    note_no_effect(given.depth && !given.init && !Preset(run.settings().preset.value_or("tiny")).is_scaled(),
                   "--depth", "without --preset modern or speedrun");
  }
  note_no_effect(chosen(&Settings::muon_scale, MuonRule().scale) && run.settings().optimizer != "muon",
                 "--muon-scale", "without --optimizer muon");
  note_on_fp8(run.settings(), run.model().device());
  note_no_effect(given.shard == true && ranks == 1, "--shard", "on one rank");
  note_no_effect(flags.timeout && ranks == 1, "--timeout", "on one rank");
  note_no_effect(flags.graph && run.model().device() == Device::cpu, "--graph or --no-graph", "on the CPU");
}

std::string describe_devices(const Run& run, int ranks) {
  const int tensor = run.settings().tensor.value_or(1);
  return describe(run.model().device()) + (ranks > 1 ? fmt::format(", on each of {} ranks", ranks) : "") +
         (tensor > 1 ? fmt::format("; each layer is split over {}", tensor) : "");
}

int64_t count_trainable(const Parameters& parameters) {
  int64_t count = 0;
  for (const Parameters::Entry& entry : parameters.entries())
    count += entry.frozen() ? 0 : entry.split.whole_shape(entry.master.shape()).numel();
  return count;
}

std::string describe_data(const Run& run) {
  const BatchSource::Facts &training = run.task().training.facts(), &held_out = run.task().held_out.facts();
  if (training.count == 0 || held_out.count == 0) return "";
  const auto* language_model = dynamic_cast<const LanguageModel*>(&run.model());
  return fmt::format("\nData: {} {} to train on, {} held out{}{}", training.count, training.unit,
                     held_out.count,
                     language_model != nullptr ? fmt::format(", vocabulary {}", language_model->vocab()) : "",
                     training.details.empty() ? "" : "; " + training.details);
}

// Epochs can differ a little in length.
std::string describe_passes(const Task& task) {
  const TrainOptions& recipe = task.recipe;
  if (task.training.facts().count == 0) return "";
  const double rows = 1.0 * recipe.steps * recipe.batch * recipe.accumulate;
  const double epochs =
      std::max(1.0, std::round(rows / task.training.rows_in(1, recipe.context, recipe.seed)));
  return fmt::format(": {:.2f} passes over the data",
                     epochs * rows / task.training.rows_in(epochs, recipe.context, recipe.seed));
}

void introduce(const Run& run, int ranks) {
  const Settings& s = run.settings();
  const TrainOptions& recipe = run.task().recipe;
  const Parameters& parameters = run.model().parameters();
  const std::string& unit = run.task().training.facts().unit;
  const int64_t trainable = count_trainable(parameters), rows = int64_t{recipe.batch} * recipe.accumulate;
  print_note(fmt::format(
      "Model: {}{}{}{}\nSteps: {} to {}, each {}{}{}\nDevice: {}", describe(run.model(), run.task().name),
      trainable < parameters.element_count() ? fmt::format(", of which {} train", format_count(trainable))
                                             : "",
      s.attention ? fmt::format(", {} attention", *s.attention) : "", describe_data(run), run.steps_done(),
      recipe.steps,
      recipe.context > 0 && !run.task().objective.wrap
          ? fmt::format("{} x {} tokens", rows, recipe.context)
          : fmt::format("{} {}", rows,
                        unit.substr(0, unit.size() - (rows == 1 && unit.ends_with('s') ? 1 : 0))),
      describe_passes(run.task()), s.dropout > 0 ? fmt::format(", with dropout {}", *s.dropout) : "",
      describe_devices(run, ranks)));
}

std::string describe_val_loss(const TrainReport& report) {
  if (!report.val_loss) return "";
  const std::optional<double>& bits = report.val_bits_per_byte;
  return fmt::format(", val loss {:.4f}{}{}", *report.val_loss,
                     bits ? fmt::format(" ({:.3f} bits per byte)", *bits) : "",
                     describe_metrics(report, ", "));
}

void print_summary(const RunSummary& summary, std::optional<double> loss_at_start, double seconds,
                   const std::string& out, bool json) {
  const TrainReport& last = summary.last;
  if (json) {
    Fields fields = detail::fields_of(last);
    fields.insert(fields.end(), {{"best_val_loss", or_null(summary.best_val_loss)},
                                 {"best_step", summary.best_step},
                                 {"seconds", seconds},
                                 {"finished", summary.finished}});
    return print_json(fields);
  }
  if (loss_at_start && loss_at_start <= summary.best_val_loss) {
    print_line(fmt::format("No step had a lower val loss than the model that the run started from, {:.4f}",
                           *loss_at_start));
  } else if (summary.best_val_loss && summary.best_step != last.step) {
    print_line(fmt::format("The best val loss was {:.4f}, at step {}; that model is in {}",
                           *summary.best_val_loss, summary.best_step,
                           (std::filesystem::path(out) / "best").string()));
  }
  print_line(fmt::format(
      "{} at step {} after {}: train loss {:.4f}{}, {:.0f} tokens/s, peak {}; saved in {}{}",
      summary.finished ? "Finished" : "Stopped", last.step, format_seconds(seconds), last.train_loss,
      describe_val_loss(last), last.tokens_per_s, memory::format_bytes(last.peak_bytes), out,
      summary.finished ? "" : ", where --resume goes on"));
}

int TrainCommand::run() {
  const detail::Stopwatch watch(started);
  const Group group = Group::world();
  const bool leads = group.rank() == 0;
  int last_traced = 0;
  std::optional<double> loss_at_start;
  std::optional<OpLog> log;
  const auto end_trace = [&] {
    if (log) write_trace(trace, log->finish());
    log.reset();
  };
  const RunHooks hooks{
      .on_note = print_note,
      .on_report =
          [&](const TrainReport& report) {
            if (json) {
              print_json(detail::fields_of(report));
            } else if (report.val_loss) {
              print_line(fmt::format("step {:>6}  train loss {:.4f}  val loss {:.4f}{}", report.step,
                                     report.train_loss, *report.val_loss, describe_metrics(report, "  ")));
            }
            show_progress(report, report.steps);
            if (report.step == 0) loss_at_start = report.val_loss;
            if (report.step == 0 && log) log.emplace(device);  // The trace is of steps alone.
          },
      .on_evaluation =
          [](const Evaluation& so_far) {
            show_progress(fmt::format("evaluating  {:.0f}%  loss {:.3f}", 100 * so_far.done, so_far.loss));
          },
      .should_stop =
          [&](int step) {
            if (step >= last_traced) end_trace();
            return step >= stop_at.value_or(INT32_MAX) || stop_was_requested != 0;
          },
      .interrupted = [] { return stop_signal() != 0 || output_error() != 0; },
      .started = started,
      .on_progress = show_reading};
  refuse_config_of_overwritten_start(*this);
  outlive_output();
  // Launchers pass this signal on to the ranks, and unlike SIGINT and SIGTERM, follow it with no SIGKILL.
  std::signal(SIGUSR1, [](int) { stop_was_requested = 1; });
  if (!has_own_model() && settings.init && !resume) find_with_progress(*settings.init);
  const Start start = resume ? Start::resume : overwrite ? Start::overwrite : Start::fresh;
  Run run(task, settings, start, hooks, group);
  run.settings().apply();  // A resumed run has stored settings, and what we print should follow them.
  if (leads) {
    check_trace(*this, run);
    note_unused_settings(*this, run, group.size());
    introduce(run, group.size());
  }
  if (leads && run.steps_done() == run.settings().steps)
    print_note("The run has finished. To train it longer, add --minutes, or a larger --steps or --epochs");

  stop_on_signals();
  std::optional<NanCheck> nan_check;
  if (find_nan) nan_check.emplace();
  last_traced = run.steps_done() + 3;
  if (leads && !trace.empty()) log.emplace(device = run.model().device());
  const RunSummary summary = run.train();
  group.sum(0);  // If rank 0 hangs while it saves, the others end the job at the time limit.
  end_trace();
  const std::string out = settings.out.value_or("");
  if (summary.kept_earlier_run) {
    if (leads)
      print_note(
          fmt::format("Stopped at step {}, before the first checkpoint; the earlier run in {} is unchanged",
                      summary.last.step, out));
    return stop_signal() == 0 ? 0 : 128 + stop_signal();
  }
  if (leads) print_summary(summary, loss_at_start, watch.seconds(), out, json);
  if (leads && output_error() != 0)
    print_note(
        fmt::format("The output can no longer be written; the run is saved at step {}", summary.last.step));
  return summary.finished || stop_signal() == 0 ? 0 : 128 + stop_signal();
}

}  // namespace

std::unique_ptr<Command> add_train(CLI::App& parent, const Task& task) {
  return std::make_unique<TrainCommand>(parent, task);
}

}  // namespace ft::cli
