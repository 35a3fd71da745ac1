// From a pattern's intervals to the lines of cells that kernels walk.
#include <bitset>
#include <cstring>
#include <numeric>
#include <unordered_map>
#include <utility>

#include "flashtape/core/gpu.h"
#include "flashtape/core/storage.h"
#include "flashtape/ops/attention/pattern/state.h"

namespace ft {
namespace {

using namespace detail;

static_assert(Pattern::kTile == kCell);

// A CellRun before it has an address. `bits` numbers the different partial cells.
struct ListedRun {
  static constexpr int kWhole = -1, kHidden = -2;
  int begin, end, bits;
};
using ListedLine = std::vector<ListedRun>;

void extend(ListedLine& line, const ListedRun& run) {
  if (line.empty() || line.back().end != run.begin || line.back().bits != run.bits) line.push_back(run);
  line.back().end = run.end;
}

class ListedCells {
 public:
  explicit ListedCells(const PatternRows& rows)
      : rows_(rows), counts_{ceil_div(rows.queries, kCell), ceil_div(rows.keys, kCell)} {
    for (int side = 0; side < 2; ++side) lines_[side].resize(size_t(rows.sequences) * counts_[side]);
    for (int s = 0; s < rows.sequences; ++s) {
      for (int query = 0; query < rows.queries; query += kCell) list_line(s, query);
    }
  }

  TileCounts counts() const {
    TileCounts counts;
    for (const ListedLine& line : lines_[0]) {
      for (const ListedRun& run : line)
        (run.bits == ListedRun::kWhole ? counts.whole : counts.partial) += (run.end - run.begin) / kCell;
    }
    counts.hidden = std::ssize(lines_[0]) * counts_[1] - counts.whole - counts.partial;
    return counts;
  }

  // Fills `placed`, in the memory that it has if that will do. The layout is lines, runs, and then bits.
  void place(PlacedPattern& placed, Device device) const {
    size_t runs = 1;
    for (const auto& side : lines_) {
      for (const ListedLine& line : side) runs += line.size() + 1;
    }
    const size_t first_run = (lines_[0].size() + lines_[1].size()) * sizeof(Line);
    const size_t first_bits = round_up(first_run + runs * sizeof(CellRun), 128);
    const auto words = static_cast<int64_t>(first_bits + 2 * partial_.size() * sizeof(CellBits)) / 4;
    // A new block of memory makes a Replay record its graph again. One that is refilled gets room to grow.
    const bool is_refilled = placed.memory.defined();
    if (!is_refilled || placed.memory.numel() < words || (placed.keeps_diagonal && !rows_.keeps_diagonal)) {
      const Scope scope("pattern");
      placed.memory = Tensor::empty({is_refilled ? 2 * words : words}, DType::i32, device);
    }
    placed.keeps_diagonal = placed.keeps_diagonal && rows_.keeps_diagonal;

    std::vector<int32_t> image(words);
    const auto base = reinterpret_cast<uintptr_t>(placed.memory.raw());
    const auto put = [&]<class T>(size_t& offset, const T& x) {  // Returns where the device will have it.
      std::memcpy(&image[offset / 4], &x, sizeof(T));
      return reinterpret_cast<const T*>(base + std::exchange(offset, offset + sizeof(T)));  // NOLINT
    };
    size_t next_line = 0, next_run = first_run, next_bits = first_bits;
    std::vector<const CellBits*> bits;
    for (const Square* square : partial_) {
      for (const CellBits& side : both_sides(*square)) bits.push_back(put(next_bits, side));
    }
    for (int side = 0; side < 2; ++side) {
      Lines& out = side == 0 ? placed.by_query : placed.by_key;
      out = {.batch = rows_.sequences == 1 ? 0 : counts_[side], .per_sequence = counts_[side]};
      const std::vector<int> ranks = rank_by_work(side, out);
      for (size_t i = 0; i < lines_[side].size(); ++i) {
        const CellRun* last = put(next_run, CellRun{});
        for (const ListedRun& run : lines_[side][i])
          last =
              put(next_run, CellRun{run.begin, run.end, run.bits < 0 ? nullptr : bits[2 * run.bits + side]});
        const Line* line = put(next_line, Line{last, ranks[i]});
        if (i == 0) out.first = line;
      }
    }
    if (!dry_run()) placed.memory.slice(0, 0, words).copy_from(Tensor::borrow(image.data(), {words}));
  }

 private:
  using Row = std::bitset<kCell>;
  using Square = std::array<Row, kCell>;
  struct Hash {
    size_t operator()(const Square& x) const {
      return std::hash<std::string_view>()({reinterpret_cast<const char*>(x.data()), sizeof(x)});
    }
  };
  // Neighbouring queries that have the same intervals, without those that lie behind.
  struct Group {
    int count;
    std::span<const Interval> ahead;
  };

  static Row first_bits(int count) { return ~Row() >> (kCell - std::clamp(count, 0, kCell)); }

  // A cell differs from its neighbour only where an interval ends, so only those cells are classified.
  void list_line(int sequence, int query) {
    std::vector<Group> groups;
    std::vector<int> cuts;
    for (int i = query; i < std::min(query + kCell, rows_.queries); ++i) {
      const auto row = rows_.of(sequence, i);
      if (groups.empty() || row.data() != groups.back().ahead.data() ||
          row.size() != groups.back().ahead.size()) {
        groups.push_back({0, row});
        for (const Interval x : row) {
          for (const int at : {x.begin, x.end}) cuts.insert(cuts.end(), {at / kCell, ceil_div(at, kCell)});
        }
      }
      ++groups.back().count;
    }
    std::ranges::sort(cuts);
    cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());
    for (size_t n = 0; n + 1 < cuts.size(); ++n) {
      const int bits = classify(groups, cuts[n] * kCell);
      if (bits == ListedRun::kHidden) continue;
      extend(lines_[0][size_t(sequence) * counts_[0] + query / kCell],
             {cuts[n] * kCell, cuts[n + 1] * kCell, bits});
      for (int column = cuts[n]; column < cuts[n + 1]; ++column)
        extend(lines_[1][size_t(sequence) * counts_[1] + column], {query, query + kCell, bits});
    }
  }

