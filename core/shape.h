// Shape, the sizes or strides of a tensor, and the rule for broadcasting two shapes.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <ostream>

#include "flashtape/core/error.h"

namespace ft {

// Up to six sizes (or strides), held inline. Negative indices count from the end.
class Shape {
 public:
  static constexpr int kMaxRank = 6;

  Shape() = default;
  Shape(std::initializer_list<int64_t> sizes) {
    for (const int64_t size : sizes) push_back(size);
  }

  int rank() const { return rank_; }
  const int64_t* begin() const { return sizes_.data(); }
  const int64_t* end() const { return sizes_.data() + rank_; }
  int64_t operator[](int dim) const { return sizes_[axis(dim)]; }
  int64_t& operator[](int dim) { return sizes_[axis(dim)]; }
  bool operator==(const Shape& other) const { return std::equal(begin(), end(), other.begin(), other.end()); }

  // Converts a `dim` that may be negative to an index from the front. Throws if it is out of range.
  int axis(int dim) const {
    require(-rank_ <= dim && dim < rank_, "dimension ", dim, " is out of range for shape ", *this);
    return dim < 0 ? dim + rank_ : dim;
  }

  // The product of the sizes of dimensions [first, last), or by default of all dimensions.
  int64_t numel(int first = 0, int last = kMaxRank) const {
    int64_t count = 1;
    for (int i = first; i < std::min(last, rank_); ++i) {
      require(!__builtin_mul_overflow(count, sizes_[i], &count), "shape ", *this, " has too many elements");
    }
    return count;
  }

  void push_back(int64_t size) {
    require(rank_ < kMaxRank, "a tensor has at most ", kMaxRank, " dimensions");
    sizes_[rank_++] = size;
  }

  // These return a copy in which one dimension has a new size, or is removed.
  Shape with(int dim, int64_t size) const {
    Shape result = *this;
    result[dim] = size;
    return result;
  }
  Shape without(int dim) const {
    Shape result = *this;
    std::copy(begin() + axis(dim) + 1, end(), result.sizes_.begin() + axis(dim));
    --result.rank_;
    return result;
  }

  friend std::ostream& operator<<(std::ostream& out, const Shape& shape) {
    out << '[';
    for (int i = 0; i < shape.rank_; ++i) out << (i > 0 ? ", " : "") << shape.sizes_[i];
    return out << ']';
  }

 private:
  std::array<int64_t, kMaxRank> sizes_{};
  int rank_ = 0;
};

// The shape that `a` and `b` broadcast to, by NumPy's rule. `op` names the caller in the error.
Shape broadcast_shapes(const char* op, const Shape& a, const Shape& b);

}  // namespace ft
