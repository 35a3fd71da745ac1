// For a layer whose parts, such as q, k and v, each have an update b a of their own. With the a stacked, the
// b make one block matrix, and the layer needs no more products than any other.
#pragma once

#include "flashtape/autograd/var.h"
#include "flashtape/core/kernel.h"

namespace ft::detail {

// b [rows, rank] to [rows, parts x rank], which is zero but for each row's own block of columns.
// `part_of_row` is i32 [rows] on b's device, and -1 for a row that is in no part.
Var spread_into_blocks(const Var& b, const Tensor& part_of_row, int parts);

// weight + scale b a
Tensor folded(const Tensor& weight, const Tensor& a, const Tensor& b, double scale);

// An item is an element of the result.
template <class T>
struct SpreadIntoBlocks {
  int rank, parts;
  const int32_t* part_of_row;
  const T* b;
  T* blocks;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const int64_t row = i / rank / parts;
    blocks[i] = i / rank % parts == part_of_row[row] ? b[row * rank + i % rank] : T{};
  }
};

// Its gradient. An item is an element of db.
template <class T>
struct GatherFromBlocks {
  int rank, parts;
  const int32_t* part_of_row;
  const T* dblocks;
  T* db;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    const int32_t part = part_of_row[i / rank];
    db[i] = part >= 0 ? dblocks[(i / rank * parts + part) * rank + i % rank] : T{};
  }
};

}  // namespace ft::detail
