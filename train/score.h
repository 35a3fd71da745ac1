#pragma once

#include "flashtape/models/chat/example.h"
#include "flashtape/models/model.h"

namespace ft {

// The log-probability of each scored token of an example, in order. An example that is longer than the
// context is read in consecutive windows, as evaluate() reads a text. A context of 0 is the model's own.
std::vector<double> log_probabilities(const LanguageModel& model, const TokenExample& example,
                                      int context = 0);

}  // namespace ft
