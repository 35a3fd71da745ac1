// Layers are plain structs: a constructor that adds their parameters under a name, and a call.
#pragma once

#include <string>

#include "flashtape/autograd/parameters.h"

namespace ft {

struct Linear {
  // The weight starts normal with the given deviation, and the bias at zero.
  Linear(Parameters& parameters, const std::string& name, int64_t in, int64_t out, bool with_bias = true,
         double deviation = 0.02);
  Var operator()(const Var& x, const Var& residual = {}) const;

  Var weight;  // [out, in]
  Var bias;    // [out], or undefined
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

}  // namespace ft
