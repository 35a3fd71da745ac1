// Each thread runs Eigen's single-threaded product on its own tiles of c, so results repeat exactly.
#define EIGEN_DONT_PARALLELIZE
// Packing buffers up to this size come from the stack instead of malloc.
#define EIGEN_STACK_ALLOCATION_LIMIT (1 << 20)
// A program may use Eigen too, built for other instructions: the linker must not merge the two.
#define Eigen FlashtapeEigen
#include <Eigen/Core>

#include "flashtape/ops/matmul/gemm.h"

namespace ft::detail {
namespace {

template <class T, int kOrder>
using Matrix = Eigen::Map<Eigen::Matrix<T, Eigen::Dynamic, Eigen::Dynamic, kOrder>, 0, Eigen::OuterStride<>>;

// Calls f with the operand as an Eigen matrix of its storage order.
template <class T, class F>
void with_matrix(T* data, int64_t rows, int64_t columns, Gemm::Layout layout, const F& f) {
  const Eigen::OuterStride<> stride(layout.leading);
  layout.transposed ? f(Matrix<T, Eigen::ColMajor>(data, rows, columns, stride))
                    : f(Matrix<T, Eigen::RowMajor>(data, rows, columns, stride));
}

// How many ways to cut m and n, so that there are `parts` tiles and they are nearly square.
std::pair<int64_t, int64_t> cuts(int64_t m, int64_t n, int64_t parts) {
  int64_t down = 1;
  for (int64_t d = 2; d <= parts; ++d) {
    if (parts % d == 0 && m / d + n * d / parts <= m / down + n * down / parts) down = d;
  }
  return {down, parts / down};
}

template <class T>
void multiply(const Gemm& g) {
  const auto [down, across] = cuts(g.m, g.n, ceil_div<int64_t>(thread_count(), g.batch.count));
  const int64_t height = round_up(ceil_div(g.m, down), 4);
  const int64_t width = round_up(ceil_div(g.n, across), 8);
  const int64_t tile_rows = ceil_div(g.m, height);
  const int64_t tile_columns = ceil_div(g.n, width);
  parallel_for(
      g.batch.count * tile_rows * tile_columns, height * width * g.k / 16, [&](int64_t begin, int64_t end) {
        for (int64_t task = begin; task < end; ++task) {
          const int64_t column = task % tile_columns * width;
          const int64_t row = task / tile_columns % tile_rows * height;
          const int64_t rows = std::min(height, g.m - row);
          const int64_t columns = std::min(width, g.n - column);
          int64_t at[3];
          g.batch.locate(task / tile_columns / tile_rows, at);
          const auto data = [&](int operand) { return static_cast<T*>(g.batch.data[operand]) + at[operand]; };

          Matrix<T, Eigen::RowMajor> c(data(0) + row * g.n + column, rows, columns,
                                       Eigen::OuterStride<>(g.n));
          if (g.residual != nullptr) {
            c = decltype(c)(static_cast<T*>(const_cast<void*>(g.residual)) + row * g.n + column, rows,
                            columns, Eigen::OuterStride<>(g.n));
          } else if (!g.accumulate) {
            c.setZero();
          }
          if (g.bias != nullptr)
            c.rowwise() += Eigen::RowVectorX<T>::Map(static_cast<const T*>(g.bias) + column, columns);
          with_matrix(data(1) + row * (g.a.transposed ? 1 : g.a.leading), rows, g.k, g.a, [&](const auto& a) {
            with_matrix(data(2) + column * (g.b.transposed ? g.b.leading : 1), g.k, columns, g.b,
                        [&](const auto& b) { c.noalias() += static_cast<T>(g.scale) * a * b; });
          });
        }
      });
}

}  // namespace

void Gemm::cpu() const { in == DType::f64 ? multiply<double>(*this) : multiply<float>(*this); }

}  // namespace ft::detail
