// The general fused kernels: any dtype, strides and head size, at f32's precision (f64's for f64).
#pragma once

#include "flashtape/ops/attention/problem.h"

namespace ft::detail {

struct TiledForward {
  const FusedCall& call;
  Tensor workspace;

  void cpu() const;
  void cuda() const;
};

struct TiledBackward {
  const FusedCall& call;
  Tensor workspace;  // on the GPU, four f32 for each row of m

  void cpu() const;
  void cuda() const;
};

// Sequences and KV heads that backward works on at the same time.
struct Round {
  int first_sequence, sequences, first_head, heads;
};

// Calls f(round) until all are done. With `in_order`, those that add to the same elements of a bias's
// gradient come one after another, so that the sum repeats.
template <class F>
void for_each_round(const FusedCall& call, bool in_order, const F& f) {
  const Broadcast& dbias = call.rules.dbias;
  const int sequences = in_order && dbias && dbias.batch_bytes == 0 ? 1 : call.batch;
  const int heads = in_order && dbias && dbias.head_bytes == 0 ? 1 : call.kv_heads;
  for (int b = 0; b < call.batch; b += sequences) {
    for (int head = 0; head < call.kv_heads; head += heads) f(Round{b, sequences, head, heads});
  }
}

}  // namespace ft::detail
