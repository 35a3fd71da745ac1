#include "flashtape/core/files/output.h"
#include "flashtape/train/cli/command.h"

namespace ft::cli {
namespace {

struct PlanCommand : StepCommand {
  PlanCommand(CLI::App& parent, const Task& own)
      : StepCommand(parent, own, "plan",
                    "Predict a training step's memory without running it (needs no GPU)") {
    app.add_option("--ranks", ranks,
                   "Plan for one rank of a job with this many; default: --tensor times --ring")
        ->check(at_least(1));
    set_help("--tensor", "Ranks that split each layer's heads and hidden units; default: 1");
    set_help("--ring", "Ranks that split each sequence (ring attention); default: 1");
    set_help("--shard", "Shard the optimiser's state across ranks (ZeRO-1); default: off");
    app.add_option("--budget", budget, "Memory to fit in, such as 24GiB; default: the device's free memory")
        ->check(parsed_by(memory::parse_bytes, ""));
    add_alternatives("fused unfused", "all three");
    app.add_flag("--tape", tape,
                 "Instead, list the tape's ops and saved tensors, for the first backend and mode")
        ->excludes("--json");
    app.add_option("--dot", dot, "Like --tape, but write a graph to this Graphviz file");
    add_overwrite();
    describe_use({"--data", "--init", "--lora", "--preset", "--depth", "--batch", "--context", "--budget",
                  "--device", "--tape"},
                 {"plan --preset gpt2 --device cuda --budget 24GiB", "plan --layers 1 --tape"});
  }
  void apply_settings() override {
    const memory::DryRun for_any_device;
    Command::apply_settings();
  }
  int run() override;

  std::optional<int> ranks;
  std::string budget, dot;
  bool tape = false;
};

constexpr const char* kPlanColumns = "{:<10} {:<9} {:>11} {:>5} {:>14} {:>16}";

// What is free on this GPU, or on an idle H100, less what CUDA will take for its libraries and kernels.
size_t default_budget(Device device) {
  if (device == Device::cpu) return memory::limit(device);
  constexpr size_t kForCuda = size_t{512} << 20;
  return cuda_available() ? std::max(memory::limit(device), kForCuda) - kForCuda : size_t{78} << 30;
}

int show_tape(const PlanCommand& command, const StepSetup& setup) {
  command.check_outputs({{command.dot, kGraphFile}});
  with_planned_tape(setup, [&](const Tape& tape) {
    if (command.tape) print_text(detail::join(tape));
    if (command.dot.empty()) return;
    detail::write_small_file(command.dot, tape.graphviz());
    print_note("Wrote " + command.dot + ", which `dot -Tsvg` draws");
  });
  return 0;
}

void introduce_plan(const StepSetup& setup, size_t budget) {
  const int accumulate = setup.training.accumulate;
  print_note(
      fmt::format("A training step of {}, at batch {}{} and context {}, in {}\nDevice: {}{}; budget {}\n",
                  setup.chosen_task().name, setup.training.batch,
                  accumulate > 1 ? fmt::format(" ({} are accumulated)", accumulate) : "", setup.context(),
                  name_of(setup.dtype),
                  setup.device == Device::cpu ? "the CPU (--device cuda plans for a GPU)"
                  : cuda_available()          ? describe(setup.device)
                                              : "an H100",
                  setup.ranks > 1 ? fmt::format(", for one of {} ranks", setup.ranks) : "",
                  memory::format_bytes(budget)));
}

void print_plan(const StepSetup& setup, size_t budget, bool json) {
  const std::optional<size_t> peak = plan_peak(setup);
  const bool fits = peak && *peak <= budget && plan_peak(setup, budget);  // Holes between blocks count too.
  const int batch = max_batch(setup, budget), length = max_context(setup, budget);
  const std::string attention(name_of(setup.attention())), mode(name_of(setup.recompute()));
  if (json)
    return print_json({{"attention", attention},
                       {"recompute", mode},
                       {"peak_bytes", peak ? Json(*peak) : Json()},
                       {"fits", fits},
                       {"max_batch", batch},
                       {"max_context", length},
                       {"budget_bytes", budget}});
  const std::string shown = peak ? memory::format_bytes(*peak) : "too large";
  print_line(fmt::format(kPlanColumns, attention, mode, shown, fits ? "yes" : "no", batch, length));
}

int PlanCommand::run() {
  const int ring = settings.ring.value_or(1), tensor = settings.tensor.value_or(1);
  const int job = ranks.value_or(static_cast<int>(std::min<int64_t>(int64_t{tensor} * ring, INT32_MAX)));
  require(job % (int64_t{tensor} * ring) == 0,
          "--ranks must be a multiple of --tensor times --ring, which is ", int64_t{tensor} * ring, ", got ",
          job);
  require(ring == 1 || (!tape && dot.empty()), "--tape and --dot cannot show a ring; leave --ring out");
  note_no_effect(settings.shard == true && job == tensor, "--shard",
                 "unless --ranks is larger than --tensor");
  StepSetup setup =
      StepSetup::of(resolved(ResolveOptions::Purpose::plan, Group::planned(job)).task, device, dtype);
  setup.ranks = job;
  setup.tensor = tensor;
  const std::vector<Backend> all_backends =  // A ring's attention is always fused.
      parsed_or(backends, parse_backend,
                ring > 1 ? std::vector{Backend::fused} : std::vector{Backend::fused, Backend::unfused});
  const std::vector<Recompute> all_modes =
      parsed_or(recomputes, parse_recompute, {Recompute::none, Recompute::qkv, Recompute::block});
  setup.set_attention(all_backends[0]);
  setup.set_recompute(all_modes[0]);
  if (tape || !dot.empty()) return show_tape(*this, setup);

  const std::string given = budget.empty() ? settings.memory_limit.value_or("") : budget;
  const size_t bytes = given.empty() ? default_budget(device) : memory::parse_bytes(given);
  introduce_plan(setup, bytes);
  if (!json)
    print_line(fmt::format(kPlanColumns, "attention", "recompute", "peak", "fits", "largest batch",
                           "longest context"));
  for (const Backend each : all_backends) {
    for (const Recompute mode : all_modes) {
      setup.set_attention(each);
      setup.set_recompute(mode);
      print_plan(setup, bytes, json);
    }
  }
  return 0;
}

}  // namespace

std::unique_ptr<Command> add_plan(CLI::App& parent, const Task& task) {
  return std::make_unique<PlanCommand>(parent, task);
}

}  // namespace ft::cli
