// The accuracy rule. Against an f64 reference that shares no code with the kernels, a backend's largest error
// is at most 2 times (output) or 3 times (gradients) the unfused op's in the same dtype, plus a floor: the
// dtype's epsilon (16 of them in f32 and f64) times the larger of 1 and the reference's largest magnitude.
#pragma once

#include "support.h"

namespace test {

inline constexpr std::array kDTypes{DType::f32, DType::bf16, DType::f16};

struct AttentionInputs {
  Tensor q, k, v, d_o;

  // Standard normal. q is [B, Tq, Hq, D], or [rows, Hq, D].
  static AttentionInputs draw(const Shape& q_shape, int64_t keys, int64_t kv_heads, DType dtype,
                              Device device, int64_t value_size = 0);
};

// Intervals of several kinds: whole tiles, ragged ones, a band, and rows that see nothing.
Pattern random_pattern(int sequences, int queries, int keys, Dice& dice);

// o, dq, dk and dv through a tape, and then the gradients of those of the two biases and the sinks that are
// parameters, from one fixed seed.
std::vector<Tensor> run_attention(const AttentionInputs& in, const AttentionOptions& options);

// The fused backends that take the call.
std::vector<Backend> fused_backends(const AttentionInputs& in, AttentionOptions options);

// Checks every backend that takes the call, and the m and l of the fused ones. If there are keys that no
// query sees, it checks them all again with NaN in those.
void check_accuracy(const AttentionInputs& in, AttentionOptions options);

// The same for results that came about another way: o, dq, dk and dv, from run_attention's seed.
void check_results(const AttentionInputs& in, AttentionOptions options, const std::vector<Tensor>& results);
constexpr uint64_t kAttentionSeed = 11;

// kept[row, head, key], for the dropout that run_attention draws. It is read off the unfused op on the CPU.
std::vector<bool> dropout_mask(const AttentionInputs& in, AttentionOptions options);

}  // namespace test
