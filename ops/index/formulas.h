#pragma once

#include "flashtape/core/index_fault.h"
#include "flashtape/core/rows.h"

namespace ft::detail {

// x is [outer, length, inner], and the index and y are [outer, count, inner]. An item is an element of y.
template <class T>
struct GatherElements {
  IndexCheck is_index;
  int64_t length, count, inner;
  const T* x;
  const int32_t* index;
  T* y;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    if (is_index(index[i])) y[i] = x[(i / (count * inner) * length + index[i]) * inner + i % inner];
  }
};

// The reverse, which adds. An item is one of the outer x inner columns, so no two write to the same element.
template <class T>
struct ScatterElements {
  int64_t length, count, inner;
  const T* dy;
  const int32_t* index;
  Real<T>* dx;

  FT_HOST_DEVICE void operator()(int64_t column) const {
    const int64_t outer = column / inner, within = column % inner;
    for (int64_t n = 0; n < count; ++n) {
      const int64_t from = (outer * count + n) * inner + within, to = index[from];
      if (0 <= to && to < length) dx[(outer * length + to) * inner + within] += widen(dy[from]);
    }
  }
};

struct CheckIndices {
  IndexCheck is_index;
  const int32_t* index;

  FT_HOST_DEVICE void operator()(int64_t i) const { is_index(index[i]); }
};

// Finds the indices of a row's k largest elements, one after another.
template <class T>
struct LargestOfRow {
  using Element = T;
  using R = Real<T>;
  static constexpr int kMostWidth = 1 << 24;  // so that a float holds any index
  int k;
  const T* x;
  int32_t* indices;  // [rows, k]

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const T* values = x + row.index * row.width;
    int found = 0;
    const auto add = [&](int index) {
      if (row.leader()) indices[row.index * k + found] = index;
      ++found;
    };
    for (int last = -1; found < k; add(last)) {
      last = first(row, values, [=](int j, R value) { return std::isnan(value) && j > last; });
      if (last == row.width) break;
    }
    // What is left is below the last value that was found, or equal to it and further on.
    R level = kInfinity<R>;
    for (int last = -1; found < k; add(last)) {
      const auto is_left = [=](int j, R value) { return value < level || (value == level && j > last); };
      level = row.max([=](int j, R value) { return is_left(j, value) ? value : -kInfinity<R>; }, values);
      last = first(row, values, [=](int j, R value) { return is_left(j, value) && value == level; });
    }
  }

  // The lowest index at which `holds` does, or the row's width.
  template <class Row, class Predicate>
  FT_HOST_DEVICE static int first(const Row& row, const T* values, Predicate holds) {
    const int none = row.width;
    return static_cast<int>(
        -row.max([=](int j, R value) { return -static_cast<R>(holds(j, value) ? j : none); }, values));
  }
};

}  // namespace ft::detail
