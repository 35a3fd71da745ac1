// The keys and values of the tokens so far, so that generating the next one attends without recomputing them.
#pragma once

#include <vector>

#include "flashtape/ops/attention/attention.h"

namespace ft {

namespace detail {
class DecodingStep;
}

struct KvCacheOptions {
  int layers = 1;
  int sequences = 1;
  int kv_heads = 1;
  int dim = 64;
  int capacity = 1024;  // the most tokens in one sequence
  // With a page size (a power of two, from 16), sequences take pages from one pool as they grow, and can
  // share them. Without, each has one contiguous block of its capacity.
  int page_size = 0;
  int pages = 0;  // in the pool; by default, enough to fill every sequence
  DType dtype = DType::f32;
  Device device = Device::cpu;
};

// A step is one extend() and then one attend() for each layer. Nothing here is recorded on a tape.
class KvCache {
 public:
  explicit KvCache(const KvCacheOptions& options);
  KvCache(KvCache&&) = default;
  KvCache& operator=(KvCache&&) = default;

  // Adds room for T `tokens` to each of B `sequences`. If there is none, it throws and changes nothing.
  void extend(const std::vector<int>& sequences, int tokens);
  // Of those tokens in their sequences: i32 [B, T], on the cache's device.
  const Tensor& positions() const { return positions_; }
  // Stores their k and v [B, T, Hkv, D], and returns the attention of q [B, T, Hq, D] over each whole
  // sequence. It is always causal, and takes the options' scale, window, softcap, ALiBi slopes and backend.
  Tensor attend(int layer, const Tensor& q, const Tensor& k, const Tensor& v, AttentionOptions options = {});

  // Makes `to` a copy of `from`. They share their pages until one of them writes to the last.
  void fork(int from, int to);
  // Keeps a sequence's first `length` tokens, or none, and frees the pages that no other has.
  void truncate(int sequence, int length);
  void release(int sequence) { truncate(sequence, 0); }

  int length(int sequence) const { return at(sequence).length; }
  int free_pages() const { return static_cast<int>(free_.size()); }
  const KvCacheOptions& options() const { return options_; }

 private:
  friend class detail::DecodingStep;

  struct Sequence {
    int length = 0;
    std::vector<int32_t> pages;
  };

  const Sequence& at(int sequence) const;
  void require_room(const std::vector<int>& sequences, int tokens) const;
  int32_t take_page();
  // The step's longest sequence, rounded up to a power of two, so that it rarely changes.
  int rounded_length() const;

  KvCacheOptions options_;
  int page_size_;
  Tensor pool_;  // [layers, 2, pages, Hkv, page size, D]
  std::vector<Sequence> sequences_;
  std::vector<int> users_;  // of each page
  std::vector<int32_t> free_;

  // Of the step: its sequences' lengths, and i32 [B, pages] that says where each has its pages.
  std::vector<int> lengths_;
  std::vector<int32_t> host_table_;
  Tensor block_table_, positions_;  // These keep their addresses while their shapes stay.
  bool is_replayable_ = false;      // The step's kernels would also be right for longer sequences.
};

}  // namespace ft
