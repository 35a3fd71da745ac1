#include "flashtape/ops/dropout/dropout.h"

#include <array>
#include <bit>

#include "flashtape/autograd/tape.h"
#include "flashtape/core/host_values.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/dropout/formulas.h"

namespace ft {

using namespace detail;

namespace {

// The CPU draws for many groups at a time, so that both the generator and the elements fill vectors.
template <class T>
struct Dropout : Each<DropElements<T>> {
  void cpu() const {
    constexpr int kGroups = 128, kElements = 8 * kGroups;
    parallel_for(ceil_div(this->count, kGroups), kElements, [this](int64_t begin, int64_t end) {
      const DropElements<T> f = this->formula;
      const Philox philox(f.stream);
      const Real<T> factor = f.scale();
      for (int64_t block = begin; block < end; ++block) {
        uint32_t words[4 * kGroups];
        for (int group = 0; group < kGroups; ++group) {
          const Bits bits = philox(f.first_group + block * kGroups + group);
          for (int w = 0; w < 4; ++w) words[4 * group + w] = bits.word[w];
        }
        static_assert(std::endian::native == std::endian::little);
        const auto draws = std::bit_cast<std::array<uint16_t, kElements>>(words);
        const int64_t at = block * kElements, count = std::min<int64_t>(kElements, f.count - at);
#pragma omp simd
        for (int64_t j = 0; j < count; ++j)
          f.y[at + j] =
              f.after(draws[j], factor, f.x[at + j], f.residual != nullptr ? f.residual[at + j] : T{});
      }
    });
  }
};

}  // namespace

Var dropout(const Var& x, double probability, const Var& residual) {
  note_host_values(probability);
  require_floating("dropout", x.value());
  require(0 <= probability && probability < 1, "dropout: the probability must be in [0, 1), got ",
          probability);
  if (residual.defined()) {
    require_alike("dropout", x.value(), residual.value());
    require(residual.shape() == x.shape(), "dropout: the residual is ", residual.shape(), ", but x is ",
            x.shape());
  }
  if (probability == 0) return residual.defined() ? x + residual : x;
  const auto threshold = static_cast<uint32_t>(std::min(65535L, std::lround(probability * 65536)));
  const int64_t first_group = ceil_div(random::state().first_sequence * x.shape().numel(1), 8) +
                              (int64_t{random::state().variant} << 48);
  const auto drop = [threshold, first_group, stream = random::next_stream(x.device())](const Tensor& tensor,
                                                                                       const Tensor& added) {
    const Tensor in = dense(tensor);
    Tensor out = Tensor::like(in);
    dispatch_floating(in.dtype(), [&]<class T>() {
      const DropElements<T> formula{stream,
                                    threshold,
                                    first_group,
                                    in.numel(),
                                    in.data<T>(),
                                    added.defined() ? added.data<T>() : nullptr,
                                    out.mutable_data<T>()};
      run_as<T>(in.device(), Dropout<T>{{ceil_div(in.numel(), 8), formula}});
    });
    return out;
  };
  const Tensor y = drop(x.value(), residual.defined() ? dense(residual.value()) : Tensor());
  return record("dropout", {x, residual}, y, {}, [drop](Backward& pass) {
    if (pass.needs_grad(0)) pass.add_grad(0, drop(pass.output_grad(), {}));
    pass.add_grad(1, pass.output_grad());
  });
}

}  // namespace ft
