// Dataset, a stream of tokens that is cut into batches for next-token prediction. In the names below, a
// "window" is one training sequence: `context` consecutive tokens of the stream.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

#include "flashtape/core/tensor.h"
#include "flashtape/train/data/token_file.h"

namespace ft {

// Both tensors are i32 [B, T], on the CPU. Each target is the token after its input, or -1 if there is none.
struct Batch {
  Tensor inputs, targets;
};

// Copies and parts of a Dataset share its tokens.
class Dataset {
 public:
  explicit Dataset(std::vector<int32_t> tokens);
  // Concatenates parts, without copying their tokens.
  static Dataset joined(std::vector<Dataset> parts);
  // Returns 2^30 random tokens, which are computed as they are read.
  static Dataset random(int vocab, uint64_t seed);
  // Concatenates token files. They are read on demand, so they may be larger than memory.
  static Dataset of_files(std::vector<TokenFile> shards);

  int64_t size() const { return end_ - begin_; }
  // Copies the tokens from number `first` on.
  void read(int64_t first, std::span<int32_t> out) const;
  // Returns the tokens [begin, end).
  Dataset part(int64_t begin, int64_t end) const;
  // Splits the tokens in two, with the last `fraction` of them in the second part.
  std::pair<Dataset, Dataset> split(double fraction) const;
  // A checksum of the size and of evenly spaced samples, to detect changed data without reading all of it.
  uint32_t fingerprint() const;

  // Returns `batch` sequences at random offsets, which depend only on the seed and the step.
  Batch random_batch(int batch, int context, uint64_t seed, int64_t step) const;
  // Returns `count` sequences, where sequence i starts at token start_of(i). Targets past the end are -1.
  Batch gather(int64_t count, int context, const std::function<int64_t(int64_t window)>& start_of) const;

  // The number of consecutive sequences that make every token except the first a target exactly once.
  int64_t window_count(int context) const;
  // Returns `count` of those sequences, starting at number `first` with a stride of `every`.
  Batch windows(int context, int64_t first, int64_t count, int64_t every = 1) const;

 private:
  using Read = std::function<void(int64_t first, std::span<int32_t> out)>;

  Dataset() = default;

  std::shared_ptr<const Read> read_;
  int64_t begin_ = 0, end_ = 0;
};

}  // namespace ft
