#include "flashtape/ops/matmul/cpu_tile.h"
#include "flashtape/ops/matmul/gemm.h"

namespace ft::detail {
namespace {

using namespace cpu;

constexpr int kLanes = kWidth<float>;
// A tile of sums is these rows of a by these columns of b. They fill half of the registers.
constexpr int kTileRows = kBlockRows / 2, kTileColumns = 4;
constexpr size_t kPrefetchBytes = 2048;

// Adds the two halves of the vector until one lane is left.
template <int kHalf = kLanes / 2, size_t... J>
[[gnu::always_inline]] inline float sum_of_lanes(Vector<float> x, std::index_sequence<J...> lanes) {
  x += __builtin_shufflevector(x, x, (J ^ kHalf)...);
  if constexpr (kHalf > 1) return sum_of_lanes<kHalf / 2>(x, lanes);
  return x[0];
}

template <class T>
struct Operands {
  const float* a;
  const T *b, *bias, *residual;
  T* c;
  int64_t m, n, k, b_stride;
  float scale;

  void put(int64_t i, int64_t j, Vector<float> sums) const {
    float sum = sum_of_lanes(sums, std::make_index_sequence<kLanes>());
    for (int64_t at = k - k % kLanes; at < k; ++at) sum += a[i * k + at] * widen(b[j * b_stride + at]);
    sum *= scale;
    if (residual != nullptr) sum += widen(residual[i * n + j]);
    if (bias != nullptr) sum += widen(bias[j]);
    c[i * n + j] = narrow<T>(sum);
  }

  // Every row of c from `i` on, in kColumns columns: `j`, and others `gap` apart. The first tile brings those
  // columns of b into the cache for the tiles below it.
  template <int kRows, int kColumns>
  void multiply(int64_t i, int64_t j, int64_t gap) const {
    for (; i + kRows <= m; i += kRows) {
      Vector<float> sums[kRows][kColumns] = {};
      for (int64_t at = 0; at + kLanes <= k; at += kLanes) {
#pragma GCC unroll 4
        for (int column = 0; column < kColumns; ++column) {
          const T* from = b + (j + column * gap) * b_stride + at;
          __builtin_prefetch(from + kPrefetchBytes / sizeof(T));
          const Vector<float> weights = load_vector(from);
#pragma GCC unroll 4
          for (int row = 0; row < kRows; ++row)
            sums[row][column] += load_vector(a + (i + row) * k + at) * weights;
        }
      }
#pragma GCC unroll 4
      for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
        for (int column = 0; column < kColumns; ++column) put(i + row, j + column * gap, sums[row][column]);
      }
    }
    if constexpr (kRows > 1) multiply<1, kColumns>(i, j, gap);
  }
};

template <class T>
void multiply_few_rows(const FewRowsProduct& p) {
  const auto data = [](const Tensor& x) { return x.defined() ? x.data<T>() : nullptr; };
  const Operands<T> operands{p.a.data<float>(),     data(p.b),  data(p.bias), data(p.residual),
                             p.c.mutable_data<T>(), p.a.dim(0), p.b.dim(1),   p.a.dim(1),
                             p.b.strides()[1],      p.scale};
  const int64_t tiles = operands.n / kTileColumns;
  // A thread reads its share of b as several long streams, which memory serves faster than one.
  parallel_for(tiles, kTileColumns * operands.k, [&](int64_t begin, int64_t end) {
    const Operands<T> local = operands;  // a copy that no store can alias
    const int64_t gap = end - begin, first = begin * kTileColumns;
    for (int64_t j = first; j < first + gap; ++j) local.template multiply<kTileRows, kTileColumns>(0, j, gap);
  });
  for (int64_t j = tiles * kTileColumns; j < operands.n; ++j) operands.template multiply<1, 1>(0, j, 0);
}

}  // namespace

void FewRowsProduct::cpu() const {
  dispatch_floating(b.dtype(), [&]<class T>() {
    if constexpr (!std::is_same_v<T, double>) multiply_few_rows<T>(*this);
  });
}

}  // namespace ft::detail
