// The cells of a dense mask, which are found on the device for each call. A side has at most 512 of them, so
// that their memory has a bound; past 65,536 positions, a cell is larger than kCell.
#pragma once

#include "flashtape/ops/attention/problem.h"

namespace ft::detail {

// The queries or the keys. If the mask is the same along them, one cell covers them all.
struct MaskSide {
  int length, shift, cells;
};

// An item is one query's part of one cell. Items store only ones, so their order does not matter.
struct FlagMaskCells {
  enum Flag : uint8_t { kKeepsSome, kHidesSome };
  Broadcast mask;
  int heads, group;  // `group` heads share their cells
  MaskSide queries, keys;
  bool wide;       // whether keys can be read 8 at a time
  uint8_t* flags;  // [B, heads / group, query cells, key cells, 2]

  FT_HOST_DEVICE void operator()(int64_t index) const {
    const int64_t row = index / keys.cells, matrix = row / queries.length;
    const int cell = int(index - row * keys.cells), query = int(row - matrix * queries.length);
    const Plane plane = mask.of(int(matrix / heads), int(matrix % heads));
    const int end = math::min(keys.length, (cell + 1) << keys.shift);
    uint64_t keeps = 0, hides = 0;
    for (int key = cell << keys.shift; key < end; key += wide ? 8 : 1) {
      const uint8_t& first = plane.at<uint8_t>(query, key);
      const uint64_t bytes = wide ? reinterpret_cast<const uint64_t&>(first) : first;
      keeps |= bytes, hides |= bytes ^ (wide ? 0x0101010101010101 : 1);
    }
    uint8_t* to =
        flags + 2 * ((matrix / group * queries.cells + (query >> queries.shift)) * keys.cells + cell);
    if (keeps != 0) to[kKeepsSome] = 1;
    if (hides != 0) to[kHidesSome] = 1;
  }
};

// An item is one line.
struct ListMaskRuns {
  const uint8_t* flags;
  MaskSide own, other;
  int own_stride, other_stride;  // of the flags
  Line* lines;
  CellRun* runs;  // room for other.cells + 1 in each line

  FT_HOST_DEVICE void operator()(int64_t index) const {
    const uint8_t* flag =
        flags + 2 * (index / own.cells * own.cells * other.cells + index % own.cells * own_stride);
    CellRun* last = runs + index * (other.cells + 1);
    CellRun run{};
    for (int cell = 0; cell < other.cells; ++cell, flag += ptrdiff_t{2} * other_stride) {
      if (flag[FlagMaskCells::kKeepsSome] == 0) continue;
      const auto* bits =
          flag[FlagMaskCells::kHidesSome] != 0 ? reinterpret_cast<const CellBits*>(runs) : nullptr;
      const int begin = cell << other.shift;
      if (run.end == 0 || run.end != begin || run.bits != bits) *last++ = run, run = {begin, 0, bits};
      run.end = begin + (1 << other.shift);
    }
    *last = run;
    lines[index] = {last, 0};
  }
};

// Sets the problem's lines to those of its mask, and returns the memory that they point into.
Tensor find_mask_cells(Problem& p);

}  // namespace ft::detail
