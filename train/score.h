// The log-probabilities that a language model gives the scored tokens of examples.
#pragma once

#include <span>

#include "flashtape/models/chat/example.h"
#include "flashtape/models/model.h"

namespace ft {

// Returns the log-probability of each scored token of an example, in order. An example that is longer than
// `context` is cut into consecutive sequences, as evaluate() cuts a text. A context of 0 means the model's
// own.
std::vector<double> log_probabilities(const LanguageModel& model, const TokenExample& example,
                                      int context = 0);

// Examples that are packed for one pass, with gradients. Neighbours that start alike up to their first scored
// tokens, such as replies to one prompt, share that start: it is read once, and each goes on as a branch that
// sees no other branch.
class ExampleBatch {
 public:
  // The most tokens that a start and its branches can have in this model. That is its context or its shortest
  // sliding window, or 0 if it measures distances in another way than by positions. This runs the model once.
  static int shareable_length(const LanguageModel& model);

  // Each example needs a scored token, and must fit the model's context. A `shareable` of 0 shares nothing.
  ExampleBatch(const LanguageModel& model, std::span<const TokenExample> examples, int shareable);

  // These take the same model, or another on its device with as long a context. The first returns a value for
  // each scored token, example after example, and the second their sum for each example.
  Var log_probabilities(const LanguageModel& model, const Pass& pass = {}) const;
  Var totals(const LanguageModel& model, const Pass& pass = {}) const;
  int64_t tokens() const { return inputs_.numel(); }  // that a pass reads

 private:
  int64_t examples_;
  Tensor inputs_, positions_;           // [B, T]
  std::optional<Sequences> sequences_;  // unless there is just one example
  Pattern pattern_;                     // if any start is shared
  Tensor places_, targets_;             // of the scored tokens in the inputs, and then of padding
  Tensor example_of_token_;
};

}  // namespace ft
