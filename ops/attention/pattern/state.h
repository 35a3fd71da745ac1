// What a Pattern holds: its intervals, and on each device that has used it, its cells.
#pragma once

#include <array>
#include <mutex>

#include "flashtape/ops/attention/pattern/pattern.h"
#include "flashtape/ops/attention/rules/cells.h"

namespace ft::detail {

struct PatternRows {
  // A query's part of `intervals`. Neighbours that see the same keys share one.
  struct Row {
    uint32_t first, count;
  };

  int sequences, queries, keys;
  std::vector<Row> rows{};
  std::vector<Interval> intervals{};
  int64_t pairs = 0;
  bool keeps_diagonal = true;  // whether, for each key j, query j sees it

  std::span<const Interval> of(int sequence, int query) const {
    const Row row = rows[size_t(sequence) * queries + query];
    return {intervals.data() + row.first, row.count};
  }
};

// A pattern as kernels read it. The lines point into `memory`.
struct PlacedPattern {
  Tensor memory;
  Lines by_query{}, by_key{};
  bool keeps_diagonal = true;  // true of every pattern that this memory has held, as a CUDA graph needs
};

struct PatternState {
  PatternState() = default;
  ~PatternState();

  std::shared_ptr<const PatternRows> rows;
  std::array<PlacedPattern, 2> placed{};  // by Device
  bool is_in_a_graph = false;
  std::mutex mutex{};
};

// Returns the pattern's cells on a device, and puts them there if they are not yet.
PlacedPattern place_on(Device device, const Pattern& pattern);

}  // namespace ft::detail
