// Layers are plain structs: a constructor that adds their parameters under a name, and a call.
#pragma once

#include <string>

#include "flashtape/autograd/parameters.h"

namespace ft {

struct Linear {
  // The weight starts normal with the given deviation, and the bias at zero.
  Linear(Parameters& parameters, const std::string& name, int64_t in, int64_t out, bool with_bias = true,
         double deviation = 0.02);
  Var operator()(const Var& x) const;

  Var weight;  // [out, in]
  Var bias;    // [out], or undefined
};

struct LayerNorm {
  LayerNorm(Parameters& parameters, const std::string& name, int64_t width, bool with_bias = true);
  Var operator()(const Var& x) const;

  Var weight;
  Var bias;
};

}  // namespace ft
