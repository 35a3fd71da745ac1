// How the GPU's grouped products divide their work. A block computes one square of c. The host does not know
// the groups' sizes, so it starts enough blocks for any, and those that find no square end at once.
#pragma once

#include "flashtape/ops/matmul/grouped.h"
#include "flashtape/ops/tensor_cores/fragment.cuh"

namespace ft::detail::gpu::grouped {

constexpr int kSide = 128;

struct Square {
  int group;
  int row, rows;  // in a's rows, or for a weight's gradient, in its columns
  int column, columns;
  int first, depth;  // the range of the sum
};

template <Grouped kKind>
struct Problem {
  static constexpr bool kOfWeight = kKind == Grouped::weight_gradient;

  explicit Problem(const GroupedProduct& g)
      : a(g.a.raw()),
        b(g.b.raw()),
        c(g.c.tensor.mutable_raw()),
        starts(g.starts.data<int32_t>()),
        groups(int(g.starts.numel() - 1)),
        a_columns(int(g.a.dim(1))),
        n(int(g.c.tensor.dim(-1))),
        across(ceil_div(n, kSide)),
        down(int(kOfWeight ? ceil_div(a_columns, kSide) : g.a.dim(0) / kSide + groups)),
        accumulate(g.c.accumulate) {}

  int64_t blocks() const { return int64_t{across} * down * (kOfWeight ? groups : 1); }

  // For a weight's gradient, each group has `down` squares of its own.
  __device__ Square find_square() const requires kOfWeight {
    const int column = blockIdx.x % across * kSide, row = blockIdx.x / across % down * kSide;
    const int group = blockIdx.x / across / down, first = starts[group];
    return {group,
            row,
            min(kSide, a_columns - row),
            column,
            min(kSide, n - column),
            first,
            starts[group + 1] - first};
  }

  // Otherwise the groups share them. The square has no rows if this block has nothing to do.
  __device__ Square find_square() const requires(!kOfWeight) {
    const int column = blockIdx.x % across * kSide, columns = min(kSide, n - column);
    int left = blockIdx.x / across;
    for (int first = 0; first < groups; first += 32) {  // Each lane counts the squares down one group.
      const int own = min(first + lane(), groups), begin = starts[own], end = starts[min(own + 1, groups)];
      const int count = ceil_div(end - begin, kSide);
      int through = count;
      for (int distance = 1; distance < 32; distance *= 2) {
        if (const int before = __shfl_up_sync(~0U, through, distance); lane() >= distance) through += before;
      }
      if (const int finder = __ffs(__ballot_sync(~0U, left < through)) - 1; finder >= 0) {
        const int row = __shfl_sync(~0U, begin + (left - (through - count)) * kSide, finder);
        return {first + finder, row, min(kSide, __shfl_sync(~0U, end, finder) - row), column, columns, 0,
                a_columns};
      }
      left -= __shfl_sync(~0U, through, 31);
    }
    return {};
  }

  // The offset in c of one of the square's results.
  __device__ int64_t offset(const Square& s, int i, int j) const {
    return (int64_t{kOfWeight ? s.group : 0} * a_columns + s.row + i) * n + s.column + j;
  }

  // Stores a warp's results, which start at (i, j) of the square.
  template <class T, int M, int N>
  __device__ void write(Accumulator<M, N>& sums, const Square& s, int i, int j) const {
    if constexpr (kOfWeight) {
      sums.each([&](float& sum, int r, int column) {
        const int row = i + 8 * r + lane_row(), first = j + column + lane_column();
        if (column % 2 != 0 || row >= s.rows || first >= s.columns) return;
        float* to = static_cast<float*>(c) + offset(s, row, first);
        const Pack<float, 2> before = accumulate ? load<2>(to) : Pack<float, 2>{};
        store(to, Pack<float, 2>{before.at[0] + sum, before.at[1] + sums.at(r, column | 1)});
      });
    } else {
      sums.template rounded<T>().write(static_cast<T*>(c) + offset(s, i, j), n, s.rows - i, s.columns - j);
    }
  }

  const void *a, *b;
  void* c;
  const int32_t* starts;
  int groups, a_columns, n, across, down;
  bool accumulate;
};

// Calls f<T>(problem) with the factors' element type.
template <class F>
void dispatch_problem(const GroupedProduct& g, F f) {
  dispatch_packed(g.a.dtype(), false, [&]<class T, int V>() {
    if (g.kind == Grouped::forward) f.template operator()<T>(Problem<Grouped::forward>(g));
    if (g.kind == Grouped::input_gradient) f.template operator()<T>(Problem<Grouped::input_gradient>(g));
    if (g.kind == Grouped::weight_gradient) f.template operator()<T>(Problem<Grouped::weight_gradient>(g));
  });
}

}  // namespace ft::detail::gpu::grouped
