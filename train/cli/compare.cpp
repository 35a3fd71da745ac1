#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"

namespace ft::cli {
namespace {

constexpr const char* kColumns = "{:>8}  {:<9}  {:>15}  {:>10}  {:>10}  {:>10}  {:>7}";

void print_row(const GptConfig& model, const std::optional<StepMeasurement>& step, bool json) {
  const std::string attention(name_of(model.attention));
  if (json) {
    const auto field = [&](auto member) { return step ? Field::Value((*step).*member) : nullptr; };
    return print_json({{"attention", attention},
                       {"context", model.context},
                       {"status", step ? "ok" : "out_of_memory"},
                       {"loss", field(&StepMeasurement::loss)},
                       {"attention_saved_bytes", field(&StepMeasurement::attention_saved_bytes)},
                       {"saved_bytes", field(&StepMeasurement::saved_bytes)},
                       {"peak_bytes", field(&StepMeasurement::peak_bytes)},
                       {"reserved_bytes", field(&StepMeasurement::reserved_bytes)},
                       {"step_ms", field(&StepMeasurement::step_ms)}});
  }
  if (!step)
    return print_line(fmt::format("{:>8}  {:<9}  {:>15}", model.context, attention, "out of memory"));
  using memory::format_bytes;
  print_line(fmt::format(kColumns, model.context, attention, format_bytes(step->attention_saved_bytes),
                         format_bytes(step->saved_bytes), format_bytes(step->peak_bytes),
                         fmt::format("{:.1f} ms", step->step_ms), fmt::format("{:.4f}", step->loss)));
}

}  // namespace

int compare(const Context& context) {
  const Arguments& args = context.args;
  StepSetup setup{context.settings.model("tiny"), context.settings.batch.value_or(1), context.device,
                  context.dtype, context.seed};
  setup.repeats = context.device == Device::cuda ? 3 : 1;
  const GptConfig& model = setup.model;
  print_note(fmt::format(
      "Training steps at batch {} in {}: {} layers, {} heads, width {}\nDevice: {}; memory limit {}\n",
      setup.batch, name_of(setup.dtype), model.layers, model.heads, model.width, describe(setup.device),
      memory::format_bytes(memory::limit(setup.device))));
  if (!args.json)
    print_line(fmt::format(kColumns, "context", "attention", "attention saved", "all saved", "peak", "step",
                           "loss"));
  for (const int length : args.lengths.empty() ? std::vector{256, 512, 1024, 2048, 4096} : args.lengths) {
    for (const Backend backend : context.backends({Backend::fused, Backend::unfused})) {
      setup.model.context = length;
      setup.model.attention = backend;
      show_progress(fmt::format("running {} attention at context {}", name_of(backend), length));
      try {
        print_row(model, measure_step(setup), args.json);
      } catch (const OutOfMemory&) {
        print_row(model, std::nullopt, args.json);
      }
    }
  }
  if (!args.json) {
    print_line(
        "\n'attention saved' is what attention keeps for backward beyond q, k, v and o:\n"
        "two numbers a row when fused, and every probability when not.");
  }
  return 0;
}

}  // namespace ft::cli
