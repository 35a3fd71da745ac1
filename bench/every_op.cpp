// Flashtape's half of every_op.py. Usage: every_op DEVICE. For each line of its input, it prints the
// milliseconds of one op's forward and backward passes. A line has the calls in a burst, the op, its two
// numbers, and for each input:
//   dtype kind bound kept rank sizes... order...
// The input is drawn with those sizes, cut to `kept` along its last dimension, and permuted.
#include <iostream>
#include <map>

#include "timing.h"

namespace {

using In = const Vars&;

Tensor read_input(std::istream& line, const std::string& dtype, ft::Device device) {
  std::string kind;
  int64_t bound = 0, kept = 0, rank = 0;
  line >> kind >> bound >> kept >> rank;
  ft::Shape sizes, order;
  for (int64_t i = 0, number = 0; i < 2 * rank && line >> number; ++i)
    (i < rank ? sizes : order).push_back(number);
  Tensor x = bound > 0 ? ft::random::integers(sizes, bound, device)
                       : ft::random::normal(sizes, 1, ft::DType::f32, device);
  if (kind == "positive") x = (ft::abs(x.to(ft::DType::f32)) + 1).value();
  if (kind == "sorted") x = ft::sort(x, 0).values.value();
  return x.to(ft::parse_dtype(dtype)).slice(-1, 0, kept).permute(order);
}

Op op_named(const std::string& name, double a, double b) {
  const int dim = static_cast<int>(a);
  const auto count = static_cast<int64_t>(b);
  const auto mlp = [](decltype(&ft::gelu_mlp) op) {
    return [op](In x) { return op(x[0], x[1], x[2], x[3], x[4], {}); };
  };
#define OF_ONE(op)                         \
  {                                        \
#op, [](In x) { return ft::op(x[0]); } \
  }
#define ALONG(op)                                       \
  {                                                     \
#op, [=](In x) -> Var { return ft::op(x[0], dim); } \
  }
  const std::map<std::string, Op> ops{
      // clang-format off
      OF_ONE(exp), OF_ONE(log), OF_ONE(sqrt), OF_ONE(abs), OF_ONE(sin), OF_ONE(cos), OF_ONE(tanh), OF_ONE(sigmoid),
      OF_ONE(log_sigmoid), OF_ONE(relu), OF_ONE(relu_squared), OF_ONE(silu), OF_ONE(gelu), OF_ONE(gelu_erf),
      OF_ONE(swiglu), OF_ONE(geglu), OF_ONE(contiguous),
      ALONG(sum), ALONG(mean), ALONG(max), ALONG(min), ALONG(argmax), ALONG(argmin), ALONG(cumsum), ALONG(softmax),
      ALONG(log_softmax), ALONG(logsumexp), ALONG(argsort),
      {"pow", [=](In x) { return ft::pow(x[0], a); }},
      {"clamp", [](In x) { return ft::clamp(x[0], -1, 1); }},
      {"times_number", [](In x) { return 1.5 * x[0]; }},
      {"dropout", [](In x) { return ft::dropout(x[0], 0.1); }},
      {"cast", [](In x) { return ft::cast(x[0], x[0].dtype() == ft::DType::f32 ? ft::DType::bf16 : ft::DType::f32); }},
      {"sum_all", [](In x) { return ft::sum(x[0]); }},
      {"add", [](In x) { return x[0] + x[1]; }},
      {"subtract", [](In x) { return x[0] - x[1]; }},
      {"multiply", [](In x) { return x[0] * x[1]; }},
      {"divide", [](In x) { return x[0] / x[1]; }},
      {"add_i32", [](In x) { return x[0] + x[1]; }},
      {"divide_i32", [](In x) { return x[0] / x[1]; }},
      {"maximum", [](In x) { return ft::maximum(x[0], x[1]); }},
      {"minimum", [](In x) { return ft::minimum(x[0], x[1]); }},
      {"less", [](In x) -> Var { return x[0] < x[1]; }},
      {"equal", [](In x) -> Var { return ft::equal(x[0], x[1]); }},
      {"where", [](In x) { return ft::where(x[2].value(), x[0], x[1]); }},
      {"map", [](In x) { return ft::map([](auto p, auto q) { return p * tanh(q) + 1; }, x[0], x[1]); }},
      {"add_gated", [](In x) { return ft::add_gated(x[0], x[1], x[2]); }},
      {"concat", [=](In x) { return ft::concat(x, dim); }},
      {"stack", [=](In x) { return ft::stack(x, dim); }},
      {"slice", [=](In x) { return ft::slice(x[0], dim, 0, count); }},
      {"split", [=](In x) { const Vars parts = ft::split(x[0], count, dim); return parts[0] + parts[1]; }},
      {"pad", [=](In x) { return ft::pad(x[0], dim, count, 1); }},
      {"sort", [=](In x) { return ft::sort(x[0], dim).values; }},
      {"topk", [=](In x) { return ft::topk(x[0], count, dim).values; }},
      {"gather", [=](In x) { return ft::gather(x[0], dim, x[1].value()); }},
      {"index_select", [=](In x) { return ft::index_select(x[0], dim, x[1].value()); }},
      {"index_add", [=](In x) { return ft::index_add(x[0], dim, x[1].value(), x[2]); }},
      {"embedding", [](In x) { return ft::embedding(x[0], x[1].value()); }},
      {"layer_norm", [](In x) { return ft::layer_norm(x[0], x[1], x[2]); }},
      {"rms_norm", [](In x) { return ft::rms_norm(x[0], x[1]); }},
      {"causal_conv", [](In x) { return ft::causal_conv(x[0], x[1], x[2]); }},
      {"rotate", [](In x) { return ft::rotate(x[0], x[1].value(), x[0].dim(2)); }},
      {"cross_entropy", [](In x) { return ft::cross_entropy(x[0], x[1].value()); }},
      {"cross_entropy_per_token", [](In x) { return ft::cross_entropy_per_token(x[0], x[1].value()); }},
      {"mean_squared_error", [](In x) { return ft::mean_squared_error(x[0], x[1]); }},
      {"matmul", [](In x) { return ft::matmul(x[0], x[1]); }},
      {"linear", [](In x) { return ft::linear(x[0], x[1], x[2]); }},
      {"low_rank_linear", [](In x) { return ft::low_rank_linear(x[0], x[1], x[2], x[3]); }},
      {"grouped_linear", [](In x) { return ft::grouped_linear(x[0], x[1], x[2].value()); }},
      {"linear_cross_entropy", [](In x) { return ft::linear_cross_entropy(x[0], x[1], x[2].value()); }},
      {"gelu_mlp", mlp(ft::gelu_mlp)}, {"gelu_erf_mlp", mlp(ft::gelu_erf_mlp)}, {"swiglu_mlp", mlp(ft::swiglu_mlp)},
      {"relu_squared_mlp", mlp(ft::relu_squared_mlp)}, {"geglu_mlp", mlp(ft::geglu_mlp)},
      {"attention", [](In x) { return ft::attention(x[0], x[1], x[2], {.causal = ft::Causal::bottom_right}); }},
      // clang-format on
  };
#undef OF_ONE
#undef ALONG
  ft::require(ops.contains(name), "there is no op '", name, "'");
  return ops.at(name);
}

}  // namespace

int main(int argc, char** argv) try {
  ft::require(argc == 2, "usage: every_op DEVICE; every_op.py runs it");
  const ft::Device device = ft::parse_device(argv[1]);
  for (std::string text; std::getline(std::cin, text);) {
    std::istringstream line(text);
    std::string name;
    double a = 0, b = 0;
    int burst = 0;
    line >> burst >> name >> a >> b;
    std::vector<Tensor> inputs;
    for (std::string dtype; line >> dtype;) inputs.push_back(read_input(line, dtype, device));
    std::cout << median_ms(device, forward_and_backward(inputs, op_named(name, a, b), false), burst)
              << std::endl;
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
