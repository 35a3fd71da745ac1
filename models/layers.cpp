#include "flashtape/models/layers.h"

#include "flashtape/core/random.h"
#include "flashtape/ops/matmul/matmul.h"
#include "flashtape/ops/norm/norm.h"

namespace ft {

Linear::Linear(Parameters& parameters, const std::string& name, int64_t in, int64_t out, bool with_bias,
               double deviation)
    : weight(parameters.add(name + ".weight",
                            random::normal({out, in}, deviation, DType::f32, parameters.device()),
                            Parameters::Kind::linear)),
      bias(with_bias ? parameters.add(name + ".bias", Tensor::zeros({out})) : Var()) {}

Var Linear::operator()(const Var& x, const Var& residual) const { return linear(x, weight, bias, residual); }

Norm::Norm(Parameters& parameters, const std::string& name, int64_t width, const NormOptions& options)
    : options(options),
      weight(parameters.add(name + ".weight", Tensor::full({width}, 1))),
      bias(options.bias && !options.rms ? parameters.add(name + ".bias", Tensor::zeros({width})) : Var()) {}

Var Norm::operator()(const Var& x) const {
  return options.rms ? rms_norm(x, weight, options.epsilon) : layer_norm(x, weight, bias, options.epsilon);
}

}  // namespace ft
