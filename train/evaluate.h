#pragma once

#include "flashtape/ops/parallel/group.h"
#include "flashtape/train/data/batch_source.h"

namespace ft {

struct Evaluation {
  double loss = 0;
  int64_t tokens = 0;  // that were predicted; for other models, the terms of the mean
  double done = 0;     // the share of the rows that this covers
  // The same loss for each byte of the text, which does not depend on the tokenizer. It needs token_bytes.
  std::optional<double> bits_per_byte{};
};

struct EvaluateOptions {
  int batch = 16;
  int context = 0;                                       // 0 is a language model's own
  std::optional<int64_t> most_windows{};                 // or rows; then they are spread evenly over the data
  std::function<bool(const Evaluation&)> on_progress{};  // returning false ends the evaluation there
  std::optional<int32_t> document_start{};
  Group group{};  // whose ranks take turns at the batches
  std::optional<Backend> attention{};
  std::vector<int> token_bytes{};  // for a language model: Tokenizer::byte_counts()
};

// The mean loss, without dropout, over a text's consecutive windows or over examples. If a part of the data
// has nothing to score, the result has no tokens; if all of it has nothing, that is an error.
Evaluation evaluate(const Model& model, const BatchSource& data, const EvaluateOptions& options = {});

namespace detail {
// The context that was asked for, or for 0, a language model's own.
int context_for(const Model& model, int context);
}  // namespace detail

}  // namespace ft
