// One attention call as the kernels see it: plain values, checked, with every option resolved.
#pragma once

#include "flashtape/ops/attention/attention.h"
#include "flashtape/ops/attention/rules/dropout_mask.h"
#include "flashtape/ops/attention/rules/rules.h"
#include "flashtape/ops/softmax/band.h"

namespace ft::detail {

// The online softmax takes the maximum before it scales, so it needs a positive scale.
constexpr float kLeastScale = 1e-20F;

// One sequence of the batch.
struct Sequence {
  int index;
  int first_query, first_key;  // rows before it, if sequences are packed
  BandedMatrix scores;         // queries x keys, and which of them are kept
  int diagonal;                // the key at the first query's own position
};

// A [B, T, H, D] tensor, by its strides in elements. Packed sequences have a batch stride of 0.
struct Strided {
  void* data;
  int64_t batch, row, head, column;
  int size;  // of a head

  template <class T>
  FT_HOST_DEVICE T* at(int b, int64_t t, int h) const {
    return static_cast<T*>(data) + b * batch + t * row + h * head;
  }
};

inline Strided strided(const Tensor& x) {
  const Shape& strides = x.strides();
  return {const_cast<void*>(x.raw()), x.rank() == 4 ? strides[0] : 0, strides[-3], strides[-2], strides[-1],
          static_cast<int>(x.dim(-1))};
}

// Whether each head of a 16-bit tensor is contiguous and starts on 16 bytes, as the tensor-core kernels need.
inline bool has_aligned_heads(const Tensor& x) {
  bool aligned = x.strides()[-1] == 1 && reinterpret_cast<uintptr_t>(x.raw()) % 16 == 0;
  for (int d = 0; d + 1 < x.rank(); ++d)
    aligned = aligned && (x.dim(d) == 1 || (x.strides()[d] % 8 == 0 && x.strides()[d] > 0));
  return aligned;
}

struct Problem {
  Backend backend;
  Device device;
  DType dtype;
  int batch, heads, kv_heads;
  int dim;                                     // the larger of the two head sizes
  int queries, keys;                           // of each sequence, or of the longest
  int query_rows, key_rows;                    // Tq and Tk, or the totals of packed sequences
  const int32_t *query_offsets, *key_offsets;  // null unless packed
  double scale;
  Causal causal;
  Window window;
  AttentionDropout dropout;
  ScoreRules rules;
  int relative_centre;
  bool bias_needs_grad, relative_needs_grad, sinks_need_grad;
  bool may_have_unseen_keys;
  float density;                  // the share of the pairs that a pattern keeps
  int part_shift, part_diagonal;  // what being a Part adds to the top-left and bottom-right diagonals

  FT_HOST_DEVICE bool packed() const { return query_offsets != nullptr; }
  FT_HOST_DEVICE int group() const { return heads / kv_heads; }

  // Whether kernels can take scores as the products give them, where they are not hidden.
  bool plain_scores() const { return !rules.any() && scale >= kLeastScale; }

  FT_HOST_DEVICE int diagonal(int64_t query_count, int64_t key_count) const {
    return static_cast<int>(key_count - query_count) + part_diagonal;
  }

  FT_HOST_DEVICE Band band(int64_t query_count, int64_t key_count) const {
    const int64_t own = diagonal(query_count, key_count);
    Band result;
    if (window.left >= 0) result.lower = own - window.left;
    if (window.right >= 0) result.upper = own + window.right;
    if (causal != Causal::none)
      result.upper = math::min(result.upper, causal == Causal::top_left ? part_shift : own);
    return result;
  }

  FT_HOST_DEVICE Sequence sequence(int b) const {
    const int first_query = packed() ? query_offsets[b] : 0;
    const int first_key = packed() ? key_offsets[b] : 0;
    const int rows = packed() ? query_offsets[b + 1] - first_query : queries;
    const int columns = packed() ? key_offsets[b + 1] - first_key : keys;
    return {b, first_query, first_key, BandedMatrix::make(rows, columns, band(rows, columns)),
            diagonal(rows, columns)};
  }

  FT_HOST_DEVICE int64_t statistics() const { return int64_t{packed() ? 1 : batch} * heads * query_rows; }

  // Where a head's first row is in m and l.
  FT_HOST_DEVICE int64_t first_statistic(const Sequence& s, int h) const {
    return (int64_t{packed() ? 0 : s.index} * heads + h) * query_rows + s.first_query;
  }
};

// The gradient [B, Hq, Tq] of a bias that all keys share. Such a bias only moves probability from the sink.
template <class R>
struct SharedBiasGradient {
  Problem p;
  R* out;

  FT_HOST_DEVICE void operator()(int64_t index) const {
    const Sequence s = p.sequence(int(index / p.queries / p.heads));
    const int64_t first = p.first_statistic(s, int(index / p.queries % p.heads)), i = index % p.queries;
    out[index] = i < s.scores.rows ? -static_cast<const R*>(p.rules.dsinks)[first + i] : 0;
  }
};

// `x` as it broadcasts to a shape [B, Hq, Tq, Tk].
Broadcast broadcast(const Tensor& x, const Shape& shape);

// Checks a call and chooses its backend. The dropout stream is left for the caller to set. With `on_a_tape`,
// an option needs a gradient if the tape will ask for one, and otherwise if it requires one.
Problem make_problem(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options,
                     bool on_a_tape = true);

// The options that kernels read in a form of their own. The constructor points the problem's rules at them.
struct PreparedRules {
  PreparedRules(Problem& p, const AttentionOptions& options);

  Tensor pattern, relative_bias, sinks;
};

// A fused kernel's arguments. Forward writes o, m and l; backward reads them and d_o, and writes dq, dk and
// dv.
struct FusedCall : Problem {
  Strided q{}, k{}, v{}, o{}, d_o{}, dq{}, dk{}, dv{};
  void *m = nullptr, *l = nullptr;
};

void tiled_forward(const FusedCall& call);
void tiled_backward(const FusedCall& call);

struct Flash2Forward {
  const FusedCall& call;
  void cuda() const;
};

struct BackwardMemory;

struct Flash2Backward {
  const FusedCall& call;
  const BackwardMemory& memory;
  void cuda() const;
};

struct Flash3Forward {
  const FusedCall& call;
  void cuda() const;
};

struct Flash3Backward {
  const FusedCall& call;
  const BackwardMemory& memory;
  void cuda() const;
};

// Only the pass that rounds q, k and v for flash3-fp8, so that a benchmark can report it apart.
struct Fp8Quantization {
  const FusedCall& call;
  void cuda() const;
};
void quantize_only(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options);

Var unfused_attention(const Var& q, const Var& k, const Var& v, Problem problem,
                      const AttentionOptions& options);

// The ledger's scope, inside "attention", for what a backend keeps beyond q, k, v and o.
constexpr const char* kSoftmaxScope = "softmax";

}  // namespace ft::detail
