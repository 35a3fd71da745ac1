#include <cmath>

#include "flashtape/train/cli/command.h"

namespace ft::cli {
namespace {

struct AttentionBench : AttentionCommand {
  AttentionBench(CLI::App& parent, const Task& own)
      : AttentionCommand(parent, own, "attention",
                         "Time attention's forward and backward passes over a grid of shapes",
                         detail::kBenchAttention) {
    app.add_option("--seq", lengths, "Sequence lengths; default: 1024 4096 16384 (CPU: 256 1024 4096)")
        ->check(at_least(1));
    app.add_option("--dim", dims, "Head sizes; default: 64 128")->check(CLI::Range(1, 256));
    set_help("--batch", "Batch size; default: 16384 / sequence length (CPU: 4096 / length)");
    set_help("--heads", "Number of query heads; default: 2048 / head size (CPU: 256 / head size)");
    app.add_option("--calls", calls, "Calls in each timed CUDA graph; default: 10")->check(at_least(1));
    app.add_option("--mask", mask,
                   "Instead of a causal mask, hide a quarter of the keys or add a shared [T, T] bias")
        ->check(CLI::IsMember({"padding", "bias"}));
    app.add_option("--pattern", patterns, "Instead of a causal mask, use each of these sample patterns")
        ->check(CLI::IsMember(sample_pattern_names()));
    app.add_flag("--relative-bias", relative_bias, "Add a learned bias for each head and distance");
    app.add_flag("--alibi", alibi, "Add ALiBi position biases");
    app.add_option("--packed", packed, "Pack sequences of random lengths from MIN to MAX")
        ->expected(2)
        ->check(at_least(1));
    app.add_option("--in", input, "Time the q, k and v in this safetensors file, instead of the grid")
        ->excludes("--seq", "--dim", "--batch", "--heads", "--kv-heads", "--packed", "--value-size");
    app.get_option("--pattern")->excludes("--packed", "--window");
    add_backends("--backends,--attention", backends, "fused");
    describe_use({"--seq", "--dim", "--batch", "--heads", "--attention"},
                 {"bench attention --seq 1024 --dim 64 --attention fused unfused"});
  }
  int run() override;

  static constexpr int kUsualCalls = 10;