  // Returns the ListedRun::bits of the cell that starts at this key. Cells must come from left to right.
  int classify(std::vector<Group>& groups, int key) {
    const Row full = first_bits(rows_.keys - key);
    bool keeps = false, hides = false;
    auto next = square_.begin();
    for (Group& group : groups) {
      while (!group.ahead.empty() && group.ahead[0].end <= key) group.ahead = group.ahead.subspan(1);
      Row row;
      for (auto x = group.ahead.begin(); x != group.ahead.end() && x->begin < key + kCell; ++x)
        row |= first_bits(x->end - key) & ~first_bits(x->begin - key);
      keeps = keeps || row.any(), hides = hides || row != full;
      next = std::fill_n(next, group.count, row);
    }
    if (!keeps || !hides) return keeps ? ListedRun::kWhole : ListedRun::kHidden;
    std::fill(next, square_.end(), Row());
    const auto [place, is_new] = numbers_.try_emplace(square_, static_cast<int>(partial_.size()));
    if (is_new) partial_.push_back(&place->first);
    require(partial_.size() <= 1 << 18,
            "Pattern: it has more than 2^18 different partial tiles; for one so irregular, use a mask");
    return place->second;
  }

  static std::array<CellBits, 2> both_sides(const Square& square) {
    std::array<CellBits, 2> sides{};
    for (int i = 0; i < kCell; ++i) {
      for (int j = 0; j < kCell; ++j) sides[0].set(i, j, square[i][j]), sides[1].set(j, i, square[i][j]);
    }
    return sides;
  }

  // Returns each line's Line::rank, and finds the lines' outliers and imbalance.
  std::vector<int> rank_by_work(int side, Lines& lines) const {
    const int count = counts_[side];
    std::vector<int64_t> work(lines_[side].size(), kCell);
    for (size_t i = 0; i < work.size(); ++i) {
      const size_t line =
          side == 0 ? i - i % count + (count - 1 - i % count) : i;  // Queries go last to first.
      for (const ListedRun& run : lines_[side][line]) work[i] += run.end - run.begin;
    }
    std::vector<int> ranks(work.size());
    for (auto first = ranks.begin(); first != ranks.end(); first += count) {
      const int64_t* of = &work[first - ranks.begin()];
      std::iota(first, first + count, 0);
      std::stable_sort(first, first + count, [of](int a, int b) { return of[a] > of[b]; });
      const float mean = static_cast<float>(std::reduce(of, of + count)) / static_cast<float>(count);
      const auto over_mean = [&](int rank) { return static_cast<float>(of[first[rank]]) / mean; };
      while (over_mean(lines.outliers) > 4) ++lines.outliers;
      lines.imbalance = std::max(lines.imbalance, over_mean(lines.outliers));
    }
    return ranks;
  }

  const PatternRows& rows_;
  std::array<int, 2> counts_;  // These two are by side: lines of queries, and then lines of keys.
  std::array<std::vector<ListedLine>, 2> lines_;
  std::unordered_map<Square, int, Hash> numbers_;
  std::vector<const Square*> partial_;
  Square square_{};
};

// A dry run leaves a pattern as it found it.
void keep_through_dry_run(const Pattern& pattern) {
  if (!dry_run()) return;
  undo_after_dry_run([pattern, rows = pattern.state().rows, placed = pattern.state().placed] {
    pattern.state().rows = rows;
    pattern.state().placed = placed;
  });
}

}  // namespace

TileCounts Pattern::tiles() const { return ListedCells(*state().rows).counts(); }

void Pattern::assign(const Pattern& other) {
  const auto size = [](const Pattern& x) { return Shape{x.sequences(), x.queries(), x.keys()}; };
  require(size(*this) == size(other), "Pattern::assign: a pattern of ", size(*this), " cannot take one of ",
          size(other));
  const std::scoped_lock lock(state_->mutex);
  keep_through_dry_run(*this);
  const ListedCells cells(*other.state_->rows);
  for (const Device device : {Device::cpu, Device::cuda}) {
    PlacedPattern& placed = state_->placed[static_cast<size_t>(device)];
    if (placed.memory.defined()) cells.place(placed, device);
  }
  state_->rows = other.state_->rows;
}

// A graph must not go on with a pattern that has been replaced.
detail::PatternState::~PatternState() {
  if (is_in_a_graph) disturb(Device::cuda);
}

PlacedPattern detail::place_on(Device device, const Pattern& pattern) {
  PatternState& state = pattern.state();
  const std::scoped_lock lock(state.mutex);
  PlacedPattern& placed = state.placed[static_cast<size_t>(device)];
  const bool is_recorded = device == Device::cuda && !dry_run() && gpu::is_capturing();
  state.is_in_a_graph = state.is_in_a_graph || is_recorded;
  if (placed.memory.defined()) return placed;
  require(!is_recorded,
          "attention: a step that is replayed as a CUDA graph cannot take a new Pattern. Build it once, "
          "outside the step, and change it with assign(); or turn the graph off (--no-graph)");
  PlacedPattern made;
  ListedCells(*state.rows).place(made, device);
  keep_through_dry_run(pattern);
  return placed = made;
}

}  // namespace ft
