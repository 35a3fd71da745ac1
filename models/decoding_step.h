// The step of generation that is repeated: one new token for each text, with the rest in the KV cache.
#pragma once

#include <span>

#include "flashtape/autograd/replay.h"
#include "flashtape/models/model.h"

namespace ft::detail {

// The step's kernels are so short that launching them takes longer than running them. So on the GPU its
// inputs and its result stay at the same addresses, and it is replayed as a CUDA graph. That is recorded anew
// when the longest text has doubled, or when the number of texts passes one of the sizes that it is padded
// to.
class DecodingStep {
 public:
  struct Text {
    int sequence;  // of the cache, which has all of the text but its last token
    std::span<const int32_t> ids;
  };

  explicit DecodingStep(const LanguageModel& model) : model_(model) {}

  // The last hidden states [B, 1, C] of the texts, and then of any padding. The next call overwrites them.
  const Tensor& run(KvCache& cache, std::span<const Text> texts, bool graph);
  // Pass::with_cache, for a pass that also shows whether the model looks at earlier ids. Steps give it those
  // only if it does.
  Pass pass_with(KvCache& cache, const Tensor& preceding);

 private:
  const LanguageModel& model_;
  bool needs_history_ = false, is_replayable_ = true;
  Tensor ids_;  // [B, N]. Each row ends with its text's last token, or with all of the text.
  Tensor hidden_;
  int length_ = 0;  // the rounded length that the graph is for
  Replay replay_;
};

}  // namespace ft::detail
