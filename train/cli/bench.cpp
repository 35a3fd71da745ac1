#include <cmath>

#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"

namespace ft::cli {
namespace {

constexpr const char* kAttentionColumns = "{:<10} {:>4} {:>7} {:>6} {:>6} {:>6} {:>10} {:>10} {:>12} {:>12}";

// One call of the grid, with the options of the flags.
AttentionSetup setup_of(const Context& context, Shape shape, Causal causal, Backend backend) {
  const Arguments& args = context.args;
  const Device device = context.device;
  const int64_t length = shape[1];
  AttentionOptions options{.causal = causal,
                           .window = {args.window[0], args.window[1]},
                           .softcap = args.softcap,
                           .dropout = context.settings.dropout.value_or(0),
                           .backend = backend};
  if (args.mask == "bias") options.bias = random::normal({length, length}, 1, context.dtype, device);
  if (args.mask == "padding") {
    options.mask = Tensor::zeros({shape[0], 1, 1, length}, DType::boolean, device);
    options.mask.slice(-1, 0, length * 3 / 4).fill(1);
  }
  if (args.alibi) {
    const Var heads = Tensor::range(shape[2], device).to(accumulator_of(context.dtype));
    options.alibi_slopes = exp((heads + 1) * (-8 * std::log(2) / static_cast<double>(shape[2]))).value();
  }
  if (!args.packed.empty()) {
    constexpr int64_t kMostPackedTokens = 1 << 24;
    require(args.packed[0] <= args.packed[1], "--packed takes the shortest length and then the longest");
    require(std::max<int64_t>(shape[0] * length, args.packed[1]) <= kMostPackedTokens,
            "--packed takes at most ", kMostPackedTokens, " tokens; lower --batch or the lengths");
    random::seed(context.seed);
    std::vector<int32_t> offsets{0};
    while (offsets.back() < shape[0] * length)
      offsets.push_back(offsets.back() + args.packed[0] +
                        static_cast<int>(random::integers({}, args.packed[1] - args.packed[0] + 1).item()));
    options.query_sequences = options.key_sequences = Sequences(offsets, device);
    shape = shape.without(0).with(0, offsets.back());
  }
  return {shape, options, device, context.dtype, args.calls, context.settings.kv_heads.value_or(0)};
}

// Of a head. A causal mask halves them, by convention; what a boolean mask hides still counts.
double scores_of(int64_t length, const AttentionOptions& options) {
  const bool causal = options.causal != Causal::none;
  const auto [left, right] = options.window;
  if (left < 0 && right < 0) return std::pow(length, 2) / (causal ? 2 : 1);
  const auto side = [&](int64_t reach) {  // the pairs that are from 1 to `reach` apart
    const auto n = static_cast<double>(reach < 0 ? length : std::min(reach, length));
    return n * static_cast<double>(length) - n * (n + 1) / 2;
  };
  return static_cast<double>(length) + side(left) + side(causal ? 0 : right);
}

// Forward counts 4 D operations a score, and backward 2.5 times as many.
void time_attention(const AttentionSetup& setup, bool json) {
  const std::optional<Sequences>& packed = setup.options.query_sequences;
  const int64_t batch = packed ? std::ssize(packed->offsets()) - 1 : setup.shape[0];
  const int64_t length = packed ? packed->longest() : setup.shape[1], heads = setup.shape[-2],
                dim = setup.shape[-1];
  const bool causal = setup.options.causal != Causal::none;
  double scores = packed ? 0 : static_cast<double>(batch) * scores_of(length, setup.options);
  for (int64_t s = 0; packed && s < batch; ++s)
    scores += scores_of(packed->offsets()[s + 1] - packed->offsets()[s], setup.options);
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
    const double giga = 4e-9 * scores * static_cast<double>(heads * dim);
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
  json
      ? print_json(row)
      : print_line(fmt::format(kAttentionColumns, row[0].value.get<std::string>(), dim, causal ? "yes" : "no",
                               length, batch, heads, cells[0], cells[1], cells[2], cells[3]) +
                   remark);
}

// A mask takes the place of the causal one.
std::vector<Causal> causal_kinds(const Arguments& args) {
  return args.mask.empty() ? std::vector{Causal::bottom_right, Causal::none} : std::vector{Causal::none};
}

std::vector<Tensor> read_qkv(const std::string& path) {
  const Safetensors file = read_safetensors(path);
  std::vector<Tensor> qkv;
  for (const char* name : {"q", "k", "v"}) {
    require(file.tensors.contains(name), path, " has no tensor '", name, "'");
    const Tensor& x = qkv.emplace_back(file.tensors.at(name));
    require_floating(name, x);
    require(x.rank() == 4 && x.numel() > 0 && x.dim(1) == qkv[0].dim(1), path,
            ": expected q, k and v [B, T, H, D] with the same T, but ", name, " is ", x.shape());
  }
  return qkv;
}

void time_given_inputs(const Context& context, const std::vector<Tensor>& qkv) {
  for (const Causal causal : causal_kinds(context.args)) {
    for (const Backend backend : context.backends({Backend::fused})) {
      AttentionSetup setup = setup_of(context, qkv[0].shape(), causal, backend);
      std::tie(setup.q, setup.k, setup.v) = std::tie(qkv[0], qkv[1], qkv[2]);
      time_attention(setup, context.args.json);
    }
  }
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

}  // namespace

int bench_attention(const Context& context) {
  const Arguments& args = context.args;
  const bool gpu = context.device == Device::cuda;
  note_no_effect(!gpu && args.calls != Arguments().calls, "--calls", "on the CPU");
  const int tokens = gpu ? 16384 : 4096;
  const int width = gpu ? 2048 : 256;
  const auto lengths = !args.lengths.empty()  ? args.lengths
                       : !args.packed.empty() ? std::vector{1024}
                       : gpu                  ? std::vector{1024, 4096, 16384}
                                              : std::vector{256, 1024, 4096};
  const std::vector<Tensor> given = args.in.empty() ? std::vector<Tensor>() : read_qkv(args.in);
  print_note(fmt::format("Attention in {} on {}", name_of(context.dtype), describe(context.device)));
  if (!args.json) {
    print_line(fmt::format(kAttentionColumns, "backend", "dim", "causal", "seq", "batch", "heads", "fwd ms",
                           "bwd ms", "fwd TFLOP/s", "bwd TFLOP/s"));
  }
  if (!given.empty()) return time_given_inputs(context, given), 0;
  for (const int dim : args.dims) {
    for (const Causal causal : causal_kinds(args)) {
      for (const int length : lengths) {
        for (const Backend backend : context.backends({Backend::fused})) {
          const Shape shape{context.settings.batch.value_or(std::max(1, tokens / length)), length,
                            context.settings.heads.value_or(width / dim), dim};
          time_attention(setup_of(context, shape, causal, backend), args.json);
        }
      }
    }
  }
  return 0;
}

int bench_decode(const Context& context) {
  constexpr const char* kRow = "{:>4} {:>6} {:>9} {:>10} {:>9} {:>8} {:>8}";
  const Arguments& args = context.args;
  const size_t bytes = memory::parse_bytes(args.cache);
  const double copy_rate = measure_copy_rate(bytes, context.device);
  const int heads = context.settings.heads.value_or(32),
            kv_heads = context.settings.kv_heads.value_or(std::min(8, heads));
  print_note(
      fmt::format("{} query heads on {} KV heads, in {} on {}. A copy reads and writes {:.0f} GB/s in all.",
                  heads, kv_heads, name_of(context.dtype), describe(context.device), copy_rate / 1e9));
  if (!args.json)
    print_line(fmt::format(kRow, "dim", "batch", "tokens", "page size", "ms", "GB/s", "of copy"));
  for (const int dim : args.dims) {
    for (const int batch : args.batches) {
      for (const int page_size : args.page_sizes) {
        const size_t token_bytes = size_t{2} * batch * kv_heads * dim * size_of(context.dtype);
        const auto tokens = static_cast<int>(std::min<size_t>(INT32_MAX, bytes / token_bytes + 1));
        const double ms =
            measure_decode({1, batch, kv_heads, dim, tokens, page_size, 0, context.dtype, context.device},
                           heads, context.backend());
        const double rate = 1e3 * static_cast<double>(token_bytes * tokens) / ms;
        args.json ? print_json({{"dim", dim},
                                {"batch", batch},
                                {"tokens", tokens},
                                {"page_size", page_size},
                                {"ms", ms},
                                {"bytes_per_s", rate},
                                {"copy_bytes_per_s", copy_rate}})
                  : print_line(fmt::format(kRow, dim, batch, tokens, page_size, fmt::format("{:.4g}", ms),
                                           fmt::format("{:.0f}", rate / 1e9),
                                           fmt::format("{:.0f}%", 100 * rate / copy_rate)));
      }
    }
  }
  return 0;
}

int bench_step(const Context& context) {
  const Arguments& args = context.args;
  const std::string preset =
      args.task != nullptr ? args.task->name : context.settings.preset.value_or("gpt2");
  StepSetup setup = context.step_setup(preset);
  const std::string name = context.settings.init.value_or(preset) +
                           (setup.lora ? fmt::format(", LoRA of rank {}", setup.lora->rank) : "");
  setup.warmup_seconds = 1;
  setup.repeats = args.repeats;
  if (!setup.init) setup.model.bias = context.settings.bias.value_or(setup.model.form == Form::gpt2);
  setup.model.dropout = context.settings.dropout.value_or(0);
  context.check_outputs({{args.trace, kTraceFile}});
  note_on_fp8(context.settings, context.device);
  require_room_for_step(setup);
  show_progress("timing training steps");
  if (!args.trace.empty()) write_trace(args.trace, log_step(setup));
  if (args.profile) return print_profile(profile_step(setup), args.json), 0;
  const StepMeasurement step = measure_step(setup);
  if (setup.training.fp8) print_note(detail::describe_fp8(step.fp8_weights));
  const int batch = setup.training.batch;
  const double tokens_per_s = 1e3 * batch * setup.training.accumulate * setup.context() / step.step_ms;
  const std::string backend(name_of(setup.attention()));
  if (args.json) {
    print_json({{"preset", setup.init ? Json() : Json(preset)},
                {"batch", batch},
                {"context", setup.context()},
                {"backend", backend},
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
        batch, setup.context(), backend, name_of(setup.dtype), describe(setup.device), step.step_ms,
        tokens_per_s, memory::format_bytes(step.peak_bytes)));
  }
  return 0;
}

}  // namespace ft::cli
