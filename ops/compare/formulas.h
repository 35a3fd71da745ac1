// These mix dtypes, which Map does not, so they follow a Walk one element at a time.
#pragma once

#include "flashtape/core/map.h"

namespace ft::detail {

enum class Relation : uint8_t { less, less_or_equal, equal, not_equal };

// The operands are the result, a and b.
template <class T>
struct Compare {
  Walk walk;
  Relation relation;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    int64_t at[3];
    walk.locate(i, at);
    const auto a = widen(static_cast<const T*>(walk.data[1])[at[1]]),
               b = widen(static_cast<const T*>(walk.data[2])[at[2]]);
    bool& result = static_cast<bool*>(walk.data[0])[at[0]];
    switch (relation) {
      case Relation::less: result = a < b; break;
      case Relation::less_or_equal: result = a <= b; break;
      case Relation::equal: result = a == b; break;
      case Relation::not_equal: result = a != b;
    }
  }
};

// The operands are the result, the condition, a and b.
template <class T>
struct Choose {
  Walk walk;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    int64_t at[4];
    walk.locate(i, at);
    const T a = static_cast<const T*>(walk.data[2])[at[2]], b = static_cast<const T*>(walk.data[3])[at[3]];
    static_cast<T*>(walk.data[0])[at[0]] = static_cast<const bool*>(walk.data[1])[at[1]] ? a : b;
  }
};

}  // namespace ft::detail
