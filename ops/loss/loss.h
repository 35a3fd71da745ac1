// Losses are in f32 (f64 for f64 inputs).
#pragma once

#include <optional>

#include "flashtape/autograd/var.h"

namespace ft {

// The mean of -log softmax(logits)[target], for logits [..., C] and i32 targets [...]. Negative targets are
// left out of the mean, which is 0 if all are. With `classes`, the columns from there on are padding: they
// are not scored and get no gradient.
Var cross_entropy(const Var& logits, const Tensor& targets, std::optional<int64_t> classes = {});

// The same terms before their mean, shaped like the targets. A negative target gives 0.
Var cross_entropy_per_token(const Var& logits, const Tensor& targets, std::optional<int64_t> classes = {});

// cross_entropy(linear(x, weight), ...), a chunk of rows at a time, so that the logits never exist whole. On
// a tape, each chunk's gradients are taken while its logits are at hand, and saved instead of x. With a
// `softcap` C from above 0 to 30, each logit z first becomes C tanh(z / C).
Var linear_cross_entropy(const Var& x, const Var& weight, const Tensor& targets,
                         std::optional<int64_t> classes = {}, double softcap = 0);

// The mean of (prediction - target)^2.
Var mean_squared_error(const Var& prediction, const Var& target);

}  // namespace ft
