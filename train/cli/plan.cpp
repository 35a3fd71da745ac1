#include "flashtape/core/files/output.h"
#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"

namespace ft::cli {
namespace {

constexpr const char* kPlanColumns = "{:<10} {:<9} {:>11} {:>5} {:>14} {:>16}";

// What is free on this GPU, or on an idle H100, less what CUDA will take for its libraries and kernels.
size_t default_budget(Device device) {
  if (device == Device::cpu) return memory::limit(device);
  constexpr size_t kForCuda = size_t{512} << 20;
  return cuda_available() ? std::max(memory::limit(device), kForCuda) - kForCuda : size_t{78} << 30;
}

int show_tape(const Context& context, const StepSetup& setup) {
  context.check_outputs({{context.args.dot, kGraphFile}});
  with_planned_tape(setup, [&](const Tape& tape) {
    if (context.args.tape) print_text(detail::join(tape));
    if (context.args.dot.empty()) return;
    detail::write_small_file(context.args.dot, tape.graphviz());
    print_note("Wrote " + context.args.dot + ", which `dot -Tsvg` draws");
  });
  return 0;
}

}  // namespace

int plan(const Context& context) {
  const Arguments& args = context.args;
  StepSetup setup = context.step_setup("tiny");
  const int ring = context.settings.ring.value_or(1);
  setup.tensor = context.settings.tensor.value_or(1);
  setup.ranks =
      args.ranks.value_or(static_cast<int>(std::min<int64_t>(int64_t{setup.tensor} * ring, INT32_MAX)));
  require(setup.ranks % (int64_t{setup.tensor} * ring) == 0,
          "--ranks must be a multiple of --tensor times --ring, which is ", int64_t{setup.tensor} * ring,
          ", got ", setup.ranks);
  require(ring == 1 || (!args.tape && args.dot.empty()),
          "--tape and --dot cannot show a ring; leave --ring out");
  note_no_effect(context.settings.shard == true && setup.ranks == setup.tensor, "--shard",
                 "unless --ranks is larger than --tensor");
  const std::vector<Backend> backends =  // A ring's attention is always fused.
      context.backends(ring > 1 ? std::vector{Backend::fused}
                                : std::vector{Backend::fused, Backend::unfused});
  const std::vector<Recompute> recomputes =
      context.recomputes({Recompute::none, Recompute::qkv, Recompute::block});
  setup.set_attention(backends[0]);
  setup.set_recompute(recomputes[0]);
  if (args.tape || !args.dot.empty()) return show_tape(context, setup);

  const std::string given = args.budget.empty() ? context.settings.memory_limit.value_or("") : args.budget;
  const size_t budget = given.empty() ? default_budget(setup.device) : memory::parse_bytes(given);
  const std::string model =
      setup.task ? setup.task->name
                 : fmt::format("{} layers, {} heads and width {}{}", setup.model.layers, setup.model.heads,
                               setup.model.width,
                               setup.lora ? fmt::format(" with LoRA of rank {}", setup.lora->rank) : "");
  print_note(
      fmt::format("A training step of {}, at batch {} and context {}, in {}\n"
                  "Device: {}{}; budget {}\n",
                  model, setup.training.batch, setup.context(), name_of(setup.dtype),
                  setup.device == Device::cpu ? "the CPU (--device cuda plans for a GPU)"
                  : cuda_available()          ? describe(setup.device)
                                              : "an H100",
                  setup.ranks > 1 ? fmt::format(", for one of {} ranks", setup.ranks) : "",
                  memory::format_bytes(budget)));
  if (!args.json)
    print_line(fmt::format(kPlanColumns, "attention", "recompute", "peak", "fits", "largest batch",
                           "longest context"));
  for (const Backend backend : backends) {
    for (const Recompute recompute : recomputes) {
      setup.set_attention(backend);
      setup.set_recompute(recompute);
      const std::optional<StepMeasurement> step = plan_step(setup);
      const bool fits = plan_step(setup, budget).has_value();
      const int batch = max_batch(setup, budget), length = max_context(setup, budget);
      const std::string attention(name_of(backend)), mode(name_of(recompute));
      args.json ? print_json({{"attention", attention},
                              {"recompute", mode},
                              {"peak_bytes", step ? Json(step->peak_bytes) : Json()},
                              {"fits", fits},
                              {"max_batch", batch},
                              {"max_context", length},
                              {"budget_bytes", budget}})
                : print_line(fmt::format(kPlanColumns, attention, mode,
                                         step ? memory::format_bytes(step->peak_bytes) : "too large",
                                         fits ? "yes" : "no", batch, length));
    }
  }
  return 0;
}

}  // namespace ft::cli
