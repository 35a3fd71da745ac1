// A linear layer of a decoding step, with the RMS norm before it and the activation or RoPE after it, as one
// kernel. With so few rows, starting a kernel takes about as long as its work.
#pragma once

#include "flashtape/ops/matmul/gemm.h"

namespace ft::detail {

struct NormedLinear {
  // It has no derivative, and needs bf16 on the GPU.
  bool takes(const Var& x) const;
  // These apply an activation, which halves the last dimension if it has gates; or RoPE's table [..., D] to
  // the first `heads` heads.
  Var operator()(const Var& x, std::optional<MlpKind> activation = {}) const;
  Var rotated(const Var& x, const Tensor& table, int64_t heads) const;

  const Var& norm_weight;
  double epsilon;
  const Var &weight, &bias;
};

}  // namespace ft::detail
