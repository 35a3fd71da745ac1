#include "flashtape/ops/dropout/dropout.h"

#include "flashtape/autograd/tape.h"
#include "flashtape/ops/dropout/formulas.h"

namespace ft {

using namespace detail;

Var dropout(const Var& x, double probability) {
  require_floating("dropout", x.value());
  require(0 <= probability && probability < 1, "dropout: the probability must be in [0, 1), got ",
          probability);
  if (probability == 0) return x;
  const auto threshold = static_cast<uint32_t>(std::min(65535L, std::lround(probability * 65536)));
  const auto drop = [threshold, stream = random::next_stream(x.device())](const Tensor& tensor) {
    const Tensor in = dense(tensor);
    Tensor out = Tensor::like(in);
    dispatch_floating(in.dtype(), [&]<class T>() {
      const DropElements<T> formula{stream, threshold, in.numel(), in.data<T>(), out.mutable_data<T>()};
      run_as<T>(in.device(), Each<DropElements<T>>{ceil_div(in.numel(), 8), formula});
    });
    return out;
  };
  return record("dropout", {x}, drop(x.value()), {},
                [drop](Backward& pass) { pass.add_grad(0, drop(pass.output_grad())); });
}

}  // namespace ft
