// The basic layers: Linear, Norm, Embedding and Positions. block.h has a transformer's layers. A layer is a
// plain value whose constructor adds its parameters under a name, and its copies share those parameters.
// Initial weights are normal with the standard deviation `deviation`. Biases start at 0, and norms' weights
// at 1.
#pragma once

#include <string>

#include "flashtape/autograd/parameters.h"
#include "flashtape/models/pass.h"
#include "flashtape/ops/rotary/rotary.h"

namespace ft {

struct Linear {
  Linear(Parameters& parameters, const std::string& name, int64_t in, int64_t out, bool with_bias = true,
         double deviation = 0.02);
  // Returns x weight^T + bias + residual, or calls `replacement` if there is one.
  Var operator()(const Var& x, const Var& residual = {}) const;
  // True if there is no replacement. Only then may a caller pass the weights to a fused op directly.
  bool is_plain() const { return !replacement; }

  Var weight;  // [out, in]
  Var bias;    // [out], or undefined
  // Overrides what the layer computes, as a LoRA adapter does. `base` is this layer without the replacement.
  // The result must include the residual, if that is defined.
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

// A table with a vector for each of `count` tokens. It also serves as a language model's output head, tied or
// untied.
struct Embedding {
  Embedding(Parameters& parameters, const std::string& name, int64_t count, int64_t width,
            double deviation = 0.02);
  // Maps i32 ids [...] to their rows times `scale`, [..., width].
  Var operator()(const Tensor& ids) const;
  // Maps x [..., width] to logits [..., count]. A `softcap` C turns each logit z into C tanh(z / C).
  Var logits(const Var& x, double softcap = 0) const;
  // cross_entropy(logits(x), targets), without ever holding all of the logits. Give it Pass::sample, so that
  // the model can train with sampled softmax.
  Var loss(const Var& x, const Tensor& targets, double softcap = 0,
           const std::optional<ClassSample>& sample = {}) const;
  // The log-probability of each target under logits(x), likewise. A negative target gives 0.
  Var log_probabilities(const Var& x, const Tensor& targets, double softcap = 0) const;
  // Makes room for more tokens, whose rows are zero.
  void grow(const Parameters& parameters, int64_t new_count);

  int64_t count;
  Var weight;  // [count + padding, width]: rows of zeros pad it to a size that is fast to multiply
  double scale = 1;
};

enum class PositionKind : uint8_t {
  learned,  // a vector for each position, added to the embeddings
  rotary,   // RoPE: attention rotates q and k by angles that grow with the position
  none,
};

struct PositionOptions {
  PositionKind kind = PositionKind::learned;
  int64_t context = 0, width = 0;  // the shape of the table of learned positions
  int64_t head_size = 0;           // for RoPE
  double theta = 10000;            // RoPE's base
  double deviation = 0.02;
  RopeScaling scaling{};
  double window_theta = 0;  // if not 0, the RoPE base of sliding-window layers, with no scaling
};

// A model's position encoding.
struct Positions {
  Positions(Parameters& parameters, const std::string& name, const PositionOptions& options);
  // Applies the pass's positions to the embeddings x [B, T, C]. Learned positions are added to x. For RoPE, x
  // is returned unchanged, and the table is stored in the pass for the Attention layers.
  Var operator()(const Var& x, Pass& pass) const;

  PositionOptions options;
  Var weight;  // [context, width]; defined only for learned positions
};

namespace detail {
Tensor initial_weights(const Parameters& parameters, const Shape& shape, double deviation);
// The name that a layer was given, from its weight's: "block0.qkv" for "block0.qkv.weight".
std::string layer_name_of(const Var& weight);
}  // namespace detail

}  // namespace ft
