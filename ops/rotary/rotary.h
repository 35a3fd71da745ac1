// Rotary position embeddings (RoPE), alone or fused with QK-norm and the QKV projection. In a head of size D,
// element i is paired with element i + D / 2.
#pragma once

#include <optional>

#include "flashtape/autograd/var.h"

namespace ft {

// Stretches RoPE to a longer context, by dividing its frequencies by `factor`.
struct RopeScaling {
  double factor = 1;
  // If this is not 0, only the low frequencies are scaled, as in Llama 3. A pair that makes fewer than
  // `slow_turns` full turns over this many tokens gets the whole factor, one that makes more than
  // `fast_turns` is unscaled, and those between are interpolated.
  int original_context = 0;
  double slow_turns = 1, fast_turns = 4;

  bool operator==(const RopeScaling&) const = default;
  // Throws if the values are invalid.
  void check() const;
};

// Returns RoPE's table [..., D] for the i32 `positions` [...], with D = `dim`: the cosines of position *
// theta^(-2 i / D), then the sines. `dtype` is that of the activations, and the table is f32 (f64 for f64).
// One table serves every layer with that dtype.
Tensor rotary_table(const Tensor& positions, int64_t dim, double theta, DType dtype,
                    const RopeScaling& scaling = {});

// Rotates the heads of x [B, T, H, D] by a table for [B, T], [1, T] or [T] positions. If `heads` is given,
// only the first `heads` heads are rotated, which leaves the v of a packed QKV unchanged. Saves only the
// table.
Var rotate(const Var& x, const Tensor& table, std::optional<int64_t> heads = {});

// Applies QK-norm and RoPE in one pass over qkv [B, T, Hq + 2 Hkv, D]: each head of q and of k gets an RMS
// norm with its weight [D], and is then rotated. D must satisfy can_norm_and_rotate. Saves qkv.
Var rms_norm_and_rotate(const Var& qkv, int64_t kv_heads, const Var& q_weight, const Var& k_weight,
                        const Tensor& table, double epsilon = 1e-5);
// True for 16, 32, 64, 128 and 256.
bool can_norm_and_rotate(int64_t head_size);

// The weights [D] of the RMS norms on each head of q and of k. Leave them undefined for no QK-norm.
struct QkNorm {
  Var q_weight{}, k_weight{};
  double epsilon = 1e-5;
};

// Computes linear(x, weight, bias) for x [B, T, C], splits it into heads [B, T, Hq + 2 Hkv, D], and applies
// QK-norm, if given, and RoPE to q and k. D is the table's last size, and must satisfy can_norm_and_rotate.
// On Hopper in bf16, all of this is fused into the matrix product.
Var linear_and_rotate(const Var& x, const Var& weight, const Var& bias, int64_t kv_heads, const Tensor& table,
                      const QkNorm& norm = {});

}  // namespace ft
