// The step of generation that is repeated: one new token for each text, with the rest in the KV cache.
#pragma once

#include "flashtape/autograd/replay.h"
#include "flashtape/models/model.h"

namespace ft::detail {

// The step's kernels are so short that launching them takes longer than running them. So on the GPU its
// inputs and its result stay at the same addresses, and it is replayed as a CUDA graph. That is recorded anew
// when the number of texts changes, or when the longest has doubled.
class DecodingStep {
 public:
  DecodingStep(const LanguageModel& model, bool graph) : model_(model), graph_(graph) {}

  // The logits [B, vocab] that follow the chosen texts. The cache has each of those, as the sequence of the
  // same number, but for its last token. The next call overwrites the result.
  const Tensor& run(KvCache& cache, const std::vector<std::vector<int32_t>>& texts,
                    const std::vector<int>& chosen);

 private:
  const LanguageModel& model_;
  bool graph_;
  Tensor ids_;  // [B, N]. Each row ends with its text, for a model that looks at earlier ids.
  Tensor logits_;
  Replay replay_;
};

}  // namespace ft::detail
