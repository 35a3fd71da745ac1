// Attention, softmax(scale * q k^T) v, with its options and backends. Every backend computes the same
// function.
// In shapes, B is the batch size, Tq and Tk are the query and key lengths, Hq and Hkv are the numbers of
// query and KV heads, D is the head size of q and k, and Dv is that of v.
#pragma once

#include <cstdint>
#include <functional>
#include <iosfwd>
#include <optional>
#include <string_view>
#include <vector>

#include "flashtape/autograd/var.h"
#include "flashtape/core/random.h"
#include "flashtape/ops/attention/pattern/pattern.h"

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

// Says that q and k are slices of longer sequences. The causal mask, the window, ALiBi, relative_centre and
// dropout then use positions in the full sequences. With dropout, first_query and first_key must be multiples
// of 16.
struct Part {
  int64_t first_query = 0, first_key = 0;
  int64_t queries = 0, keys = 0;  // the lengths of the full sequences
};

struct AttentionOptions;
// A function with the arguments of attention().
using AttentionFunction =
    std::function<Var(const Var& q, const Var& k, const Var& v, const AttentionOptions&)>;

// A score is computed as scale * q.k, then soft-capped, and then the two biases and ALiBi's term are added.
struct AttentionOptions {
  Causal causal = Causal::none;
  std::optional<double> scale{};  // 1 / sqrt(D) unless given
  Window window{};
  // The keys that each query sees, for Tq queries and Tk keys. If Tq = Tk, it may also be for a longer
  // sequence, whose start is then used. For packed sequences, those are the longest lengths, and each counts
  // from 0.
  Pattern pattern{};
  // The mask and the bias broadcast to [B, Hq, Tq, Tk], and are never expanded in memory. For packed
  // sequences, B is their number, and Tq and Tk are the longest lengths.
  Tensor mask{};  // bool: true means that the query sees the key
  Var bias{};     // in q's dtype or f32; it gets a gradient if it requires one
  // A bias for each head and each distance, [Hq, Tq + Tk - 1], of which query i and key j get entry
  // j - i + Tq - 1. Its dtype and gradient are as those of `bias`.
  Var relative_bias{};
  // If this is set, relative_bias may have any length, and so serves any Tq and Tk. This entry is for the key
  // at the query's own position. The first and the last entry are also for all keys beyond them.
  std::optional<int64_t> relative_centre{};
  // [Hq]: for each head, the score of one more key, which every query sees and whose value is zero. It is not
  // scaled, capped or dropped. Its dtype and gradient are as those of `bias`.
  Var sinks{};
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

// q is [B, Tq, Hq, D], k is [B, Tk, Hkv, D] and v is [B, Tk, Hkv, Dv], with any strides; the result is
// [B, Tq, Hq, Dv]. Hq is a multiple of Hkv, and the head sizes are from 1 to 256. A query that sees no key
// gives zeros, and a key that no query sees may hold anything. For backward, a fused backend saves q, k, v,
// the result, and two numbers per query (m and l in AttentionState).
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
  // inputs). m is the largest score or a little less, and l is the sum of exp(score - m) before dropout. Both
  // count a sink. With none, a query that sees no key has m = -infinity and l = 0.
  Tensor m, l;
  random::Stream dropout{};
};

struct AttentionGradients {
  Tensor dq, dk, dv;
  // Each of these is defined only if that option requires a gradient. They are in f32 (f64 for f64 inputs).
  Tensor dbias{}, drelative_bias{}, dsinks{};
};

// The fused op's forward and backward passes, for use without a tape. `d_o` is the gradient of the output.
AttentionState attention_forward(const Tensor& q, const Tensor& k, const Tensor& v,
                                 const AttentionOptions& options = {});
AttentionGradients attention_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                                      const AttentionState& state, const Tensor& d_o,
                                      const AttentionOptions& options = {});

// Merges the results of the same queries over disjoint parts of the keys into the result over all of the
// keys. For the gradients, call attention_backward on each part with the merged state, and sum the dq. Give
// any sinks to just one of the parts.
AttentionState merge_attention(const std::vector<AttentionState>& parts);

namespace detail {
// How many calls this thread has made. One on whole rows has nothing that would keep a row's documents apart:
// no mask, bias or packed sequences.
struct AttentionCalls {
  int64_t all = 0, on_whole_rows = 0;
};
AttentionCalls attention_calls();
}  // namespace detail

}  // namespace ft
