#include <csignal>

#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"

namespace ft::cli {
namespace {

volatile std::sig_atomic_t stop_signal = 0;

// The first Ctrl-C lets the run save; a second one ends it at once. SIGTERM may come any number of times.
void ask_to_stop(int signal) {
  stop_signal = signal;
  std::signal(SIGINT, SIG_DFL);
}

Fields fields_of(const TrainReport& r) {
  return {{"step", r.step},
          {"train_loss", r.train_loss},
          {"val_loss", or_null(r.val_loss)},
          {"learning_rate", r.learning_rate},
          {"gradient_norm", r.gradient_norm},
          {"tokens_per_s", r.tokens_per_s},
          {"peak_bytes", r.peak_bytes}};
}

void introduce(const Run& run, int ranks) {
  const Gpt& model = run.saved().model;
  const Settings& s = run.settings();
  print_note(
      fmt::format("Model: {}, {} attention\nData: {} tokens to train on, {} held out, vocabulary {}\n"
                  "Steps: {} to {}, each {} x {} tokens\nDevice: {}{}",
                  describe(model), name_of(model.config().attention), run.training().size(),
                  run.held_out().size(), model.config().vocab, run.steps_done(), s.steps.value_or(0),
                  s.batch.value_or(0) * s.accumulate.value_or(0), s.context.value_or(0),
                  describe(model.device()), ranks > 1 ? fmt::format(", on each of {} ranks", ranks) : ""));
}

void print_summary(const RunSummary& summary, double seconds, const std::string& out, bool json) {
  const TrainReport& last = summary.last;
  if (json) {
    Fields fields = fields_of(last);
    fields.insert(fields.end(), {{"best_val_loss", or_null(summary.best_val_loss)},
                                 {"best_step", summary.best_step},
                                 {"seconds", seconds},
                                 {"finished", summary.finished}});
    return print_json(fields);
  }
  if (summary.best_val_loss && summary.best_step != last.step) {
    print_line(fmt::format("The best val loss was {:.4f}, at step {}; that model is in {}",
                           *summary.best_val_loss, summary.best_step,
                           (std::filesystem::path(out) / "best").string()));
  }
  print_line(fmt::format(
      "{} at step {} after {}: train loss {:.4f}{}, {:.0f} tokens/s, peak {}; saved in {}{}",
      summary.finished ? "Finished" : "Stopped", last.step, format_seconds(seconds), last.train_loss,
      last.val_loss ? fmt::format(", val loss {:.4f}", *last.val_loss) : "", last.tokens_per_s,
      memory::format_bytes(last.peak_bytes), out, summary.finished ? "" : ", where --resume goes on"));
}

}  // namespace

int train(const Context& context) {
  const Arguments& args = context.args;
  const detail::Stopwatch watch;
  const Group group = Group::world();
  const bool leads = group.rank() == 0;
  int steps = 0, last_traced = 0;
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
              print_json(fields_of(report));
            } else if (report.val_loss) {
              print_line(fmt::format("step {:>6}  train loss {:.4f}  val loss {:.4f}", report.step,
                                     report.train_loss, *report.val_loss));
            }
            show_progress(report, steps);
          },
      .on_evaluation =
          [](const Evaluation& so_far) {
            show_progress(fmt::format("evaluating  {:.0f}%  loss {:.3f}", 100 * so_far.done, so_far.loss));
          },
      .should_stop =
          [&](int step) {
            if (step >= last_traced) end_trace();
            return stop_signal != 0 || step >= args.stop_at.value_or(INT32_MAX);
          }};
  Run run(context.settings,
          args.resume      ? Start::resume
          : args.overwrite ? Start::overwrite
                           : Start::fresh,
          hooks, group);
  steps = run.settings().steps.value_or(0);
  if (leads) introduce(run, group.size());
  if (leads && run.steps_done() == steps) print_note("The run has finished; a larger --steps trains on");

  std::signal(SIGINT, ask_to_stop);
  std::signal(SIGTERM, ask_to_stop);
  if (std::signal(SIGHUP, ask_to_stop) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);  // as under nohup
  std::optional<NanCheck> nan_check;
  if (args.find_nan) nan_check.emplace();
  last_traced = run.steps_done() + 3;
  if (leads && !args.trace.empty()) log.emplace(run.saved().model.device());
  const RunSummary summary = run.train();
  end_trace();
  if (leads) print_summary(summary, watch.seconds(), context.settings.out.value_or(""), args.json);
  return summary.finished || stop_signal == 0 ? 0 : 128 + stop_signal;
}

}  // namespace ft::cli