  std::vector<std::string> backends, patterns;
  std::vector<int> lengths, dims{64, 128}, packed;
  int calls = kUsualCalls;
  std::string mask;
  bool alibi = false, relative_bias = false;
};

constexpr const char* kAttentionColumns = "{:<10} {:>4} {:>13} {:>6} {:>6} {:>6} {:>10} {:>10} {:>12} {:>12}";

// A mask or a pattern takes the place of the causal one.
std::vector<std::string> kinds_of(const AttentionBench& command) {
  if (!command.patterns.empty()) return command.patterns;
  return command.mask.empty() ? std::vector<std::string>{"causal", "none"} : std::vector<std::string>{"none"};
}

// One call of the grid, with the options of the flags.
AttentionSetup setup_of(const AttentionBench& command, Shape shape, const std::string& kind,
                        Backend backend) {
  const Device device = command.device;
  const int64_t length = shape[1];
  AttentionOptions options{.causal = kind == "causal" ? Causal::bottom_right : Causal::none,
                           .window = {command.window[0], command.window[1]},
                           .softcap = command.softcap,
                           .dropout = command.settings.dropout.value_or(0),
                           .backend = backend};
  if (!command.patterns.empty()) options.pattern = sample_pattern(kind, static_cast<int>(length));
  if (command.mask == "bias") options.bias = random::normal({length, length}, 1, command.dtype, device);
  if (command.mask == "padding") {
    options.mask = Tensor::zeros({shape[0], 1, 1, length}, DType::boolean, device);
    options.mask.slice(-1, 0, length * 3 / 4).fill(1);
  }
  if (command.alibi) {
    const Var heads = Tensor::range(shape[2], device).to(accumulator_of(command.dtype));
    options.alibi_slopes = exp((heads + 1) * (-8 * std::log(2) / static_cast<double>(shape[2]))).value();
  }
  if (!command.packed.empty()) {
    constexpr int64_t kMostPackedTokens = 1 << 24;
    require(command.packed[0] <= command.packed[1],
            "--packed takes the shortest length and then the longest");
    require(std::max<int64_t>(shape[0] * length, command.packed[1]) <= kMostPackedTokens,
            "--packed takes at most ", kMostPackedTokens, " tokens; lower --batch or the lengths");
    random::seed(command.seed());
    std::vector<int32_t> offsets{0};
    while (offsets.back() < shape[0] * length)
      offsets.push_back(
          offsets.back() + command.packed[0] +
          static_cast<int>(random::integers({}, command.packed[1] - command.packed[0] + 1).item()));
    options.query_sequences = options.key_sequences = Sequences(offsets, device);
    shape = shape.without(0).with(0, offsets.back());
  }
  const auto learned = [&](const Shape& size) {
    return Var::parameter(random::normal(size, 1, command.dtype, device));
  };
  const int64_t longest = options.query_sequences ? options.query_sequences->longest() : length;
  if (command.settings.sinks == true) options.sinks = learned({shape[-2]});
  if (command.relative_bias) options.relative_bias = learned({shape[-2], 2 * longest - 1});
  return {.shape = shape,
          .options = options,
          .device = device,
          .dtype = command.dtype,
          .calls = command.calls,
          .kv_heads = command.settings.kv_heads.value_or(0),
          .value_size = command.settings.value_size.value_or(0)};
}

// Of a head. A causal mask halves them, by convention; what a boolean mask hides still counts.
double scores_of(int64_t length, const AttentionOptions& options) {
  if (options.pattern.defined()) return static_cast<double>(options.pattern.pairs());
  const bool causal = options.causal != Causal::none;
  const auto [left, right] = options.window;
  if (left < 0 && right < 0) return std::pow(length, 2) / (causal ? 2 : 1);
  const auto side = [&](int64_t reach) {  // the pairs that are from 1 to `reach` apart
    const auto n = static_cast<double>(reach < 0 ? length : std::min(reach, length));
    return n * static_cast<double>(length) - n * (n + 1) / 2;
  };
  return static_cast<double>(length) + side(left) + side(causal ? 0 : right);
}

// Forward counts 2 (D + Dv) operations a score, and backward 2.5 times as many.
void time_attention(const AttentionSetup& setup, const std::string& kind, bool json) {
  const std::optional<Sequences>& packed = setup.options.query_sequences;
  const int64_t batch = packed ? std::ssize(packed->offsets()) - 1 : setup.shape[0];
  const int64_t length = packed ? packed->longest() : setup.shape[1], heads = setup.shape[-2],
                dim = setup.shape[-1];
  const int64_t value_size = setup.v.defined()      ? setup.v.dim(-1)
                             : setup.value_size > 0 ? setup.value_size
                                                    : dim;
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
  if (setup.options.pattern.defined()) row.push_back({"pattern", kind});
  std::array<std::string, 4> cells{"out of", "memory"};
  std::string remark;
  try {
    const auto [backend, forward_ms, backward_ms, quantize_ms] = measure_attention(setup);
    const double giga = 2e-9 * scores * static_cast<double>(heads * (dim + value_size));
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
       : print_line(fmt::format(kAttentionColumns, row[0].value.get<std::string>(), dim, kind, length, batch,
                                heads, cells[0], cells[1], cells[2], cells[3]) +
                    remark);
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

void time_given_inputs(const AttentionBench& command, const std::vector<Tensor>& qkv) {
  for (const std::string& kind : kinds_of(command)) {
    for (const Backend backend : parsed_or(command.backends, parse_backend, {Backend::fused})) {
      AttentionSetup setup = setup_of(command, qkv[0].shape(), kind, backend);
      std::tie(setup.q, setup.k, setup.v) = std::tie(qkv[0], qkv[1], qkv[2]);
      time_attention(setup, kind, command.json);
    }
  }
}

int AttentionBench::run() {
  const bool gpu = device == Device::cuda;
  note_no_effect(!gpu && calls != kUsualCalls, "--calls", "on the CPU");
  const int tokens = gpu ? 16384 : 4096;
  const int width = gpu ? 2048 : 256;
  const auto all_lengths = !lengths.empty()  ? lengths
                           : !packed.empty() ? std::vector{1024}
                           : gpu             ? std::vector{1024, 4096, 16384}
                                             : std::vector{256, 1024, 4096};
  const std::vector<Tensor> given = input.empty() ? std::vector<Tensor>() : read_qkv(input);
  print_note(fmt::format("Attention in {} on {}", name_of(dtype), describe(device)));
  if (!json) {
    print_line(fmt::format(kAttentionColumns, "backend", "dim", "mask", "seq", "batch", "heads", "fwd ms",
                           "bwd ms", "fwd TFLOP/s", "bwd TFLOP/s"));
  }
  if (!given.empty()) return time_given_inputs(*this, given), 0;
  for (const int dim : dims) {
    for (const std::string& kind : kinds_of(*this)) {
      for (const int length : all_lengths) {
        for (const Backend backend : parsed_or(backends, parse_backend, {Backend::fused})) {
          const Shape shape{settings.batch.value_or(std::max(1, tokens / length)), length,
                            settings.heads.value_or(width / dim), dim};
          time_attention(setup_of(*this, shape, kind, backend), kind, json);
        }
      }
    }
  }
  return 0;
}

}  // namespace

std::unique_ptr<Command> add_bench_attention(CLI::App& parent, const Task& task) {
  return std::make_unique<AttentionBench>(parent, task);
}

}  // namespace ft::cli
