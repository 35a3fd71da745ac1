#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "flashtape/core/tensor.h"
#include "flashtape/train/data/token_file.h"

namespace ft {

// i32 [B, T], on the CPU. Each target is the token after its input, or -1 where there is none.
struct Batch {
  Tensor inputs, targets;
};

// A run of tokens, cut into batches. Copies and parts share the tokens.
class Dataset {
 public:
  explicit Dataset(std::vector<int32_t> tokens);
  // The shards one after another. They may be larger than memory.
  static Dataset mapped(std::vector<TokenFile> shards);

  int64_t size() const { return end_ - begin_; }
  // The tokens from `begin` to `end`.
  Dataset part(int64_t begin, int64_t end) const;
  // The first part, and the last `fraction`.
  std::pair<Dataset, Dataset> split(double fraction) const;
  // Of the size and of tokens from all over, to notice that data has changed without reading all of it.
  uint32_t fingerprint() const;

  // Windows at random places, which depend only on the seed and the step.
  Batch random_batch(int batch, int context, uint64_t seed, int64_t step) const;
  // Window number i starts at token start_of(i). Targets past the end are -1.
  Batch gather(int64_t count, int context, const std::function<int64_t(int64_t window)>& start_of) const;

  // Consecutive windows make every token but the first a target once.
  int64_t window_count(int context) const;
  // `count` of them: window `first`, and then every `every`-th.
  Batch windows(int context, int64_t first, int64_t count, int64_t every = 1) const;

 private:
  using Read = std::function<void(int64_t first, std::span<int32_t> out)>;

  Dataset() = default;

  std::shared_ptr<const Read> read_;
  int64_t begin_ = 0, end_ = 0;
};

}  // namespace ft
