// The one statement of what a Band keeps. Softmax and every attention kernel mask through it.
#pragma once

#include "flashtape/core/scalar.h"
#include "flashtape/ops/softmax/softmax.h"

namespace ft::detail {

struct Range {
  int begin, end;  // begin <= end

  FT_HOST_DEVICE int size() const { return end - begin; }
  FT_HOST_DEVICE bool covers(int first, int count) const { return begin <= first && first + count <= end; }
  FT_HOST_DEVICE bool contains(int x) const {
    return static_cast<unsigned>(x - begin) < static_cast<unsigned>(end - begin);
  }
};

// A band on a matrix of at most 2^29 rows and columns. Nothing outside the matrix is kept.
struct BandedMatrix {
  static constexpr int kMaxSize = 1 << 29;
  int rows, columns, lower, upper;

  FT_HOST_DEVICE static BandedMatrix make(int rows, int columns, const Band& band) {
    if (band.lower > band.upper) return {rows, columns, columns, columns};  // keeps nothing
    const auto clamp = [&](int64_t bound) {
      return math::min<int64_t>(math::max<int64_t>(bound, -rows), columns);
    };
    return {rows, columns, static_cast<int>(clamp(band.lower)), static_cast<int>(clamp(band.upper))};
  }

  FT_HOST_DEVICE BandedMatrix transposed() const { return {columns, rows, -upper, -lower}; }

  // The columns that any of `count` rows, from `row` on, keeps.
  FT_HOST_DEVICE Range columns_of(int row, int count = 1) const {
    const int begin = math::max(0, row + lower);
    const int end = row < rows ? math::min(columns, math::min(row + count, rows) + upper) : 0;
    return begin < end ? Range{begin, end} : Range{0, 0};
  }

  // The columns that all of those rows keep.
  FT_HOST_DEVICE Range columns_of_all(int row, int count) const {
    const int begin = math::max(0, row + count - 1 + lower);
    const int end = row + count <= rows ? math::min(columns, row + upper + 1) : 0;
    return begin < end ? Range{begin, end} : Range{0, 0};
  }

  // Whether every element of a tile is kept, so that it needs no masking.
  FT_HOST_DEVICE bool keeps_all(int row, int row_count, int column, int column_count) const {
    return columns_of_all(row, row_count).covers(column, column_count);
  }
};

}  // namespace ft::detail
