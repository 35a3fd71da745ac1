// A summary of a mask, from which a kernel learns without reading it which tiles it can skip, and which need
// no masking. It has a line for each tile that a block may own, and at most 512 cells to a line, so it grows
// with the length and not its square; past 512 tiles, a cell covers several.
#pragma once

#include "flashtape/core/gpu.cuh"
#include "flashtape/ops/attention/problem.h"

namespace ft::detail::gpu {

struct MaskLine {
  const uint8_t* cells;  // MaskStates; null if there is no mask
  int shift;

  __device__ bool hidden(int position) const {
    return cells != nullptr && (cells[position >> shift] & kKeepsSome) == 0;
  }
  __device__ bool mixed(int position) const {
    return cells != nullptr && (cells[position >> shift] & kHidesSome) != 0;
  }

  // The first tile from `position` on that is not hidden; `end` or more if there is none.
  __device__ int next(int position, int end, int tile) const {
    while (position < end && hidden(position)) position += tile;
    return position;
  }
  // The same downward; under `lowest` if there is none.
  __device__ int previous(int position, int lowest, int tile) const {
    while (position >= lowest && hidden(position)) position -= tile;
    return position;
  }
};

struct MaskTiles {
  uint8_t* cells;
  int64_t batch, head, line;  // strides
  int own_shift, shift;

  __device__ MaskLine of(int b, int h, int own) const {
    return {cells + b * batch + h * head + (own >> own_shift) * line, shift};
  }
};

// Owns the summary for blocks that have `own` queries and meet `other` keys at a time, or the reverse if
// `owns_keys`. Both are powers of two. With `skip` off, no tile counts as hidden.
struct MaskSummary {
  MaskSummary(const Problem& p, bool owns_keys, int own, int other, bool skip = true);

  Tensor memory;
  MaskTiles tiles{};
};

}  // namespace ft::detail::gpu
