#include <fmt/format.h>

#include <cmath>
#include <csignal>

#include "flashtape/core/files/output.h"
#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"
#include "flashtape/train/run/metrics.h"
#include "flashtape/train/run/run_folder.h"

namespace ft::cli {
namespace {

volatile std::sig_atomic_t stop_signal = 0, stop_was_requested = 0;

// The first Ctrl-C lets the run save; a second one ends it at once. SIGTERM may come any number of times.
void ask_to_stop(int signal) {
  stop_signal = signal;
  std::signal(SIGINT, SIG_DFL);
}

// The trace's folder may be the run's, so this is checked once the run has made it.
void check_trace(const Context& context, const Run& run) {
  if (context.args.trace.empty()) return;
  std::vector<detail::Path> others = detail::RunFolder(context.settings.out.value_or("")).files();
  others.emplace_back(context.args.trace);
  detail::require_apart(others, {});
  context.check_outputs({{context.args.trace, kTraceFile}}, run.data_files());
}

// Format versions 1 and 2 have no checksum of `init`, but a run that started from its own folder has surely
// replaced that model.
void refuse_config_of_overwritten_start(const Arguments& args, const Settings& settings) {
  if (!settings.init || settings.init_checksum || args.settings.init || args.resume) return;
  const detail::RunFolder run(
      std::filesystem::absolute(args.config.empty() ? "." : args.config).parent_path());
  require(!detail::same_file(run.config_file(), args.config) || !run.has_model() ||
              !run.holds(detail::folder_of_model(*settings.init)),
          "the run in ", run.path().string(), " has replaced the model that it started from, so ",
          args.config, " would not repeat it. To start from the model as it is now, name that with --init");
}

// A resolved config lists every setting, so a config's value counts only if it is not the default.
void note_unused_settings(const Context& context, const Run& run, int ranks) {
  const Settings &flags = context.args.settings, &given = context.settings;
  const auto chosen = [&](auto field, auto by_default) {
    return flags.*field || (given.*field).value_or(by_default) != by_default;
  };
  if (context.args.task == nullptr) {
    const bool has_rope = run.language_model().config().position_kind() == PositionKind::rotary;
    note_no_effect(chosen(&Settings::rope_theta, GptConfig().rope_theta) && !has_rope, "--rope-theta",
                   "without RoPE, which --form llama and --positions rotary have");
    note_no_effect(given.depth && !given.init && !run.settings().chosen_preset().is_scaled(), "--depth",
                   "without --preset modern or speedrun");
  }
  note_no_effect(
      chosen(&Settings::muon_scale, OptimizerOptions().muon_scale) && run.settings().optimizer != "muon",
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

void introduce(const Task& task, const Run& run, int ranks) {
  const Settings& s = run.settings();
  const Parameters& parameters = run.model().parameters();
  const int64_t training = count_trainable(parameters);
  print_note(
      fmt::format("Model: {}: {} parameters in {}{}\nSteps: {} to {}, each {} rows\nDevice: {}", task.name,
                  parameters.element_count(), name_of(parameters.dtype()),
                  training < parameters.element_count() ? fmt::format(", of which {} train", training) : "",
                  run.steps_done(), s.steps.value_or(0), s.batch.value_or(0) * s.accumulate.value_or(0),
                  describe_devices(run, ranks)));
}

std::string describe_adapter(const SavedLanguageModel& saved) {
  if (!saved.adapter) return "";
  const LoraOptions& lora = saved.adapter->adapter.options;
  return fmt::format("\nLoRA: rank {} and alpha {} on {}; only these {:.3g}M parameters train", lora.rank,
                     lora.alpha.value_or(0), fmt::join(lora.targets, ", "),
                     static_cast<double>(count_trainable(saved.model->parameters())) / 1e6);
}

std::string describe_data(const Run& run) {
  const std::optional<PackedExamples>&training = run.training_source().packed(),
        &held_out = run.held_out_source().packed();
  if (!training || !held_out)
    return fmt::format("{} tokens to train on, {} held out, vocabulary {}", run.training().size(),
                       run.held_out().size(), run.language_model().config().vocab);
  int64_t tokens = 0, scored = 0;
  for (const TokenExample& example : training->examples()) {
    tokens += example.length();
    scored += std::ranges::count(example.is_scored, true);
  }
  return fmt::format(
      "{} example{} to train on, {} held out; {} tokens, of which {} are scored; {:.1f}% padding",
      training->examples().size(), training->examples().size() == 1 ? "" : "s", held_out->examples().size(),
      tokens, scored, 100 * training->padding());
}

double passes_over_data(const Run& run, double rows) {
  const std::optional<PackedExamples>& packed = run.training_source().packed();
  if (!packed) return rows * run.settings().context.value_or(0) / static_cast<double>(run.training().size());
  const double epochs = std::max(1.0, std::round(rows / static_cast<double>(packed->rows())));
  return epochs * rows / packed->rows_of_epochs(run.settings().seed.value_or(0), epochs);
}

void introduce(const Run& run, int ranks) {
  const SavedLanguageModel& model = run.language_model();
  const Settings& s = run.settings();
  const int rows = s.batch.value_or(0) * s.accumulate.value_or(0), context = s.context.value_or(0);
  const double passes = passes_over_data(run, 1.0 * s.steps.value_or(0) * rows);
  print_note(fmt::format(
      "Model: {}, {} attention{}\nData: {}\n"
      "Steps: {} to {}, each {} x {} tokens: {:.2f} passes over the data{}\nDevice: {}",
      describe(model), name_of(model.config().attention), describe_adapter(model), describe_data(run),
      run.steps_done(), s.steps.value_or(0), rows, context, passes,
      s.dropout > 0 ? fmt::format(", with dropout {}", *s.dropout) : "", describe_devices(run, ranks)));
}

std::string describe_val_loss(const TrainReport& report) {
  if (!report.val_loss) return "";
  const std::optional<double>& bits = report.val_bits_per_byte;
  return fmt::format(", val loss {:.4f}{}", *report.val_loss,
                     bits ? fmt::format(" ({:.3f} bits per byte)", *bits) : "");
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
  if (loss_at_start && loss_at_start < summary.best_val_loss) {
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

}  // namespace

int train(const Context& context) {
  const Arguments& args = context.args;
  const detail::Stopwatch watch(args.started);
  const Group group = Group::world();
  const bool leads = group.rank() == 0;
  int last_traced = 0;
  std::optional<double> loss_at_start;
  Device device = context.device;
  std::optional<OpLog> log;
  const auto end_trace = [&] {
    if (log) write_trace(args.trace, log->finish());
    log.reset();
  };
  const RunHooks hooks{
      .on_note = print_note,
      .on_report =
          [&](const TrainReport& report) {
            if (args.json) {
              print_json(detail::fields_of(report));
            } else if (report.val_loss) {
              print_line(fmt::format("step {:>6}  train loss {:.4f}  val loss {:.4f}", report.step,
                                     report.train_loss, *report.val_loss));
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
            return step >= args.stop_at.value_or(INT32_MAX) || stop_was_requested != 0;
          },
      .interrupted = [] { return stop_signal != 0 || output_error() != 0; },
      .started = args.started};
  refuse_config_of_overwritten_start(args, context.settings);
  outlive_output();
  // Launchers pass this signal on to the ranks, and unlike SIGINT and SIGTERM, follow it with no SIGKILL.
  std::signal(SIGUSR1, [](int) { stop_was_requested = 1; });
  if (args.task == nullptr && context.settings.init && !args.resume)
    find_with_progress(*context.settings.init);
  const Start start = args.resume ? Start::resume : args.overwrite ? Start::overwrite : Start::fresh;
  Run run = args.task != nullptr ? Run(*args.task, context.settings, start, hooks, group)
                                 : Run(context.settings, start, hooks, group);
  run.settings().apply();  // A resumed run has stored settings, and what we print should follow them.
  if (leads) {
    check_trace(context, run);
    note_unused_settings(context, run, group.size());
    args.task != nullptr ? introduce(*args.task, run, group.size()) : introduce(run, group.size());
  }
  if (leads && run.steps_done() == run.settings().steps)
    print_note("The run has finished. To train it longer, add --minutes, or a larger --steps or --epochs");

  std::signal(SIGINT, ask_to_stop);
  std::signal(SIGTERM, ask_to_stop);
  if (std::signal(SIGHUP, ask_to_stop) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);  // as under nohup
  std::optional<NanCheck> nan_check;
  if (args.find_nan) nan_check.emplace();
  last_traced = run.steps_done() + 3;
  if (leads && !args.trace.empty()) log.emplace(device = run.model().device());
  const RunSummary summary = run.train();
  group.sum(0);  // If rank 0 hangs while it saves, the others end the job at the time limit.
  end_trace();
  const std::string out = context.settings.out.value_or("");
  if (summary.kept_earlier_run) {
    if (leads)
      print_note(
          fmt::format("Stopped at step {}, before the first checkpoint; the earlier run in {} is unchanged",
                      summary.last.step, out));
    return stop_signal == 0 ? 0 : 128 + stop_signal;
  }
  if (leads) print_summary(summary, loss_at_start, watch.seconds(), out, args.json);
  if (leads && output_error() != 0)
    print_note(
        fmt::format("The output can no longer be written; the run is saved at step {}", summary.last.step));
  return summary.finished || stop_signal == 0 ? 0 : 128 + stop_signal;
}

}  // namespace ft::cli
