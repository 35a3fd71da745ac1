// Attention, softmax(scale * q k^T) v, with its options and backends. Every backend computes the same
// function.
// In shapes, B is the batch size, Tq and Tk are the query and key lengths, Hq and Hkv are the numbers of
// query and KV heads, and D is the head size.
#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <optional>
#include <string_view>
#include <vector>

#include "flashtape/autograd/var.h"
#include "flashtape/core/random.h"

namespace ft {

enum class Backend : uint8_t {
  fused,    // the fastest fused backend that supports the call
  unfused,  // matmul, softmax and matmul, which keeps the Tq x Tk probabilities for backward
  tiled,    // fused, on either device, in any dtype
  flash2,   // fused, on the tensor cores of Ampere and later
  flash3,   // fused, for Hopper
  // flash3 with the forward pass's products in FP8, which is faster and much less accurate. `fused` never
  // picks it. Backward recomputes o, m and l in 16 bits, and then runs flash3's backward.
  flash3_fp8,
};

std::string_view name_of(Backend backend);
Backend parse_backend(std::string_view name);
std::ostream& operator<<(std::ostream& out, Backend backend);

// The causal mask: which keys j query i sees. The two alignments differ only if Tq and Tk do.
enum class Causal : uint8_t {
  none,
  bottom_right,  // j <= i + Tk - Tq, as decoding needs
  top_left,      // j <= i, as in PyTorch
};

// A sliding window: query i sees the keys from `left` before to `right` after position i + Tk - Tq. A side of
// -1 is unbounded.
struct Window {
  int64_t left = -1;
  int64_t right = -1;
};

// Describes packed sequences, which differ in length and lie end to end, like flash-attn's cu_seqlens.
// Sequence s has the rows [offsets[s], offsets[s + 1]).
class Sequences {
 public:
  // The offsets must start at 0 and never decrease.
  Sequences(std::vector<int32_t> offsets, Device device);

  // Reserves room for `count` sequences of at most `longest` rows each, for use in a CUDA graph, whose sizes
  // and addresses are fixed when it is recorded. assign() sets the offsets in place, and leaves the unused
  // sequences empty.
  static Sequences with_room(int count, int32_t longest, Device device);
  void assign(std::vector<int32_t> offsets);

  int count() const { return static_cast<int>(offsets_.size()) - 1; }
  const std::vector<int32_t>& offsets() const { return offsets_; }
  const Tensor& device_offsets() const { return device_offsets_; }
  int32_t longest() const { return longest_; }

 private:
  std::vector<int32_t> offsets_;
  Tensor device_offsets_;
  int32_t longest_ = 0;
};

// Says that q and k are slices of longer sequences. The causal mask, the window, ALiBi and dropout then use
// positions in the full sequences. With dropout, first_query and first_key must be multiples of 16.
struct Part {
  int64_t first_query = 0, first_key = 0;
  int64_t queries = 0, keys = 0;  // the lengths of the full sequences
};

struct AttentionOptions;
// A function with the arguments of attention().
using AttentionFunction =
    std::function<Var(const Var& q, const Var& k, const Var& v, const AttentionOptions&)>;

// A score is computed as scale * q.k, then soft-capped, and then the bias and ALiBi's term are added.
struct AttentionOptions {
  Causal causal = Causal::none;
  std::optional<double> scale{};  // 1 / sqrt(D) unless given
  Window window{};
  // The mask and the bias broadcast to [B, Hq, Tq, Tk], and are never expanded in memory. For packed
  // sequences, B is their number, and Tq and Tk are the longest lengths.
  Tensor mask{};  // bool: true means that the query sees the key
  Var bias{};     // in q's dtype or f32; it gets a gradient if it requires one
  // ALiBi's slopes, [Hq] or [B, Hq], in f32 (f64 for f64 inputs). Adds -slope * |i + Tk - Tq - j| to a score.
  Tensor alibi_slopes{};
  double softcap = 0;  // a cap c turns each score into c * tanh(score / c); 0 is no cap
  double dropout = 0;  // on the probabilities; rounded to a multiple of 1/256
  Backend backend = Backend::fused;
  // Set both for packed sequences. Then q is [total queries, Hq, D], and k and v are [total keys, Hkv, D].
  std::optional<Sequences> query_sequences{};
  std::optional<Sequences> key_sequences{};
  std::optional<Part> part{};
  // If this is set, attention() and packed_attention() hand the call to it, with the other options. It is how
  // a Pass leads a function of your own to its KV cache, its packed documents or its ring.
  AttentionFunction delegate{};
};

// q is [B, Tq, Hq, D], and k and v are [B, Tk, Hkv, D], with any strides; the result is shaped like q. Hq is
// a multiple of Hkv, and D is from 1 to 256. A query that sees no key gives zeros. For backward, a fused
// backend saves q, k, v, the result, and two numbers per query (m and l in AttentionState).
Var attention(const Var& q, const Var& k, const Var& v, const AttentionOptions& options = {});

// attention() on one tensor [B, T, Hq + 2 Hkv, D] that holds the heads of q, then k, then v, as a single
// linear layer produces them. A fused backend reads it, and writes its gradient, without copies.
Var packed_attention(const Var& qkv, int64_t kv_heads, const AttentionOptions& options = {});

// Returns the backend that this call would use while a tape records. Throws, with the reason, if the options
// name a backend that does not support the call. With no tape a bias needs no gradient, so to ask about such
// a call, pass the bias's value().
Backend choose_backend(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options);

// Returns the bytes that live tapes keep for attention's backward pass beyond q, k, v and the output.
size_t attention_saved_bytes(Device device);

// The result of attention_forward: the output o, and what attention_backward needs besides.
struct AttentionState {
  Tensor o;
  // The softmax statistics of each query: [B, Hq, Tq], or [Hq, total queries] if packed, in f32 (f64 for f64
  // inputs). m is the largest score or a little less, and l is the sum of exp(score - m) before dropout. A
  // query that sees no key has m = -infinity and l = 0.
  Tensor m, l;
  random::Stream dropout{};
};

struct AttentionGradients {
  Tensor dq, dk, dv;
  Tensor dbias{};  // only if the bias requires a gradient; in f32 (f64 for f64 inputs)
};

// The fused op's forward and backward passes, for use without a tape. `d_o` is the gradient of the output.
AttentionState attention_forward(const Tensor& q, const Tensor& k, const Tensor& v,
                                 const AttentionOptions& options = {});
AttentionGradients attention_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                                      const AttentionState& state, const Tensor& d_o,
                                      const AttentionOptions& options = {});

// Merges the results of the same queries over disjoint parts of the keys into the result over all of the
// keys. For the gradients, call attention_backward on each part with the merged state, and sum the dq.
AttentionState merge_attention(const std::vector<AttentionState>& parts);

namespace detail {
// How many calls on this thread had nothing that could keep a row's sequences apart: no mask, no bias and no
// packed sequences.
int64_t calls_on_whole_rows();
}  // namespace detail

}  // namespace ft
