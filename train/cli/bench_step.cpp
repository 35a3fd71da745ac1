#include "flashtape/train/cli/command.h"

namespace ft::cli {
namespace {

struct StepBench : StepCommand {
  StepBench(CLI::App& parent, const Task& own)
      : StepCommand(parent, own, "step",
                    "Time a training step: forward, backward, clipping and the optimiser") {
    set_help("--preset",
             "Model size and hyperparameters, which other flags override; default: gpt2, or with --data as "
             "for `train`");
    set_help("--bias",
             "Use biases in linear layers and layer norms; default: without --data, on for --form gpt2");
    set_help("--dropout", "Dropout probability; default: without --data, 0");
    app.add_option("--repeats", repeats, "Number of timed rounds (0 times only the first step); default: 7")
        ->check(at_least(0));
    app.add_flag("--profile", profile, "Print the time of each op, instead of the whole step's");
    app.add_option("--trace", trace, "Also write a Perfetto trace of one step to this file");
    add_overwrite();
    describe_use({"--init", "--lora", "--preset", "--depth", "--batch", "--context", "--profile"},
                 {"bench step --preset tiny --profile"});
  }
  int run() override;

  int repeats = 7;
  bool profile = false;
  std::string trace;
};

// The peers that this is compared with have biases in GPT-2's form.
void take_usual_model(Settings& settings) {
  settings.preset = settings.preset.value_or("gpt2");
  const bool is_gpt2 =
      settings.form ? settings.form == "gpt2" : Preset(*settings.preset).config().form == Form::gpt2;
  settings.bias = settings.bias.value_or(is_gpt2);
}

void print_profile(const std::vector<OpTime>& times, bool json) {
  constexpr const char* kRow = "{:<30} {:>6} {:>9} {:>9} {:>9}";
  const auto print = [&](const OpTime& t) {
    print_line(fmt::format(kRow, t.op + (t.backward ? " backward" : ""), t.calls, fmt::format("{:.3f}", t.ms),
                           fmt::format("{:.3f}", t.floor_ms), fmt::format("{:.3f}", t.ms - t.floor_ms)));
  };
  if (!json) print_line(fmt::format(kRow, "op", "calls", "ms", "floor", "over"));
  OpTime total{"all", false};
  for (const OpTime& t : times) {
    json ? print_json({{"op", t.op},
                       {"backward", t.backward},
                       {"calls", t.calls},
                       {"ms", t.ms},
                       {"floor_ms", t.floor_ms}})
         : print(t);
    total.calls += t.calls, total.ms += t.ms, total.floor_ms += t.floor_ms;
  }
  if (json) return;
  print(total);
  print_line(
      "\nAn op's floor is the longer of moving its tensors at a large copy's rate, and doing its matrix "
      "products\n"
      "at a large product's. Tensors that are in cache can move faster.");
}

int StepBench::run() {
  if (!has_own_model() && !settings.data) {  // With data, it is the very step that `train` would take.
    settings.dropout = settings.dropout.value_or(0);
    if (!settings.init) take_usual_model(settings);
  }
  const Resolved run = resolved(ResolveOptions::Purpose::measure);
  StepSetup setup = StepSetup::of(run.task, device, dtype);
  setup.warmup_seconds = 1;
  setup.repeats = repeats;
  const std::string preset = settings.preset.value_or(has_own_model() ? task.name : Preset().name());
  const std::string name = settings.init.value_or(preset) +
                           (settings.lora ? fmt::format(", LoRA of rank {}", *settings.lora) : "");
  check_outputs({{trace, kTraceFile}}, run.data_files);
  note_on_fp8(settings, device);
  require_room_for_step(setup);
  show_progress("timing training steps");
  if (!trace.empty()) write_trace(trace, log_step(setup));
  if (profile) return print_profile(profile_step(setup), json), 0;
  const StepMeasurement step = measure_step(setup);
  if (setup.training.fp8) print_note(detail::describe_fp8(step.fp8_weights));
  const int batch = setup.training.batch;
  const double tokens_per_s =
      1e3 * detail::tokens_of_a_step(setup.training, run.task.training) / step.step_ms;
  const std::string attention(name_of(setup.attention()));
  if (json) {
    print_json({{"preset", settings.init ? Json() : Json(preset)},
                {"batch", batch},
                {"context", setup.context()},
                {"backend", attention},
                {"recompute", std::string(name_of(setup.recompute()))},
                {"step_ms", step.step_ms},
                {"tokens_per_s", tokens_per_s},
                {"first_step_s", step.first_step_s},
                {"peak_mib", static_cast<double>(step.peak_bytes) / 0x1p20},
                {"reserved_mib", static_cast<double>(step.reserved_bytes) / 0x1p20},
                {"threads", thread_count()},
                {"graph", step.replayed}});
  } else {
    print_line(fmt::format(
        "{}, batch {}, context {}, {} attention, {} on {}:\n{:.2f} ms a step, {:.0f} tokens/s, peak {}", name,
        batch, setup.context(), attention, name_of(setup.dtype), describe(setup.device), step.step_ms,
        tokens_per_s, memory::format_bytes(step.peak_bytes)));
  }
  return 0;
}

}  // namespace

std::unique_ptr<Command> add_bench_step(CLI::App& parent, const Task& task) {
  return std::make_unique<StepBench>(parent, task);
}

}  // namespace ft::cli
