// Rotary position embeddings (RoPE), which pair element i of a head with element i + D / 2.
#pragma once

#include <optional>

#include "flashtape/autograd/var.h"

namespace ft {

// Stretches RoPE to a longer context, by dividing its frequencies by `factor`.
struct RopeScaling {
  double factor = 1;
  // With an original context, as in Llama 3, only the slow pairs are stretched. A pair that turns fewer than
  // `slow_turns` times in that context gets the whole factor, one that turns over `fast_turns` times gets
  // none, and those between get a mix.
  int original_context = 0;
  double slow_turns = 1, fast_turns = 4;

  bool operator==(const RopeScaling&) const = default;
  // Throws if these values mean nothing.
  void check() const;
};

// For i32 positions [...], f32 (or f64) [..., D]: the cosines of position * theta^(-2 i / D), then the sines.
// One table serves every layer whose activations have this dtype.
Tensor rotary_table(const Tensor& positions, int64_t dim, double theta, DType dtype,
                    const RopeScaling& scaling = {});

// Turns the heads of x [B, T, H, D] by a table for [B, T], [1, T] or [T] positions. With `heads`, the heads
// from there on pass unchanged, as the values of a packed QKV must. Saves only the table.
Var rotate(const Var& x, const Tensor& table, std::optional<int64_t> heads = {});

// QK-norm and RoPE in one pass over qkv [B, T, Hq + 2 Hkv, D]: each head of q and of k gets an RMS norm with
// its weight [D], and is then turned. D must be one that the next function accepts. Saves qkv.
Var rms_norm_and_rotate(const Var& qkv, int64_t kv_heads, const Var& q_weight, const Var& k_weight,
                        const Tensor& table, double epsilon = 1e-5);
// True for 16, 32, 64, 128 and 256.
bool can_norm_and_rotate(int64_t head_size);

// The RMS norms of each head of q and of k. With undefined weights, there are none.
struct QkNorm {
  Var q_weight{}, k_weight{};
  double epsilon = 1e-5;
};

// linear(x, weight, bias) for x [B, T, C], as heads [B, T, Hq + 2 Hkv, D], followed by rms_norm_and_rotate,
// or with no norm by rotate on q and k. D is the table's, and must be one that can_norm_and_rotate accepts.
// On Hopper in bf16, the product does all of this as it writes.
Var linear_and_rotate(const Var& x, const Var& weight, const Var& bias, int64_t kv_heads, const Tensor& table,
                      const QkNorm& norm = {});

}  // namespace ft
