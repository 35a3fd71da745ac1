#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"

namespace ft::cli {
namespace {

constexpr const char* kColumns = "{:<10} {:>4} {:>7} {:>6} {:>6} {:>6} {:>10} {:>10} {:>12} {:>12}";

// Forward counts 4 B H T^2 D operations, half of that when causal, and backward 2.5 times as many.
void time_attention(const AttentionSetup& setup, bool json) {
  const int64_t batch = setup.shape[0], length = setup.shape[1], heads = setup.shape[2], dim = setup.shape[3];
  const bool causal = setup.options.causal != Causal::none;
  Fields row{{"backend", std::string(name_of(setup.options.backend))},
             {"dim", dim},
             {"causal", causal},
             {"seq", length},
             {"batch", batch},
             {"heads", heads}};
  std::array<std::string, 4> cells{"out of", "memory"};
  std::string remark;
  try {
    const auto [backend, forward_ms, backward_ms, quantize_ms] = measure_attention(setup);
    const double giga = (causal ? 2e-9 : 4e-9) * static_cast<double>(setup.shape.numel() * length);
    const std::array figures{forward_ms, backward_ms, giga / forward_ms, 2.5 * giga / backward_ms};
    row[0].value = std::string(name_of(backend));
    row.insert(row.end(), {{"fwd_ms", figures[0]},
                           {"bwd_ms", figures[1]},
                           {"fwd_tflops", figures[2]},
                           {"bwd_tflops", figures[3]}});
    for (size_t i = 0; i < cells.size(); ++i) cells[i] = fmt::format("{:.4g}", figures[i]);
    if (quantize_ms > 0) {
      row.push_back({"quantize_ms", quantize_ms});
      remark = fmt::format("  (forward includes {:.4g} ms of quantisation)", quantize_ms);
    }
  } catch (const OutOfMemory&) {
    row.push_back({"status", "out_of_memory"});
  }
  row.push_back({"threads", thread_count()});
  json ? print_json(row)
       : print_line(fmt::format(kColumns, std::get<std::string>(row[0].value), dim, causal ? "yes" : "no",
                                length, batch, heads, cells[0], cells[1], cells[2], cells[3]) +
                    remark);
}

}  // namespace

int bench_attention(const Context& context) {
  const Arguments& args = context.args;
  const bool gpu = context.device == Device::cuda;
  const int tokens = gpu ? 16384 : 4096;
  const int width = gpu ? 2048 : 256;
  const auto lengths = !args.lengths.empty() ? args.lengths
                       : gpu                 ? std::vector{1024, 4096, 16384}
                                             : std::vector{256, 1024, 4096};
  print_note(fmt::format("Attention in {} on {}", name_of(context.dtype), describe(context.device)));
  if (!args.json) {
    print_line(fmt::format(kColumns, "backend", "dim", "causal", "seq", "batch", "heads", "fwd ms", "bwd ms",
                           "fwd TFLOP/s", "bwd TFLOP/s"));
  }
  for (const int dim : args.dims) {
    for (const Causal causal : {Causal::bottom_right, Causal::none}) {
      for (const int length : lengths) {
        for (const Backend backend : context.backends({Backend::fused})) {
          const Shape shape{context.settings.batch.value_or(std::max(1, tokens / length)), length,
                            context.settings.heads.value_or(width / dim), dim};
          const AttentionOptions options{
              .causal = causal, .dropout = context.settings.dropout.value_or(0), .backend = backend};
          time_attention({shape, options, context.device, context.dtype, args.calls}, args.json);
        }
      }
    }
  }
  return 0;
}

int bench_step(const Context& context) {
  const Arguments& args = context.args;
  const std::string preset = context.settings.preset.value_or("gpt2");
  StepSetup setup{context.settings.model(preset),
                  context.settings.recipe(preset).batch,
                  context.device,
                  context.dtype,
                  context.seed,
                  1,
                  args.repeats};
  setup.model.bias = true;
  setup.model.dropout = context.settings.dropout.value_or(0);
  show_progress("timing training steps");
  const StepMeasurement step = measure_step(setup);
  const double tokens_per_s = 1e3 * setup.batch * setup.model.context / step.step_ms;
  const std::string backend(name_of(setup.model.attention));
  if (args.json) {
    print_json({{"preset", preset},
                {"batch", setup.batch},
                {"context", setup.model.context},
                {"backend", backend},
                {"step_ms", step.step_ms},
                {"tokens_per_s", tokens_per_s},
                {"first_step_s", step.first_step_s},
                {"peak_mib", static_cast<double>(step.peak_bytes) / 0x1p20},
                {"reserved_mib", static_cast<double>(step.reserved_bytes) / 0x1p20},
                {"threads", thread_count()}});
  } else {
    print_line(fmt::format(
        "{}, batch {}, context {}, {} attention, {} on {}:\n{:.2f} ms a step, {:.0f} tokens/s, peak {}",
        preset, setup.batch, setup.model.context, backend, name_of(setup.dtype), describe(setup.device),
        step.step_ms, tokens_per_s, memory::format_bytes(step.peak_bytes)));
  }
  return 0;
}

}  // namespace ft::cli
