// Layers are plain values: a constructor that adds their parameters under a name, and a call. Copies share
// the parameters. Weights start normal with the given deviation, and biases at zero. block.h has a
// transformer's layers.
#pragma once

#include <string>

#include "flashtape/autograd/parameters.h"
#include "flashtape/models/pass.h"
#include "flashtape/ops/rotary/rotary.h"

namespace ft {

struct Linear {
  Linear(Parameters& parameters, const std::string& name, int64_t in, int64_t out, bool with_bias = true,
         double deviation = 0.02);
  // x weight^T + bias + residual, or what `replacement` makes of them.
  Var operator()(const Var& x, const Var& residual = {}) const;
  // Only then may a layer use the weights in a fused op, instead of calling this one.
  bool is_plain() const { return !replacement; }

  Var weight;  // [out, in]
  Var bias;    // [out], or undefined
  // For an adapter, say. `base` is this layer with no replacement. The result must include the residual, if
  // that is defined.
  std::function<Var(const Linear& base, const Var& x, const Var& residual)> replacement{};
};

struct NormOptions {
  bool rms = false;  // RMS norm, which has no bias, instead of layer norm
  bool bias = true;
  double epsilon = 1e-5;
};

struct Norm {
  Norm(Parameters& parameters, const std::string& name, int64_t width, const NormOptions& options = {});
  Var operator()(const Var& x) const;

  NormOptions options;
  Var weight;
  Var bias;
};

// A vector for each of `count` tokens. It also serves as a language model's head, tied or on its own.
struct Embedding {
  Embedding(Parameters& parameters, const std::string& name, int64_t count, int64_t width,
            double deviation = 0.02);
  // i32 ids [...] to their rows times `scale`, [..., width].
  Var operator()(const Tensor& ids) const;
  // x [..., width] to each token's score, [..., count]. A `softcap` C makes each score z into C tanh(z / C).
  Var logits(const Var& x, double softcap = 0) const;
  // cross_entropy(logits(x), targets), without ever holding all of the logits.
  Var loss(const Var& x, const Tensor& targets, double softcap = 0) const;

  int64_t count;
  Var weight;  // [count, width], and then rows of zeros up to a size that multiplies fast
  double scale = 1;
};

enum class PositionKind : uint8_t {
  learned,  // a vector for each position, added to the embeddings
  rotary,   // RoPE: attention turns q and k by angles that grow with the position
  none,
};

struct PositionOptions {
  PositionKind kind = PositionKind::learned;
  int64_t context = 0, width = 0;  // of learned positions
  int64_t head_size = 0;           // these two, of rotary ones
  double theta = 10000;
  double deviation = 0.02;
  RopeScaling scaling{};
  double window_theta = 0;  // if not 0, layers that have a window take this base, with no scaling
};

// Tells a model where each token is.
struct Positions {
  Positions(Parameters& parameters, const std::string& name, const PositionOptions& options);
  // Takes the embeddings [B, T, C], at the pass's positions. Learned positions are added to them, and rotary
  // ones are left in the pass for its Attention layers.
  Var operator()(const Var& x, Pass& pass) const;

  PositionOptions options;
  Var weight;  // [context, width], if they are learned
};

}  // namespace ft
