// Scores the tokens of one example, as for a multiple-choice test.
#pragma once

#include "flashtape/models/chat/example.h"
#include "flashtape/models/model.h"

namespace ft {

// Returns the log-probability of each scored token of an example, in order. An example that is longer than
// `context` is cut into consecutive sequences, as evaluate() cuts a text. A context of 0 means the model's
// own.
std::vector<double> log_probabilities(const LanguageModel& model, const TokenExample& example,
                                      int context = 0);

}  // namespace ft
