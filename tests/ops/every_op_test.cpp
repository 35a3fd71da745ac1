// One table of cases drives the gradient check, and the parity of every dtype and device with f64.
#include "flashtape/ops/matmul/low_rank.h"
#include "support.h"

using namespace test;

namespace {

using In = const std::vector<Var>&;

struct Case {
  const char* name;
  std::vector<Shape> shapes;
  Var (*function)(In);
};

Tensor ids(const Shape& shape, int bound) { return random::integers(shape, bound); }
Var positive(const Var& x) { return x * x + 0.5; }

Var turned(const Var& x, const Shape& positions, int heads) {
  return rotate(x, rotary_table(ids(positions, 100'000).to(x.device()), x.dim(3), 1e4, x.dtype()), heads);
}

Var normed_and_turned(In x, const Shape& positions, int kv_heads) {
  const Tensor table =
      rotary_table(ids(positions, 100'000).to(x[0].device()), x[0].dim(3), 1e4, x[0].dtype());
  return rms_norm_and_rotate(x[0], kv_heads, x[1], x[2], table);
}

Var projected_and_turned(In x, const QkNorm& norm) {
  const Tensor table = rotary_table(ids({x[0].dim(1)}, 100'000).to(x[0].device()), 16, 1e4, x[0].dtype());
  return linear_and_rotate(x[0], x[1], x[2], 1, table, norm);
}

Var with_tables(In x, Backend backend, std::optional<int64_t> centre = {}) {
  return attention(x[0], x[1], x[2],
                   {.pattern = Pattern::window(5, {1, 1}, 1),
                    .relative_bias = x[3],
                    .relative_centre = centre,
                    .sinks = x[4],
                    .backend = backend});
}

Var with_rules(In x, Backend backend) {
  return attention(x[0], x[1], x[1],
                   {.mask = ids({4, 5}, 4).to(DType::boolean).to(x[0].device()),
                    .bias = x[2],
                    .alibi_slopes = Tensor::full({2}, 0.25, accumulator_of(x[0].dtype()), x[0].device()),
                    .softcap = 2,
                    .backend = backend});
}

// Small enough for finite differences.
const std::vector<Case>& small_cases() {
  static const std::vector<Case> cases{
      {"add", {{2, 1, 3}, {4, 1}}, [](In x) { return x[0] + x[1]; }},
      {"subtract", {{2, 3}, {3}}, [](In x) { return x[0] - x[1]; }},
      {"multiply", {{2, 8}, {}}, [](In x) { return x[0] * x[1]; }},
      {"divide", {{2, 3}, {2, 1}}, [](In x) { return x[0] / positive(x[1]); }},
      {"with numbers", {{5}}, [](In x) { return -(2 - x[0]) / 4 + 3 / positive(x[0]) - 1; }},
      {"add_gated", {{2, 3, 8}, {2, 3, 4}, {2, 3, 2}}, [](In x) { return add_gated(x[0], x[1], x[2]); }},
      {"add_gated, one gate",
       {{3, 8}, {3, 8}, {3, 1}},
       [](In x) { return add_gated(x[0], x[1], x[2]) * x[1]; }},
      {"exp", {{16}}, [](In x) { return exp(x[0]); }},
      {"log", {{7}}, [](In x) { return log(positive(x[0])); }},
      {"sqrt", {{7}}, [](In x) { return sqrt(positive(x[0])); }},
      {"tanh", {{7}}, [](In x) { return tanh(x[0]); }},
      {"sigmoid", {{7}}, [](In x) { return sigmoid(x[0]); }},
      {"relu", {{7}}, [](In x) { return relu(x[0]); }},
      {"silu", {{7}}, [](In x) { return silu(x[0]); }},
      {"gelu", {{3, 8}}, [](In x) { return gelu(transpose(x[0], 0, 1)); }},
      {"gelu_erf", {{7}}, [](In x) { return gelu_erf(x[0]); }},
      {"abs", {{7}}, [](In x) { return abs(x[0]); }},
      {"sin", {{7}}, [](In x) { return sin(x[0]); }},
      {"cos", {{7}}, [](In x) { return cos(x[0]); }},
      {"pow", {{7}}, [](In x) { return pow(x[0], 3); }},
      {"pow, fraction", {{7}}, [](In x) { return pow(positive(x[0]), -0.5); }},
      {"clamp", {{16}}, [](In x) { return clamp(x[0], -0.53, 0.71); }},
      {"log_sigmoid", {{7}}, [](In x) { return log_sigmoid(x[0] * 4); }},
      {"relu_squared", {{7}}, [](In x) { return relu_squared(x[0]); }},
      {"softmax, dimension", {{2, 5, 3}}, [](In x) { return softmax(x[0], 1); }},
      {"log_softmax", {{2, 8}}, [](In x) { return log_softmax(x[0], -1); }},
      {"log_softmax, dimension", {{5, 2, 3}}, [](In x) { return log_softmax(x[0], 0); }},
      {"logsumexp", {{2, 5, 3}}, [](In x) { return logsumexp(x[0], 1); }},
      {"logsumexp, kept", {{3, 8}}, [](In x) { return logsumexp(x[0], -1, true); }},
      {"cross_entropy_per_token",
       {{2, 3, 8}},
       [](In x) {
         return cross_entropy_per_token(x[0], ids({2, 3}, 6), 6);
       }},
      {"gather",
       {{3, 4, 5}},
       [](In x) {
         return gather(x[0], 1, ids({2, 6, 5}, 4));
       }},
      {"index_select", {{2, 4, 3}}, [](In x) { return index_select(x[0], 1, ids({6}, 4)); }},
      {"index_add", {{2, 3, 4}, {2, 3, 6}}, [](In x) { return index_add(x[0], -1, ids({6}, 4), x[1]); }},
      {"max", {{3, 5, 2}}, [](In x) { return max(x[0], 1); }},
      {"min", {{3, 5, 2}}, [](In x) { return min(x[0], 0, true); }},
      {"sort", {{3, 5, 2}}, [](In x) { return sort(x[0], 1).values; }},
      {"argsort", {{4, 3}}, [](In x) { return gather(x[0], 1, argsort(x[0], 1, true)); }},
      {"cumsum", {{2, 5, 3}}, [](In x) { return cumsum(cumsum(x[0], 1), -1); }},
      {"maximum", {{2, 3}, {3}}, [](In x) { return maximum(x[0], x[1]); }},
      {"minimum", {{2, 3}, {2, 1}}, [](In x) { return minimum(minimum(x[0], x[1]), 0.25); }},
      {"pad", {{2, 3}}, [](In x) { return pad(x[0], 1, 2, 1, 0.5); }},
      {"causal_conv", {{2, 5, 3}, {3, 4}, {3}}, [](In x) { return causal_conv(x[0], x[1], x[2]); }},
      {"causal_conv, longer than the sequence",
       {{1, 2, 3}, {3, 4}},
       [](In x) { return causal_conv(x[0], x[1]); }},
      {"grouped_linear",
       {{5, 3}, {4, 2, 3}},
       [](In x) {
         return grouped_linear(x[0], x[1], Tensor::from<int>({0, 0, 0, 2, 3}));
       }},
      {"gelu_erf_mlp",
       {{2, 3, 5}, {4, 5}, {4}, {5, 4}, {5}},
       [](In x) { return gelu_erf_mlp(x[0], x[1], x[2], x[3], x[4], x[0]); }},
      {"topk", {{3, 8}}, [](In x) { return topk(x[0], 3, -1).values; }},
      {"argmax", {{4, 3}}, [](In x) { return gather(x[0], 0, argmax(x[0], 0, true)); }},
      {"where", {{2, 3}, {3}}, [](In x) { return where(x[0] < x[1], x[0] * 2, x[1]); }},
      {"where, numbers",
       {{9}},
       [](In x) {
         return where(x[0] >= 0.25, x[0], -1) * where(not_equal(ids({9}, 3), 0).to(x[0].device()), x[0], 2);
       }},
      {"stack",
       {{2, 3}, {2, 3}},
       [](In x) {
         return stack({x[0], x[1], x[0]}, 1);
       }},
      {"split",
       {{2, 5}},
       [](In x) {
         return split(x[0], 2, 1)[1] * split(x[0], {4, 1}, -1)[1];
       }},
      {"squeeze", {{2, 1, 3}}, [](In x) { return unsqueeze(squeeze(x[0], 1), -1); }},
      {"swiglu", {{2, 3, 16}}, [](In x) { return swiglu(x[0]); }},
      {"geglu", {{2, 3, 16}}, [](In x) { return geglu(x[0]); }},
      {"linear_and_rotate", {{2, 2, 3}, {48, 3}, {48}}, [](In x) { return projected_and_turned(x, {}); }},
      {"linear_and_rotate, with norms",
       {{1, 3, 3}, {48, 3}, {48}, {16}, {16}},
       [](In x) {
         return projected_and_turned(x, {x[3], x[4]});
       }},
      {"rotate",
       {{2, 3, 3, 6}},
       [](In x) {
         return turned(x[0], {2, 3}, 2);
       }},
      {"rotate, wide", {{2, 2, 1, 16}}, [](In x) { return turned(x[0], {2}, 1); }},
      {"rms_norm_and_rotate",
       {{2, 2, 4, 16}, {16}, {16}},
       [](In x) {
         return normed_and_turned(x, {2, 2}, 1);
       }},
      {"sum", {{2, 3, 4}}, [](In x) { return sum(x[0], 1) * sum(x[0]); }},
      {"mean", {{2, 3, 4}}, [](In x) { return mean(x[0], -1, true) + mean(x[0]); }},
      {"views",
       {{2, 3, 4}},
       [](In x) {
         return reshape(permute(slice(x[0], 1, 1, 3), {-1, 0, 1}), {8, -1});
       }},
      {"broadcast_to",
       {{3, 1}},
       [](In x) {
         return contiguous(broadcast_to(x[0], {2, 3, 4}));
       }},
      {"cast", {{5}}, [](In x) { return cast(cast(x[0], accumulator_of(x[0].dtype())), x[0].dtype()); }},
      {"concat",
       {{2, 3}, {2, 0}, {2, 1}},
       [](In x) {
         return concat({x[0], x[1], x[2], x[0]}, -1);
       }},
      {"matmul", {{3, 5}, {5, 2}}, [](In x) { return matmul(x[0], x[1], 0.5); }},
      {"matmul, broadcast", {{2, 1, 3, 4}, {3, 4, 2}}, [](In x) { return matmul(x[0], x[1]); }},
      {"matmul, transposed", {{2, 4, 3}}, [](In x) { return matmul(transpose(x[0], 1, 2), x[0]); }},
      {"matmul, strided",
       {{3, 4, 2}, {4, 1}},
       [](In x) {
         return matmul(permute(x[0], {2, 0, 1}), x[1]);
       }},
      {"matmul, empty sum", {{2, 0}, {0, 3}}, [](In x) { return matmul(x[0], x[1]); }},
      {"linear", {{2, 3, 5}, {4, 5}, {4}}, [](In x) { return linear(x[0], x[1], x[2]); }},
      {"linear, residual",
       {{2, 3, 5}, {4, 5}, {4}, {2, 3, 4}},
       [](In x) { return linear(x[0], x[1], x[2], x[3]); }},
      {"spread_into_blocks",
       {{5, 3}},
       [](In x) {
         return detail::spread_into_blocks(x[0], Tensor::from<int>({0, 0, -1, 1, 1}, {5}, x[0].device()), 2);
       }},
      {"low_rank_linear, few rows",
       {{2, 5}, {4, 5}, {2, 5}, {4, 2}, {4}, {2, 4}},
       [](In x) { return low_rank_linear(x[0], x[1], x[2], x[3], 0.5, x[4], x[5]); }},
      {"low_rank_linear, many rows",
       {{20, 5}, {4, 5}, {2, 5}, {4, 2}},
       [](In x) { return low_rank_linear(x[0], x[1], x[2], x[3], 0.5); }},
      {"low_rank_linear, folded",
       {{2, 3, 5}, {4, 5}, {2, 5}, {4, 2}, {4}, {2, 3, 4}},
       [](In x) { return low_rank_linear(x[0], x[1], x[2], x[3], 0.5, x[4], x[5]); }},
      {"gelu_mlp",
       {{2, 3, 5}, {4, 5}, {4}, {5, 4}, {5}},
       [](In x) { return gelu_mlp(x[0], x[1], x[2], x[3], x[4], x[0]); }},
      {"relu_squared_mlp",
       {{2, 3, 5}, {4, 5}, {4}, {5, 4}, {5}},
       [](In x) { return relu_squared_mlp(x[0] / 2, x[1], x[2], x[3], x[4], x[0]); }},
      {"swiglu_mlp",
       {{2, 3, 5}, {8, 5}, {8}, {5, 4}, {5}},
       [](In x) { return swiglu_mlp(x[0] / 2, x[1], x[2], x[3], x[4], x[0]); }},
      {"geglu_mlp", {{3, 5}, {8, 5}, {2, 4}}, [](In x) { return geglu_mlp(x[0] / 2, x[1], {}, x[2], {}); }},
      {"gelu_mlp, no bias", {{3, 8}, {8, 8}}, [](In x) { return gelu_mlp(x[0] / 2, x[1], {}, x[1], {}); }},
      {"linear_cross_entropy",
       {{2, 3, 5}, {8, 5}},
       [](In x) {
         return linear_cross_entropy(x[0], x[1] / 4, ids({2, 3}, 6), 6);
       }},
      {"linear_cross_entropy, few targets",
       {{2, 3, 5}, {8, 5}},
       [](In x) {
         return linear_cross_entropy(x[0], x[1] / 4, Tensor::from<int>({-1, 2, -1, -1, 0, 7}, {2, 3}));
       }},
      {"linear_cross_entropy, capped",
       {{2, 3, 5}, {8, 5}},
       [](In x) {
         return linear_cross_entropy(x[0], x[1] / 4, ids({2, 3}, 6), 6, 0.75);
       }},
      {"linear_log_probabilities",
       {{2, 3, 5}, {8, 5}},
       [](In x) {
         return linear_log_probabilities(x[0], x[1] / 4, Tensor::from<int>({-1, 2, 5, -1, 0, 2}, {2, 3}), 6);
       }},
      {"linear_log_probabilities, capped",
       {{6, 5}, {8, 5}},
       [](In x) { return linear_log_probabilities(x[0], x[1] / 4, ids({6}, 8), {}, 0.75); }},
      {"linear_log_probabilities, frozen",
       {{6, 5}},
       [](In x) {
         const Tensor weight = (ids({8, 5}, 9).to(x[0].dtype()) / 8).value().to(x[0].device());
         return linear_log_probabilities(x[0], weight, ids({6}, 8));
       }},
      {"sampled_cross_entropy",
       {{2, 3, 5}, {12, 5}},
       [](In x) {
         const Tensor targets = Tensor::from<int>({9, 2, -1, 9, 0, 7}, {2, 3});
         return sampled_cross_entropy(x[0], x[1] / 4, targets, ClassSample::choose(targets, 11, 6, 1), 2);
       }},
      {"dropout, residual", {{3, 7}, {3, 7}}, [](In x) { return dropout(x[0], 0.3, x[1]); }},
      {"checkpoint",
       {{3, 4}, {4}},
       [](In x) {
         return checkpoint([](const Var& a, const Var& b) { return dropout(a * b, 0.3); }, x[0], x[1]);
       }},
      {"linear, twice", {{8}, {8, 8}}, [](In x) { return linear(linear(x[0], x[1]), x[1]); }},
      {"softmax", {{2, 5}}, [](In x) { return softmax(x[0]); }},
      {"softmax, band",
       {{2, 5, 8}},
       [](In x) {
         return softmax(x[0], {-3, -1});
       }},
      {"layer_norm", {{3, 8}, {8}, {8}}, [](In x) { return x[0] + layer_norm(x[0], x[1], x[2]); }},
      {"layer_norm, no bias", {{2, 2, 5}, {5}}, [](In x) { return layer_norm(x[0], x[1]); }},
      {"rms_norm", {{3, 6}, {6}}, [](In x) { return rms_norm(x[0], x[1]); }},
      {"embedding",
       {{5, 3}},
       [](In x) {
         return embedding(x[0] * 2, ids({2, 4}, 4));
       }},
      {"dropout", {{3, 7}}, [](In x) { return dropout(x[0], 0.3); }},
      {"cross_entropy",
       {{2, 3, 8}},
       [](In x) {
         return cross_entropy(x[0], ids({2, 3}, 6), 6);
       }},
      {"mean_squared_error", {{2, 3}, {2, 3}}, [](In x) { return mean_squared_error(x[0], x[1]); }},
      {"attention",
       {{2, 5, 4, 3}, {2, 7, 2, 3}, {2, 7, 2, 3}},
       [](In x) { return attention(x[0], x[1], x[2], {.causal = Causal::bottom_right, .dropout = 0.2}); }},
      {"attention, rules",
       {{2, 4, 2, 3}, {2, 5, 1, 3}, {2, 4, 5}},
       [](In x) { return with_rules(x, Backend::fused); }},
      {"attention, rules, unfused",
       {{2, 4, 2, 3}, {2, 5, 1, 3}, {5}},
       [](In x) { return with_rules(x, Backend::unfused); }},
      {"attention, tables",
       {{2, 5, 2, 3}, {2, 5, 1, 3}, {2, 5, 1, 4}, {2, 9}, {2}},
       [](In x) { return with_tables(x, Backend::fused); }},
      {"attention, a short table",
       {{2, 5, 2, 3}, {2, 5, 1, 3}, {2, 5, 1, 2}, {2, 4}, {2}},
       [](In x) { return with_tables(x, Backend::fused, 2); }},
      {"attention, tables, unfused",
       {{2, 5, 2, 3}, {2, 5, 1, 3}, {2, 5, 1, 4}, {2, 9}, {2}},
       [](In x) { return with_tables(x, Backend::unfused); }},
      {"attention, unfused",
       {{2, 5, 4, 3}, {2, 3, 2, 3}},
       [](In x) {
         return attention(x[0], x[1], x[1],
                          {.causal = Causal::bottom_right, .dropout = 0.2, .backend = Backend::unfused});
       }},
      {"packed_attention",
       {{1, 5, 4, 8}},
       [](In x) {
         return packed_attention(x[0], 1, {.window = {1, 2}});
       }},
      {"packed_attention, unfused",
       {{1, 5, 4, 8}},
       [](In x) { return packed_attention(x[0], 1, {.backend = Backend::unfused}); }},
  };
  return cases;
}

// Large enough for threads, wide accesses, block-wide rows and sums in stages.
const std::vector<Case>& large_cases() {
  static const std::vector<Case> cases{
      {"add", {{5, 300, 64}, {300, 64}}, [](In x) { return gelu(x[0] + x[1]); }},
      {"mean", {{70001}}, [](In x) { return mean(x[0]); }},
      {"sum", {{3, 700, 130}}, [](In x) { return sum(x[0], 1); }},
      {"linear", {{4, 150, 72}, {200, 72}, {200}}, [](In x) { return linear(x[0], x[1], x[2]); }},
      {"linear, odd sizes",
       {{1001, 803}, {851, 803}, {851}, {1001, 851}},
       [](In x) { return linear(x[0] / 6, x[1], x[2], x[3]); }},
      {"low_rank_linear",
       {{4, 150, 72}, {200, 72}, {16, 72}, {200, 16}},
       [](In x) { return low_rank_linear(x[0], x[1], x[2], x[3], 0.25); }},
      {"gelu_mlp",
       {{700, 64}, {136, 64}, {136}, {72, 136}},
       [](In x) { return gelu_mlp(x[0] / 8, x[1], x[2], x[3], {}); }},
      {"relu_squared_mlp",
       {{700, 64}, {136, 64}, {136}, {72, 136}},
       [](In x) { return relu_squared_mlp(x[0] / 8, x[1], x[2], x[3], {}); }},
      {"layer_norm, wide",
       {{300, 768}, {768}, {768}},
       [](In x) { return layer_norm(x[0], x[1], x[2]) + x[0]; }},
      {"rms_norm, wide", {{9000, 1024}, {1024}}, [](In x) { return rms_norm(x[0], x[1]); }},
      {"rms_norm_and_rotate",
       {{3, 301, 7, 128}, {128}, {128}},
       [](In x) { return normed_and_turned(x, {301}, 2); }},
      {"rms_norm_and_rotate, narrow",
       {{2, 90, 3, 32}, {32}, {32}},
       [](In x) {
         return normed_and_turned(x, {1, 90}, 1);
       }},
      {"rms_norm_and_rotate, wide",
       {{1, 9, 3, 256}, {256}, {256}},
       [](In x) { return normed_and_turned(x, {9}, 1); }},
      {"add_gated", {{301, 576}, {301, 192}, {301, 3}}, [](In x) { return add_gated(x[0], x[1], x[2]); }},
      {"linear_cross_entropy, capped",
       {{40, 16}, {4104, 16}},
       [](In x) { return linear_cross_entropy(x[0], x[1] / 4, ids({40}, 4100), 4100, 2); }},
      {"swiglu", {{9, 5000}}, [](In x) { return swiglu(x[0]); }},
      {"matmul", {{3, 40, 5, 16}, {3, 5, 16, 33}}, [](In x) { return matmul(transpose(x[0], 1, 2), x[1]); }},
      {"log_softmax", {{3, 2500}}, [](In x) { return log_softmax(x[0], 1); }},
      {"logsumexp", {{20000, 3}}, [](In x) { return logsumexp(x[0], 0); }},
      {"causal_conv", {{3, 300, 136}, {136, 4}, {136}}, [](In x) { return causal_conv(x[0], x[1], x[2]); }},
      {"gelu_erf_mlp",
       {{700, 64}, {136, 64}, {136}, {72, 136}},
       [](In x) { return gelu_erf_mlp(x[0] / 4, x[1], x[2], x[3], {}); }},
      {"softmax, long rows", {{2, 70001}}, [](In x) { return softmax(x[0] * 4); }},
      {"topk, two rounds", {{2, 300001}}, [](In x) { return topk(x[0], 5000, 1).values; }},
      {"topk", {{5, 20000}}, [](In x) { return topk(x[0], 40, 1).values; }},
      {"gather",
       {{300, 70}},
       [](In x) {
         return gather(x[0], 0, ids({500, 70}, 300));
       }},
      {"index_add", {{50, 264}, {900, 264}}, [](In x) { return index_add(x[0], 0, ids({900}, 40), x[1]); }},
      {"index_add, few rows",
       {{400, 24}, {60, 24}},
       [](In x) { return index_add(x[0], 0, ids({60}, 20), x[1]); }},
      {"index_select, few rows", {{400, 24}}, [](In x) { return index_select(x[0] * 2, 0, ids({60}, 20)); }},
      {"where", {{300, 130}, {130}}, [](In x) { return where(x[0] > x[1], x[0], x[1]); }},
      {"softmax", {{3, 2500}}, [](In x) { return softmax(x[0] * 4); }},
      {"layer_norm", {{601, 264}, {264}, {264}}, [](In x) { return layer_norm(x[0], x[1], x[2]) + x[0]; }},
      {"rms_norm", {{3, 2051}, {2051}}, [](In x) { return rms_norm(x[0], x[1]); }},
      {"embedding", {{50, 264}}, [](In x) { return embedding(x[0], ids({900}, 40)); }},
      {"dropout", {{40003}}, [](In x) { return dropout(x[0], 0.2); }},
      {"cross_entropy", {{5, 20000}}, [](In x) { return cross_entropy(x[0], ids({5}, 19990), 19990); }},
  };
  return cases;
}

// The output, then each input's gradient, for several draws of inputs that every dtype holds exactly. A
// result with few elements may cancel to nearly 0 in one draw, which says nothing about the size of its
// rounding errors.
std::vector<std::vector<double>> run(const Case& c, Device device, DType dtype, int draws) {
  const auto draw = [&](const Shape& shape, DType as) {
    return random::normal(shape, 1, DType::bf16).to(DType::f16).to(as).to(device);
  };
  random::seed(3);
  std::vector<std::vector<double>> results(c.shapes.size() + 1);
  for (; draws > 0; --draws) {
    std::vector<Var> inputs;
    for (const Shape& shape : c.shapes) inputs.push_back(Var::parameter(draw(shape, dtype)));
    Tape tape;
    const Var y = c.function(inputs);
    tape.backward(y, draw(y.shape(), y.dtype()));
    for (size_t i = 0; i < results.size(); ++i)
      std::ranges::copy((i == 0 ? y.value() : inputs[i - 1].grad()).to_vector<double>(),
                        std::back_inserter(results[i]));
  }
  return results;
}

bool agrees(const std::vector<double>& found, const std::vector<double>& expected, DType dtype) {
  return largest_difference(found, expected) <=
         (dtype == DType::f32 ? 16 : 3) * epsilon_of(dtype) * scale_of(expected);
}

void check_parity(const Case& c, Device device, int draws) {
  const auto expected = run(c, Device::cpu, DType::f64, draws);
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16}) {
    const auto found = run(c, device, dtype, draws);
    for (size_t i = 0; i < found.size(); ++i) {
      INFO(std::string(c.name), " in ", name_of(dtype), ", result ", i);
      CHECK_MESSAGE(agrees(found[i], expected[i], dtype), "off by ",
                    largest_difference(found[i], expected[i]), " in values up to ", scale_of(expected[i]));
    }
  }
}

}  // namespace

TEST_CASE("the parity check does not take zeros for a small gradient") {
  CHECK_FALSE(agrees({0, 0}, {1e-5, -1e-5}, DType::bf16));
  CHECK(agrees({1.01e-5, -1e-5}, {1e-5, -1e-5}, DType::bf16));
}

TEST_CASE("every op passes the gradient check") {
  for (const Case& c : small_cases()) {
    INFO(std::string(c.name));
    random::seed(3);
    std::vector<Tensor> inputs;
    for (const Shape& shape : c.shapes) inputs.push_back(random::normal(shape));
    CHECK_NOTHROW(check_gradients(c.function, inputs));
  }
}

DEVICE_TEST("every op agrees with its f64 result in every dtype") {
  for (const Case& c : small_cases()) check_parity(c, device, 4);
}

DEVICE_TEST("every op agrees with its f64 result on larger inputs") {
  for (const Case& c : large_cases()) {
    SUBCASE(c.name) { check_parity(c, device, 1); }
  }
}
