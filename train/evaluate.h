// Measures a model's mean loss over a dataset.
#pragma once

#include "flashtape/core/parallel/group.h"
#include "flashtape/train/data/batch_source.h"

namespace ft {

struct Evaluation {
  double loss = 0;
  int64_t tokens = 0;  // the number of terms in the mean: for a language model, the scored tokens
  double done = 0;     // the fraction of the requested rows that has been evaluated
  // The loss in bits per byte of text, which is comparable across tokenizers. It is set only if
  // EvaluateOptions::token_bytes is.
  std::optional<double> bits_per_byte{};
  std::map<std::string, double> metrics{};  // the means of what the loss gave Pass::metric
};

struct EvaluateOptions {
  int batch = 16;
  int context = 0;  // the sequence length; 0 means a language model's own context
  // Evaluates at most this many rows, spread evenly over the data.
  std::optional<int64_t> most_windows{};
  std::function<bool(const Evaluation&)> on_progress{};  // called after each batch; false stops early
  Group group{};                                         // the ranks that divide the batches among them
  std::optional<Backend> attention{};
  std::vector<int> token_bytes{};  // for a language model: Tokenizer::byte_counts()
};

// Returns the mean loss, without dropout, over a text cut into consecutive sequences, or over examples.
// Throws if the whole data has nothing to score. If only a subset was evaluated and it has nothing to score,
// the result's `tokens` is 0.
Evaluation evaluate(const Model& model, const BatchSource& data, const EvaluateOptions& options = {});

namespace detail {
// Returns `context`, or if that is 0, a language model's own context.
int context_for(const Model& model, int context);
}  // namespace detail

}  // namespace ft
