// Running sums.
#include "flashtape/autograd/tape.h"
#include "flashtape/ops/reduce/formulas.h"
#include "flashtape/ops/reduce/reduce.h"

namespace ft {

using namespace detail;

namespace {

constexpr int64_t kColumnsAtOnce = 1024;

template <class T>
void scan_columns(const T* x, T* y, int64_t length, int64_t step, int columns) {
  using Total = std::conditional_t<std::is_integral_v<T>, uint32_t, double>;
  if (columns == 1) {
    Total total = 0;
    for (int64_t i = 0; i < length; ++i) y[i * step] = narrow<T>(total += widen(x[i * step]));
    return;
  }
  Total totals[kColumnsAtOnce];
  std::fill_n(totals, columns, 0);
  for (int64_t i = 0; i < length; ++i) {
#pragma omp simd
    for (int j = 0; j < columns; ++j) y[i * step + j] = narrow<T>(totals[j] += widen(x[i * step + j]));
  }
}

// Where there are too few sums to fill the GPU, the totals of their parts are scanned first.
Tensor running_sums(const Tensor& given, int dim, bool reversed) {
  const int axis = given.shape().axis(dim);
  const int64_t outer = given.shape().numel(0, axis), length = given.dim(axis),
                inner = given.shape().numel(axis + 1);
  const Tensor x = given.contiguous().reshape({outer, length, inner});
  if (x.numel() == 0) return Tensor::like(given);
  const int64_t run = inner == 1 ? 2048 : 64, threads = outer * (inner == 1 ? 32 : inner);
  Scan kernel{x, Tensor::like(x), reversed, length, {}};
  if (x.device() == Device::cuda && length > (threads < 1 << 16 ? 2 : 64) * run) {
    const int64_t earlier = (length - 1) / run, first = reversed ? length - earlier * run : 0;
    const Tensor parts = x.slice(1, first, first + earlier * run).reshape({outer, earlier, run, inner});
    const Tensor totals =
        Tensor::empty(parts.shape().with(2, 1), is_floating(x.dtype()) ? DType::f32 : x.dtype(), x.device());
    reduce_into({totals}, parts.shape(), kIdentity, parts);
    kernel.run = run, kernel.carries = running_sums(totals, 1, reversed);
  }
  detail::run(x.device(), kernel);
  return kernel.y.reshape(given.shape());
}

}  // namespace

void Scan::cpu() const {
  const int64_t length = x.dim(1), inner = x.dim(2), blocks = ceil_div(inner, kColumnsAtOnce);
  dispatch(x.dtype(), [&]<class T>() {
    const T* from = x.data<T>();
    T* to = y.mutable_data<T>();
    parallel_for(x.dim(0) * blocks, length * inner / blocks, [&](int64_t begin, int64_t end) {
      for (int64_t turn = begin; turn < end; ++turn) {
        const int64_t task = reversed ? begin + end - 1 - turn : turn;  // Memory is read in one direction.
        const int64_t column = task % blocks * kColumnsAtOnce;
        const int64_t at = (task / blocks * length + (reversed ? length - 1 : 0)) * inner + column;
        scan_columns(from + at, to + at, length, reversed ? -inner : inner,
                     static_cast<int>(std::min(kColumnsAtOnce, inner - column)));
      }
    });
  });
}

Var cumsum(const Var& x, int dim) {
  const Tensor values = x.dtype() == DType::boolean ? x.value().to(DType::i32) : x.value();
  return record("cumsum", {x}, running_sums(values, dim, false), {},
                [dim](Backward& pass) { pass.add_grad(0, running_sums(pass.output_grad(), dim, true)); });
}

}  // namespace ft
