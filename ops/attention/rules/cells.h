// The one mechanism that decides which tiles of the scores a kernel visits, and which of those it must mask.
//
// A pattern or a mask divides the scores into cells of 128 x 128, each of which is hidden, whole or partial.
// A cell is what Pattern calls a tile; a kernel's own tiles may be smaller.
// A line is one row of cells, stored as runs of equal ones, so its size follows the pattern's edges and not
// its area. There are lines for the queries, which forward walks, and lines for the keys, which backward
// walks. A causal mask, a window and a sequence's end only narrow the range that is walked.
#pragma once

#include "flashtape/core/kernel.h"
#include "flashtape/ops/softmax/band.h"

namespace ft::detail {

constexpr int kCellShift = 7, kCell = 1 << kCellShift;

// Which elements a pattern's partial cell keeps. A word has the 32 columns that one lane holds of a
// tensor-core fragment. Equal cells share their bits, and those of the transposed cell follow them in memory.
struct CellBits {
  uint32_t word[kCell][4];

  FT_HOST_DEVICE static int word_of(unsigned column) { return int(column % 8 / 2); }
  FT_HOST_DEVICE static int bit_of(unsigned column) { return int(column % kCell / 8 * 2 + column % 2); }

  FT_HOST_DEVICE bool keeps(unsigned row, unsigned column) const {
    return (word[row % kCell][word_of(column)] >> bit_of(column) & 1) != 0;
  }
  void set(int row, int column, bool keeps) {
    word[row][word_of(column)] |= uint32_t{keeps} << bit_of(column);
  }
};

// Equal cells that are not hidden, from one position up to another. An empty run comes before a line's first.
struct alignas(16) CellRun {
  int begin, end;
  const CellBits* bits;  // null if they are whole. A mask's are not read: the mask itself is.
};

struct alignas(16) Line {
  const CellRun* last;
  int rank;  // For a Schedule: a sequence's n-th line names the tile that has the n-th most work.
};

// One side's lines. There are none if the call has neither a pattern nor a mask.
struct Lines {
  const Line* first = nullptr;
  int batch = 0, kv_head = 0;  // strides
  int shift = kCellShift;      // from a position to its line
  // The rest is for a Schedule.
  int per_sequence = 0;  // 0 if the lines have no ranks
  int outliers = 0;      // the lines of a sequence that have over 4 times the mean work
  float imbalance = 2;   // the most work of any other line, divided by the mean; 0 if all are alike

  FT_HOST_DEVICE const CellRun* last_run(int b, int of_kv_head, int position) const {
    if (first == nullptr) return nullptr;
    return first[int64_t{b} * batch + int64_t{of_kv_head} * kv_head + (position >> shift)].last;
  }
};

// Visits the tiles that meet `range` and are not hidden, from the last to the first. kTile divides kCell.
// With kRuns off, a walk compiles to plain counting.
template <int kTile>
class TileWalk {
 public:
  TileWalk() = default;
  FT_HOST_DEVICE TileWalk(Range range, const CellRun* last)
      : position(range.size() > 0 ? (range.end - 1) / kTile * kTile : -kTile),
        lowest_(range.begin / kTile * kTile),
        run_(last) {
    if (last == nullptr || done()) return;
    while (run_->begin > position) --run_;
    position = math::min(position, run_->end - kTile);
  }

  FT_HOST_DEVICE bool done() const { return position < lowest_; }

  template <bool kRuns = true>
  FT_HOST_DEVICE void advance() {
    position -= kTile;
    if (kRuns && run_ != nullptr && position < run_->begin) position = (--run_)->end - kTile;
  }

  // Null unless the tile lies in a partial cell.
  template <bool kRuns = true>
  FT_HOST_DEVICE const CellBits* bits() const {
    return kRuns && run_ != nullptr ? run_->bits : nullptr;
  }

  int position;  // where the tile starts

 private:
  int lowest_;
  const CellRun* run_;
};

}  // namespace ft::detail
