// softmax(scale * q k^T) v. One function and one options struct; every backend computes the same thing.
#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
#include <string_view>
#include <vector>

#include "flashtape/autograd/var.h"
#include "flashtape/core/random.h"

namespace ft {

enum class Backend : uint8_t {
  fused,    // the fastest fused backend that takes the call
  unfused,  // matmul, softmax and matmul, which keeps the Tq x Tk probabilities for backward
  tiled,    // fused, on either device, in any dtype
  flash2,   // fused, on the tensor cores of Ampere and later
  flash3,   // fused, for Hopper
  // flash3 with forward's products in 8 bits: faster, and much less exact. `fused` never picks it.
  // Backward is flash3's, after computing o, m and l again in 16 bits.
  flash3_fp8,
};

std::string_view name_of(Backend backend);
Backend parse_backend(std::string_view name);
std::ostream& operator<<(std::ostream& out, Backend backend);

// Which keys j query i sees. The alignments differ only where Tq and Tk do.
enum class Causal : uint8_t {
  none,
  bottom_right,  // j <= i + Tk - Tq, as decoding needs
  top_left,      // j <= i, as in PyTorch
};

// Keeps the keys from `left` before to `right` after position i + Tk - Tq. -1 is unbounded.
struct Window {
  int64_t left = -1;
  int64_t right = -1;
};

// Sequences of different lengths, laid end to end: sequence s has the rows from offsets[s] to offsets[s + 1].
class Sequences {
 public:
  // The offsets start at 0 and never fall.
  Sequences(std::vector<int32_t> offsets, Device device);

  // For a CUDA graph, which keeps the sizes and the addresses that it was recorded with: room for `count`
  // sequences of at most `longest` rows each. assign() fills it, and leaves the spare sequences empty.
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

// Says that q and k are parts of longer sequences: the causal mask, the window, ALiBi and dropout then go by
// the positions in those. With dropout, the first positions are multiples of 16.
struct Part {
  int64_t first_query = 0, first_key = 0;
  int64_t queries = 0, keys = 0;  // of the whole
};

// A score is scale * q.k, then capped, then plus the bias and ALiBi's term.
struct AttentionOptions {
  Causal causal = Causal::none;
  std::optional<double> scale{};  // 1 / sqrt(D) unless given
  Window window{};
  // These two broadcast to [B, Hq, Tq, Tk], and are never expanded. Packed sequences count as a batch of the
  // longest lengths.
  Tensor mask{};  // bool: true attends
  Var bias{};     // in q's dtype or f32; it can take a gradient
  // [Hq] or [B, Hq], in f32 (f64 for f64): adds -slope * |i + Tk - Tq - j|.
  Tensor alibi_slopes{};
  double softcap = 0;  // c * tanh(score / c), unless 0
  double dropout = 0;  // on the probabilities; rounded to a multiple of 1/256
  Backend backend = Backend::fused;
  // With both, q is [total queries, Hq, D], and k and v are [total keys, Hkv, D].
  std::optional<Sequences> query_sequences{};
  std::optional<Sequences> key_sequences{};
  std::optional<Part> part{};
};

// q is [B, Tq, Hq, D], and k and v are [B, Tk, Hkv, D], with any strides; the result is shaped like q.
// Hq is a multiple of Hkv, and D is from 1 to 256. A query that sees no key gives zeros.
// A fused backend saves q, k, v, the result, and two numbers a row.
Var attention(const Var& q, const Var& k, const Var& v, const AttentionOptions& options = {});

// The same on one tensor [B, T, Hq + 2 Hkv, D] that holds the heads of q, then k, then v, as one linear layer
// makes them. A fused backend reads it, and writes its gradient, in place.
Var packed_attention(const Var& qkv, int64_t kv_heads, const AttentionOptions& options = {});

// The backend that a call on a tape would use. Throws, with the reason, if a named one cannot take it. With
// no tape, a bias needs no gradient, so to ask about such a call, pass the bias's value().
Backend choose_backend(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options);

// From the ledger: what live tapes keep for attention beyond q, k, v and o.
size_t attention_saved_bytes(Device device);

// The two halves of the fused op, without a tape.
struct AttentionState {
  Tensor o;
  // [B, Hq, Tq], or [Hq, total queries], in f32 (f64 for f64). l is the sum of exp(score - m) before dropout,
  // and m is the row's largest score or a little less. A row with no key has (-infinity, 0).
  Tensor m, l;
  random::Stream dropout{};
};

struct AttentionGradients {
  Tensor dq, dk, dv;
  Tensor dbias{};  // if the bias requires a gradient; in f32 (f64 for f64)
};

AttentionState attention_forward(const Tensor& q, const Tensor& k, const Tensor& v,
                                 const AttentionOptions& options = {});
AttentionGradients attention_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                                      const AttentionState& state, const Tensor& d_o,
                                      const AttentionOptions& options = {});

// Attention over all the keys, from that of the same queries over each part of them. For the gradients, give
// the result to attention_backward with each part, and add up the dq.
AttentionState merge_attention(const std::vector<AttentionState>& parts);

}  // namespace ft
