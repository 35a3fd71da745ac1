// Cross-entropy and mean squared error. Losses are returned in f32 (f64 for f64 inputs).
#pragma once

#include <optional>

#include "flashtape/autograd/var.h"

namespace ft {

// The mean of -log softmax(logits)[target], for logits [..., C] and i32 targets [...]. Negative targets are
// ignored, and the loss is 0 if all are negative. If `classes` is given, the columns from `classes` on are
// padding: they are left out of the softmax and get no gradient.
Var cross_entropy(const Var& logits, const Tensor& targets, std::optional<int64_t> classes = {});

// The cross-entropy of each target, shaped like the targets. A negative target gives 0.
Var cross_entropy_per_token(const Var& logits, const Tensor& targets, std::optional<int64_t> classes = {});

// Computes cross_entropy(linear(x, weight), ...) a chunk of rows at a time, so that the full logits are never
// in memory. On a tape, it computes each chunk's gradients while that chunk's logits exist, and saves them
// instead of x. A `softcap` C in (0, 30] first turns each logit z into C tanh(z / C).
Var linear_cross_entropy(const Var& x, const Var& weight, const Tensor& targets,
                         std::optional<int64_t> classes = {}, double softcap = 0);

// Returns log softmax(linear(x, weight))[target] for each row of x, shaped like the targets. A negative
// target gives 0. It works in chunks too, and takes the same `classes` and `softcap`. If the weight trains,
// it saves x, and backward computes each chunk's logits again. Otherwise it saves each row's gradient, as
// linear_cross_entropy does.
Var linear_log_probabilities(const Var& x, const Var& weight, const Tensor& targets,
                             std::optional<int64_t> classes = {}, double softcap = 0);

// The mean of (prediction - target)^2. Saves both.
Var mean_squared_error(const Var& prediction, const Var& target);

// Returns x, and makes backward treat `penalty`, a scalar, as a term of the loss whenever it passes through
// the result. So a layer can have a loss of its own, also within a checkpoint, and no model has to collect
// it. The loss's value does not include it. To weight both alike, as for a micro-batch, give the weight to
// backward as the loss's gradient, as the trainer does.
Var with_penalty(const Var& x, const Var& penalty);

}  // namespace ft
