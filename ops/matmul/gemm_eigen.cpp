// The CPU's products by Eigen: in f64, and on processors that our register tile is not tuned for. Each thread
// multiplies its own rows, so results repeat exactly. Eigen's packing buffers, of about a cache's size, are
// outside the ledger.
#define EIGEN_DONT_PARALLELIZE
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns about its own AVX-512 intrinsics
#endif
#include <Eigen/Core>

#include "flashtape/ops/matmul/cpu_tile.h"
#include "flashtape/ops/matmul/gemm.h"

namespace ft::detail {
namespace {

template <class R, int kOrder>
using Matrix = Eigen::Matrix<R, Eigen::Dynamic, Eigen::Dynamic, kOrder>;

// Calls use(matrix) with a view of an operand, whose type says its storage order.
template <class R, class Use>
void with_view(const R* data, Gemm::Layout layout, int64_t rows, int64_t columns, const Use& use) {
  using Stride = Eigen::OuterStride<>;
  if (layout.transposed) {
    use(Eigen::Map<const Matrix<R, Eigen::ColMajor>, Eigen::Unaligned, Stride>(data, rows, columns,
                                                                               Stride(layout.leading)));
  } else {
    use(Eigen::Map<const Matrix<R, Eigen::RowMajor>, Eigen::Unaligned, Stride>(data, rows, columns,
                                                                               Stride(layout.leading)));
  }
}

// `count` rows of one of the batch's products, from row `first` on.
template <class R>
void multiply_row_range(const Gemm& g, int64_t product, int64_t first, int64_t count) {
  using Rows = Matrix<R, Eigen::RowMajor>;
  int64_t at[3];
  g.batch.locate(product, at);
  const auto data = [&](int operand) { return static_cast<R*>(g.batch.data[operand]) + at[operand]; };
  Eigen::Map<Rows> c(data(0) + first * g.n, count, g.n);
  if (!g.accumulate) c.setZero();
  with_view(data(1) + first * (g.a.transposed ? 1 : g.a.leading), g.a, count, g.k, [&](const auto& a) {
    with_view(data(2), g.b, g.k, g.n, [&](const auto& b) { c.noalias() += static_cast<R>(g.scale) * a * b; });
  });
  if (g.residual != nullptr)
    c += Eigen::Map<const Rows>(static_cast<const R*>(g.residual) + at[0] + first * g.n, count, g.n);
  if (g.bias != nullptr)
    c.rowwise() += Eigen::Map<const Eigen::RowVectorX<R>>(static_cast<const R*>(g.bias), g.n);
}

template <class R>
void multiply_in_parts(const Gemm& g) {
  const int64_t height = ceil_div(g.m, ceil_div<int64_t>(thread_count(), g.batch.count())),
                parts = ceil_div(g.m, height);
  parallel_for(g.batch.count() * parts, height * g.n * g.k / 16 + 1, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) {
      const int64_t first = task % parts * height;
      multiply_row_range<R>(g, task / parts, first, std::min(height, g.m - first));
    }
  });
}

}  // namespace

void multiply_with_eigen(const Gemm& g) {
  if constexpr (!cpu::kTileIsTuned) {
    if (g.in == DType::f32) multiply_in_parts<float>(g);
  }
  if (g.in == DType::f64) multiply_in_parts<double>(g);
  if (g.gelu != nullptr) g.gelu_pass();
}

}  // namespace ft::detail
