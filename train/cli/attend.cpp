#include <set>

#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"

namespace ft::cli {
namespace {

using Tensors = std::map<std::string, Tensor>;

Tensors read_inputs(const std::string& path) {
  Tensors given = read_safetensors(path).tensors;
  const std::set<std::string> known{
      "q", "k", "v", "do", "mask", "bias", "alibi_slopes", "cu_seqlens_q", "cu_seqlens_k"};
  for (const char* name : {"q", "k", "v"}) require(given.contains(name), path, " has no tensor '", name, "'");
  for (const auto& [name, tensor] : given) {
    require(known.contains(name), path, " has a tensor '", name,
            "', but attend takes only q, k, v, do, mask, bias, alibi_slopes, cu_seqlens_q and cu_seqlens_k");
  }
  return given;
}

AttentionOptions options_of(const Context& context, const Tensors& given, const Tensor& q) {
  const Arguments& args = context.args;
  const Device device = q.device();
  const DType real = accumulator_of(q.dtype());
  Var bias;
  if (given.contains("bias")) {
    const Tensor& x = given.at("bias");
    require_floating("bias", x);
    bias = x.to(x.dtype() == q.dtype() ? q.dtype() : real).to(device);
    if (given.contains("do")) bias = Var::parameter(bias.value());
  }
  const auto sequences = [&](const char* name) -> std::optional<Sequences> {
    if (!given.contains(name)) return std::nullopt;
    const Tensor& offsets = given.at(name);
    require(offsets.dtype() == DType::i32 && offsets.rank() == 1, name, " must be a vector of integers, got ",
            offsets);
    return Sequences(offsets.to_vector<int32_t>(), device);
  };
  return {.causal = args.causal.empty()         ? Causal::none
                    : args.causal == "top-left" ? Causal::top_left
                                                : Causal::bottom_right,
          .scale = args.scale,
          .window = {args.window[0], args.window[1]},
          .mask = given.contains("mask") ? given.at("mask").to(device) : Tensor(),
          .bias = bias,
          .alibi_slopes =
              given.contains("alibi_slopes") ? given.at("alibi_slopes").to(real).to(device) : Tensor(),
          .softcap = args.softcap,
          .dropout = context.settings.dropout.value_or(0),
          .backend = context.backend(),
          .query_sequences = sequences("cu_seqlens_q"),
          .key_sequences = sequences("cu_seqlens_k")};
}

}  // namespace

int attend(const Context& context) {
  const Arguments& args = context.args;
  context.check_outputs({{args.out, kAttentionFile}});
  const Tensors given = read_inputs(args.in);
  const bool only_on_cpu =
      context.settings.device != "cuda" && !context.settings.dtype && given.at("q").dtype() == DType::f64;
  const Device device = only_on_cpu ? Device::cpu : context.device;
  const auto input = [&](const char* name) {  // in the file's dtype, unless --dtype names one
    require_floating(name, given.at(name));
    return (!context.settings.dtype ? given.at(name) : given.at(name).to(context.dtype)).to(device);
  };
  const Var q = Var::parameter(input("q")), k = Var::parameter(input("k")), v = Var::parameter(input("v"));
  const AttentionOptions options = options_of(context, given, q.value());
  const Backend backend = choose_backend(q.value(), k.value(), v.value(), options);

  Safetensors out;
  if (backend != Backend::unfused) {  // the tape keeps m and l to itself
    const AttentionState state = attention_forward(q.value(), k.value(), v.value(), options);
    out.tensors = {{"m", state.m.to(Device::cpu)}, {"l", state.l.to(Device::cpu)}};
    random::seed(context.seed);
  }
  memory::reset_peak(device);
  Tape tape;
  const Var o = attention(q, k, v, options);
  const size_t saved_bytes = attention_saved_bytes(device);
  out.tensors["o"] = o.value();
  if (given.contains("do")) {
    require(given.at("do").shape() == o.shape(), "do is ", given.at("do").shape(),
            ", but must be shaped like q, ", o.shape());
    tape.backward(o, input("do"));
    for (const auto& [name, x] :
         {std::pair("dq", q), std::pair("dk", k), std::pair("dv", v), std::pair("dbias", options.bias)}) {
      if (x.defined()) out.tensors[name] = x.grad().to(x.dtype());
    }
  }
  const size_t peak_bytes = memory::usage(device).peak;
  write_safetensors(args.out, out);

  if (args.json) {
    print_json({{"backend", std::string(name_of(backend))},
                {"saved_bytes", saved_bytes},
                {"peak_bytes", peak_bytes}});
  } else {
    print_line(fmt::format("{} attention on {} saved {} beyond q, k, v and o, and peaked at {}; wrote {}",
                           name_of(backend), name_of(device), memory::format_bytes(saved_bytes),
                           memory::format_bytes(peak_bytes), args.out));
  }
  return 0;
}

}  // namespace ft::cli
