// The KV cache, which keeps the keys and values of earlier tokens so that generation need not recompute them.
#pragma once

#include <vector>

#include "flashtape/ops/attention/attention.h"

namespace ft {

namespace detail {
class DecodingStep;
struct CachePages;
}  // namespace detail

struct KvCacheOptions {
  int layers = 1;
  int sequences = 1;
  int kv_heads = 1;
  int dim = 64;         // the head size
  int capacity = 1024;  // the maximum number of tokens in one sequence
  // Tokens per page: a power of two from 16, or 0 for no paging. With paging, sequences take pages from one
  // pool as they grow, and can share them. Without it, each has one contiguous block of `capacity` tokens.
  int page_size = 0;
  int pages = 0;  // the size of the pool; 0 means enough pages to fill every sequence
  DType dtype = DType::f32;
  Device device = Device::cpu;
  int value_dim = 0;  // v's head size; 0 means `dim`
};

// For each decoding step, call extend() once and then attend() once per layer. No tape records these calls.
class KvCache {
 public:
  // Some new tokens of one sequence. In a paged cache, the sequence may be kPadding: those tokens only fill a
  // step up to some size, and are not kept.
  struct Piece {
    int sequence, tokens;
  };
  static constexpr int kPadding = -1;

  explicit KvCache(const KvCacheOptions& options);
  KvCache(KvCache&&) = default;
  KvCache& operator=(KvCache&&) = default;

  // Makes room for T = `tokens` new tokens in each of the B listed sequences. If they do not fit, it throws
  // and changes nothing.
  void extend(const std::vector<int>& sequences, int tokens);
  // The same for pieces of any lengths, which lie end to end and fill B = `rows` rows of equal length.
  void extend_packed(const std::vector<Piece>& pieces, int rows);
  // The positions of the new tokens in their sequences: i32 [B, T], on the cache's device.
  const Tensor& positions() const { return positions_.view; }
  // Stores the new tokens' k [B, T, Hkv, D] and v [B, T, Hkv, Dv], and returns the attention of their q over
  // each whole sequence. It uses the options' scale, window, softcap, ALiBi slopes, sinks and backend, and a
  // relative bias that has a relative_centre. It is causal, unless there is a pattern. The pattern must be
  // square and cover the capacity, and no token may see a key that a later step adds. Stacked patterns and
  // slopes [B, Hq] are in the order of the list that extend() was given.
  Tensor attend(int layer, const Tensor& q, const Tensor& k, const Tensor& v, AttentionOptions options = {});

  // Makes sequence `to` a copy of sequence `from`. They share their pages, and a shared page is copied when
  // one of them writes to it.
  void fork(int from, int to);
  // Keeps a sequence's first `length` tokens, and frees the later pages unless another sequence shares them.
  void truncate(int sequence, int length);
  void release(int sequence) { truncate(sequence, 0); }

  // Enlarges the pool to this many pages. While it holds tokens, that takes memory for both sizes.
  void grow(int64_t pages);

  int length(int sequence) const { return at(sequence).length; }
  int free_pages() const { return static_cast<int>(free_.size()); }
  const KvCacheOptions& options() const { return options_; }

 private:
  friend class detail::DecodingStep;

  struct Sequence {
    int length = 0;
    std::vector<int32_t> pages;
  };

  // Numbers on the device. They keep their address while they fit, so that a CUDA graph finds them there.
  struct Sent {
    void assign(const std::vector<int32_t>& values, const Shape& shape, Device device);

    Tensor buffer, view;
  };

  const Sequence& at(int sequence) const;
  void require_room(const std::vector<Piece>& pieces) const;
  Tensor attend_to_pasts(const detail::CachePages& pages, const Tensor& q, AttentionOptions options) const;
  int32_t take_page();
  // The length of the step's longest sequence, rounded up to a power of two so that it rarely changes.
  int rounded_length() const;

  KvCacheOptions options_;
  int page_size_;
  Tensor keys_,
      values_;  // [layers, pages, Hkv, page size, D], and the same with Dv. The last page is padding's.
  std::vector<Sequence> sequences_;
  std::vector<int> users_;  // each page's reference count
  std::vector<int32_t> free_;

  // The current step's pieces, the lengths of their sequences, and its page table, i32 [pieces, pages].
  std::vector<Piece> pieces_;
  std::vector<int> lengths_;
  std::vector<int32_t> host_table_;
  Sent block_table_, positions_;
  // Only if the pieces are not the rows: where each starts, and the piece of each token.
  std::optional<Sequences> packing_;
  Tensor piece_of_token_;
  bool is_replayable_ = false;  // The step's kernels would also be right for longer sequences.
};

}  // namespace ft
