#include <fmt/ranges.h>

#include "flashtape/train/cli/command.h"

namespace ft::cli {
namespace {

using detail::join;

constexpr std::array<std::string_view, 9> kOptional{"do",           "intervals",     "mask",
                                                    "bias",         "relative_bias", "sinks",
                                                    "alibi_slopes", "cu_seqlens_q",  "cu_seqlens_k"};

struct AttendCommand : AttentionCommand {
  AttendCommand(CLI::App& parent, const Task& own)
      : AttentionCommand(parent, own, "attend", "Run one attention call on tensors from a safetensors file",
                         detail::kAttend) {
    app.add_option("IN", input,
                   join("Input file with q, k and v [B, T, H, D], and optionally ",
                        fmt::format("{}", fmt::join(kOptional, ", ")), "; do is the gradient of o"))
        ->required();
    app.add_option("OUT", out,
                   "Output file, for o; softmax's m and l if fused; and the gradients if IN has do")
        ->required();
    const auto set_causal = [this](const CLI::results_t& given) {
      causal = given.empty() || given[0].empty() ? "bottom-right" : given[0];
      return causal == "bottom-right" || causal == "top-left";
    };
    app.add_option("--causal", set_causal,
                   "Apply a causal mask, aligned bottom-right unless you add top-left")
        ->expected(0, 1);
    app.add_option("--scale", scale, "Scale of the attention scores; default: 1 / sqrt(head size)");
    app.add_option("--relative-centre", relative_centre,
                   "The entry of relative_bias for distance 0, for a table of any length");
    set_help("--dtype", "Precision to compute in; default: that of the input file");
    add_overwrite();
    describe_use({"--causal", "--window", "--attention"},
                 {"attend in.safetensors out.safetensors --causal top-left --window 512 -1"});
  }
  int run() override;

  std::string out, causal;
  std::optional<double> scale;
  std::optional<int> relative_centre;
};

using Tensors = std::map<std::string, Tensor>;

Tensors read_inputs(const std::string& path) {
  Tensors given = read_safetensors(path).tensors;
  for (const char* name : {"q", "k", "v"}) require(given.contains(name), path, " has no tensor '", name, "'");
  for (const auto& [name, tensor] : given) {
    require(name == "q" || name == "k" || name == "v" || std::ranges::count(kOptional, name) > 0, path,
            " has a tensor '", name, "', but attend takes only q, k, v, ",
            fmt::format("{}", fmt::join(kOptional, ", ")));
  }
  return given;
}

AttentionOptions options_of(const AttendCommand& command, const Tensors& given, const Tensor& q) {
  const Device device = q.device();
  const DType real = accumulator_of(q.dtype());
  const auto learned = [&](const char* name) -> Var {
    if (!given.contains(name)) return {};
    require_floating(name, given.at(name));
    const Tensor x = given.at(name).to(given.at(name).dtype() == q.dtype() ? q.dtype() : real).to(device);
    return given.contains("do") ? Var::parameter(x) : x;
  };
  const auto sequences = [&](const char* name) -> std::optional<Sequences> {
    if (!given.contains(name)) return std::nullopt;
    const Tensor& offsets = given.at(name);
    require(offsets.dtype() == DType::i32 && offsets.rank() == 1, name, " must be a vector of integers, got ",
            offsets);
    return Sequences(offsets.to_vector<int32_t>(), device);
  };
  AttentionOptions options{.causal = command.causal.empty()         ? Causal::none
                                     : command.causal == "top-left" ? Causal::top_left
                                                                    : Causal::bottom_right,
                           .scale = command.scale,
                           .window = {command.window[0], command.window[1]},
                           .mask = given.contains("mask") ? given.at("mask").to(device) : Tensor(),
                           .bias = learned("bias"),
                           .relative_bias = learned("relative_bias"),
                           .relative_centre = command.relative_centre,
                           .sinks = learned("sinks"),
                           .alibi_slopes = given.contains("alibi_slopes")
                                               ? given.at("alibi_slopes").to(real).to(device)
                                               : Tensor(),
                           .softcap = command.softcap,
                           .dropout = command.settings.dropout.value_or(0),
                           .backend = command.backend(),
                           .query_sequences = sequences("cu_seqlens_q"),
                           .key_sequences = sequences("cu_seqlens_k")};
  if (const Tensor& k = given.at("k");
      given.contains("intervals") && k.rank() >= 3)  // or attention refuses k
    options.pattern = Pattern::from_intervals(
        given.at("intervals"), options.key_sequences ? options.key_sequences->longest() : k.dim(-3));
  return options;
}

int AttendCommand::run() {
  check_outputs({{out, kAttentionFile}});
  const Tensors given = read_inputs(input);
  const bool only_on_cpu =
      settings.device != "cuda" && !settings.dtype && given.at("q").dtype() == DType::f64;
  if (only_on_cpu) device = Device::cpu;
  const auto operand = [&](const char* name) {  // in the file's dtype, unless --dtype names one
    require_floating(name, given.at(name));
    return (!settings.dtype ? given.at(name) : given.at(name).to(dtype)).to(device);
  };
  const Var q = Var::parameter(operand("q")), k = Var::parameter(operand("k")),
            v = Var::parameter(operand("v"));
  const AttentionOptions options = options_of(*this, given, q.value());
  const Backend chosen = choose_backend(q.value(), k.value(), v.value(), options);

  Safetensors results;
  if (chosen != Backend::unfused) {  // the tape keeps m and l to itself
    const AttentionState state = attention_forward(q.value(), k.value(), v.value(), options);
    results.tensors = {{"m", state.m.to(Device::cpu)}, {"l", state.l.to(Device::cpu)}};
    random::seed(seed());
  }
  memory::reset_peak(device);
  Tape tape;
  const Var o = attention(q, k, v, options);
  const size_t saved_bytes = attention_saved_bytes(device);
  results.tensors["o"] = o.value();
  if (given.contains("do")) {
    require(given.at("do").shape() == o.shape(), "do is ", given.at("do").shape(),
            ", but must be shaped like o, ", o.shape());
    tape.backward(o, operand("do"));
    for (const auto& [name, x] :
         {std::pair("dq", q), std::pair("dk", k), std::pair("dv", v), std::pair("dbias", options.bias),
          std::pair("drelative_bias", options.relative_bias), std::pair("dsinks", options.sinks)}) {
      if (x.defined()) results.tensors[name] = x.grad().to(x.dtype());
    }
  }
  const size_t peak_bytes = memory::usage(device).peak;
  write_safetensors(out, results);

  if (json) {
    print_json({{"backend", std::string(name_of(chosen))},
                {"saved_bytes", saved_bytes},
                {"peak_bytes", peak_bytes}});
  } else {
    print_line(fmt::format("{} attention on {} saved {} beyond q, k, v and o, and peaked at {}; wrote {}",
                           name_of(chosen), name_of(device), memory::format_bytes(saved_bytes),
                           memory::format_bytes(peak_bytes), out));
  }
  return 0;
}

}  // namespace

std::unique_ptr<Command> add_attend(CLI::App& parent, const Task& task) {
  return std::make_unique<AttendCommand>(parent, task);
}

}  // namespace ft::cli
