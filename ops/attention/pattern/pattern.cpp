// A pattern's intervals: how they are made, checked and combined.
#include "flashtape/ops/attention/pattern/state.h"

namespace ft {
namespace {

using detail::PatternRows;
using Intervals = std::vector<Interval>;

constexpr int64_t kMostIntervals = 1 << 26, kLongest = detail::BandedMatrix::kMaxSize;

// The part of [begin, end) that is among `keys` keys.
Interval within(int64_t keys, int64_t begin, int64_t end) {
  const int64_t first = std::clamp<int64_t>(begin, 0, keys);
  return {static_cast<int32_t>(first), static_cast<int32_t>(std::clamp(end, first, keys))};
}

// Sorts the intervals, drops the empty ones, and joins those that touch.
void normalise(Intervals& intervals) {
  std::erase_if(intervals, [](Interval x) { return x.begin == x.end; });
  std::ranges::sort(intervals, {}, &Interval::begin);
  size_t kept = 0;
  for (const Interval x : intervals) {
    if (kept == 0 || x.begin > intervals[kept - 1].end) intervals[kept++] = x;
    intervals[kept - 1].end = std::max(intervals[kept - 1].end, x.end);
  }
  intervals.resize(kept);
}

bool contains(std::span<const Interval> intervals, int key) {
  const auto found = std::ranges::upper_bound(intervals, key, {}, &Interval::end);
  return found != intervals.end() && found->begin <= key;
}

// Gives the next `count` queries these intervals.
void append_rows(PatternRows& all, const Intervals& intervals, int64_t count) {
  PatternRows::Row row{static_cast<uint32_t>(all.intervals.size()), static_cast<uint32_t>(intervals.size())};
  if (!all.rows.empty() &&
      std::ranges::equal(intervals, std::span(all.intervals).subspan(all.rows.back().first))) {
    row = all.rows.back();
  } else {
    require(row.first + std::ssize(intervals) <= kMostIntervals,
            "Pattern: it has more than 2^26 intervals; for keys that are so scattered, use a mask");
    all.intervals.insert(all.intervals.end(), intervals.begin(), intervals.end());
  }
  for (const Interval x : intervals) all.pairs += count * (x.end - x.begin);
  for (int64_t i = 0; i < count; ++i) {
    const auto query = static_cast<int>(all.rows.size() % all.queries);
    all.keeps_diagonal = all.keeps_diagonal && (query >= all.keys || contains(intervals, query));
    all.rows.push_back(row);
  }
}

void require_sizes(const char* name, std::initializer_list<int64_t> sizes) {
  for (const int64_t size : sizes)
    require(0 <= size && size <= kLongest, "Pattern", name, ": sizes must be from 0 to 2^29, got ", size);
}

std::string size_of(const Pattern& x) { return detail::join(Shape{x.sequences(), x.queries(), x.keys()}); }

}  // namespace

Pattern Pattern::build(int64_t sequences, int64_t queries, int64_t keys, int64_t step,
                       const std::function<Intervals(int sequence, int query)>& keys_of) {
  require_sizes("", {queries, keys, sequences});
  require(sequences >= 1 && sequences * queries <= kLongest,
          "Pattern: it needs at least one sequence, and can have at most 2^29 queries in all");
  PatternRows all{static_cast<int>(sequences), static_cast<int>(queries), static_cast<int>(keys)};
  all.keeps_diagonal = queries >= keys;
  for (int s = 0; s < sequences; ++s) {
    for (int i = 0; i < queries; i += static_cast<int>(step)) {
      Intervals intervals = keys_of(s, i);
      for (const auto [begin, end] : intervals) {
        if (begin == end || (0 <= begin && begin < end && end <= keys)) continue;
        fail("Pattern: query ", i, sequences > 1 ? detail::join(" of sequence ", s) : "",
             " has the interval [", begin, ", ", end, "), which ",
             begin > end ? "ends before it begins" : detail::join("is not within the keys, [0, ", keys, ")"));
      }
      normalise(intervals);
      append_rows(all, intervals, step);
    }
  }
  Pattern pattern;
  pattern.state_ = std::make_shared<detail::PatternState>();
  pattern.state_->rows = std::make_shared<const PatternRows>(std::move(all));
  return pattern;
}

Pattern Pattern::from_intervals(int64_t queries, int64_t keys,
                                const std::function<Intervals(int query)>& keys_of) {
  return build(1, queries, keys, 1, [&](int, int i) { return keys_of(i); });
}

Pattern Pattern::from_intervals(const Tensor& intervals, int64_t keys) {
  require(intervals.defined() && intervals.dtype() == DType::i32 &&
              (intervals.rank() == 3 || intervals.rank() == 4) && intervals.dim(-1) == 2,
          "Pattern: expected intervals of i32 [Tq, N, 2] or [B, Tq, N, 2], got ", intervals);
  const std::vector<int32_t> ends = intervals.to_vector<int32_t>();
  auto next = ends.begin();
  return build(intervals.rank() == 4 ? intervals.dim(0) : 1, intervals.dim(-3), keys, 1, [&](int, int) {
    Intervals row(intervals.dim(-2));
    for (Interval& x : row) x = {*next++, *next++};
    return row;
  });
}

Pattern Pattern::from_blocks(const Tensor& chosen, int64_t size) {
  require(chosen.defined() && chosen.dtype() == DType::boolean && (chosen.rank() == 2 || chosen.rank() == 3),
          "Pattern: expected blocks of bool [rows, columns] or [B, rows, columns], got ", chosen);
  require(1 <= size && size <= kLongest, "Pattern: a block's size must be from 1 to 2^29, got ", size);
  const std::vector<int32_t> flags = chosen.to_vector<int32_t>();
  const int64_t keys = chosen.dim(-1) * size;
  auto next = flags.begin();
  return build(chosen.rank() == 3 ? chosen.dim(0) : 1, chosen.dim(-2) * size, keys, size, [&](int, int) {
    Intervals row;
    for (int64_t j = 0; j < keys; j += size) {
      if (*next++ != 0) row.push_back(within(keys, j, j + size));
    }
    return row;
  });
}

Pattern Pattern::prefix(int64_t length, int64_t prefix) {
  require_sizes("", {length, prefix});
  return from_intervals(
      length, length, [&](int i) { return Intervals{within(length, 0, std::max<int64_t>(prefix, i + 1))}; });
}

Pattern Pattern::window(int64_t length, Window window, int64_t global) {
  require_sizes("::window", {length, global});
  require(window.left >= -1 && window.right >= -1,
          "Pattern::window: a side must be -1 (unbounded) or more, got ", window.left, " and ", window.right);
  const auto reach = [&](int64_t side) { return side < 0 ? length : std::min(side, length); };
  return from_intervals(length, length, [&](int i) {
    const int64_t keys = window.right == 0 ? i + 1 : length;
    return Intervals{within(keys, 0, i < global ? keys : global),
                     within(keys, i - reach(window.left), i + reach(window.right) + 1)};
  });
}

Pattern Pattern::neighbourhood(int64_t height, int64_t width, int64_t radius) {
  require_sizes("::neighbourhood", {height, width, radius});
  return from_intervals(height * width, height * width, [&](int i) {
    const Interval rows = within(height, i / width - radius, i / width + radius + 1);
    const Interval columns = within(width, i % width - radius, i % width + radius + 1);
    Intervals seen;
    for (int64_t y = rows.begin; y < rows.end; ++y)
      seen.push_back(within(height * width, y * width + columns.begin, y * width + columns.end));
    return seen;
  });
}

Pattern Pattern::shared_prefix(int64_t prefix, const std::vector<int64_t>& branches) {
  std::vector<int64_t> starts{0, prefix};
  for (const int64_t length : branches) {
    require_sizes("::shared_prefix", {starts.back(), length});
    starts.push_back(starts.back() + length);
  }
  return from_intervals(starts.back(), starts.back(), [&](int i) {
    return Intervals{within(i + 1, 0, prefix), within(i + 1, std::ranges::upper_bound(starts, i)[-1], i + 1)};
  });
}

Pattern Pattern::stack(const std::vector<Pattern>& patterns) {
  require(!patterns.empty(), "Pattern::stack: there are no patterns");
  const int queries = patterns[0].queries(), keys = patterns[0].keys();
  for (const Pattern& x : patterns) {
    require(x.sequences() == 1 && x.queries() == queries && x.keys() == keys,
            "Pattern::stack: expected patterns of ", Shape{1, queries, keys}, ", got one of ", size_of(x));
  }
  return build(std::ssize(patterns), queries, keys, 1, [&](int s, int i) {
    const auto row = patterns[s].intervals(i);
    return Intervals(row.begin(), row.end());
  });
}

Pattern Pattern::combine(const Pattern& a, const Pattern& b, bool both) {
  require(a.queries() == b.queries() && a.keys() == b.keys() &&
              (a.sequences() == b.sequences() || std::min(a.sequences(), b.sequences()) == 1),
          "Pattern: cannot combine patterns of the sizes ", size_of(a), " and ", size_of(b));
  return build(std::max(a.sequences(), b.sequences()), a.queries(), a.keys(), 1, [&](int s, int i) {
    const auto of_a = a.intervals(i, s % a.sequences()), of_b = b.intervals(i, s % b.sequences());
    Intervals row;
    if (!both)
      std::ranges::merge(of_a, of_b, std::back_inserter(row), {}, &Interval::begin, &Interval::begin);
    for (auto x = of_a.begin(), y = of_b.begin(); both && x != of_a.end() && y != of_b.end();) {
      row.push_back(within(a.keys(), std::max(x->begin, y->begin), std::min(x->end, y->end)));
      x->end < y->end ? ++x : ++y;
    }
    return row;
  });
}

Pattern operator&(const Pattern& a, const Pattern& b) { return Pattern::combine(a, b, /*both=*/true); }
Pattern operator|(const Pattern& a, const Pattern& b) { return Pattern::combine(a, b, /*both=*/false); }

Pattern Pattern::slice(Interval of_queries, Interval of_keys, std::optional<int> sequence) const {
  const auto check = [](const char* name, Interval x, int size) {
    require(0 <= x.begin && x.begin <= x.end && x.end <= size, "Pattern::slice: the ", name, " {", x.begin,
            ", ", x.end, "} must have 0 <= begin <= end <= ", size);
  };
  check("queries", of_queries, queries());
  check("keys", of_keys, keys());
  const int count = of_keys.end - of_keys.begin;
  return build(sequence ? 1 : sequences(), of_queries.end - of_queries.begin, count, 1, [&](int s, int i) {
    Intervals row;
    for (const Interval x : intervals(of_queries.begin + i, sequence.value_or(s)))
      row.push_back(within(count, x.begin - of_keys.begin, x.end - of_keys.begin));
    return row;
  });
}

detail::PatternState& Pattern::state() const {
  require(defined(), "Pattern: it is undefined");
  return *state_;
}

int Pattern::sequences() const { return state().rows->sequences; }
int Pattern::queries() const { return state().rows->queries; }
int Pattern::keys() const { return state().rows->keys; }
int64_t Pattern::pairs() const { return state().rows->pairs; }

std::span<const Interval> Pattern::intervals(int query, int sequence) const {
  const PatternRows& all = *state().rows;
  require(0 <= query && query < all.queries && 0 <= sequence && sequence < all.sequences,
          "Pattern: its sequences, queries and keys number ", Shape{all.sequences, all.queries, all.keys},
          ", so it has no query ", query, " of sequence ", sequence);
  return all.of(sequence, query);
}

bool Pattern::sees(int query, int key, int sequence) const {
  return contains(intervals(query, sequence), key);
}

}  // namespace ft
