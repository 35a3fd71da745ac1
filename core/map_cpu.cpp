// Runs a formula on the CPU, one patch of dimensions 0 and 1 at a time. An operand that has another dtype
// than the arithmetic, or strided rows, passes through a buffer in the first-level cache.
#include "flashtape/core/cpu_vectors.h"
#include "flashtape/core/map_devices.h"

namespace ft::detail {
namespace {

constexpr int kPatchElements = 4096;
constexpr int kSquareSide = 128;  // of a patch in which an operand is transposed
constexpr int kShortRow = 32;     // Shorter rows are joined, so that they fill vectors.

// A matrix of any dtype.
struct Elements {
  void* data;
  DType dtype;
  int64_t row, step;

  Elements transposed() const { return {data, dtype, step, row}; }
};

template <class To, class From>
To converted(From x) {
  if constexpr (std::is_same_v<To, From>) {
    return x;
  } else {
    return narrow<To>(widen(x));
  }
}

// Into contiguous rows, in chunks of which the last may overlap the one before. kStep is the source's.
template <int kChunk, int kStep, class To, class From>
void copy_chunks(cpu::Tile<To> to, cpu::Tile<const From> from, int rows, int columns) {
  for (int i = 0; i < rows; ++i) {
    if (kChunk < kVector) cpu::prefetch(from[i], rows * from.stride), cpu::prefetch(to[i], rows * to.stride);
    for (int next = 0; next < columns; next += kChunk) {
      const int64_t j = std::min(next, columns - kChunk);
      To* __restrict out = to[i] + j;
      const From* __restrict in = from[i] + j * kStep;
#pragma omp simd
      for (int64_t lane = 0; lane < kChunk; ++lane) out[lane] = converted<To>(in[lane * kStep]);
    }
  }
}

template <class To, class From>
void copy_as(Elements to, Elements from, int rows, int columns) {
  auto* out = static_cast<To*>(to.data);
  const auto* in = static_cast<const From*>(from.data);
  if constexpr (!std::is_integral_v<From> && (std::is_same_v<To, From> || std::is_same_v<To, Real<From>>)) {
    if (to.step == 1 && from.step > 1 && from.row == 1 && std::min(rows, columns) >= cpu::kWidth<Real<To>>)
      return cpu::copy(cpu::Tile<To>{out, to.row}, cpu::Scalars<From>{in, from.row, from.step}, rows,
                       columns);
  }
  if (to.step == 1 && from.step <= 1 && columns >= 4) {
    const auto chunked = [&]<int kChunk>() {
      return from.step == 0 ? copy_chunks<kChunk, 0, To, From> : copy_chunks<kChunk, 1, To, From>;
    };
    constexpr int kWidest = kVector * 4 / std::min({sizeof(To), sizeof(From), size_t{4}});
    auto copy = chunked.template operator()<kWidest>();
    if (columns < kWidest) copy = chunked.template operator()<kVector>();
    if (columns < kVector) copy = chunked.template operator()<8>();
    if (columns < 8) copy = chunked.template operator()<4>();
    return copy({out, to.row}, {in, from.row}, rows, columns);
  }
  if (columns < kVector && rows > columns)
    to = to.transposed(), from = from.transposed(), std::swap(rows, columns);
  for (int i = 0; i < rows; ++i) {
#pragma GCC unroll 4
    for (int j = 0; j < columns; ++j)
      out[i * to.row + j * to.step] = converted<To>(in[i * from.row + j * from.step]);
  }
}

void copy_elements(const Elements& to, const Elements& from, int rows, int columns) {
  if (to.step != 1 && to.row == 1 && rows >= kVector)
    return copy_elements(to.transposed(), from.transposed(), columns, rows);
  dispatch(to.dtype, [&]<class To>() {
    dispatch(from.dtype, [&]<class From>() { copy_as<To, From>(to, from, rows, columns); });
  });
}

// A rectangle of dimensions 0 and 1, at one place in the others.
struct Region {
  int64_t offsets[Walk::kMaxOperands];  // of that place
  int64_t first[Walk::kMaxRank], size[2];

  Elements of(const Walk& walk, int k, int64_t further = 0) const {
    const int64_t offset =
        offsets[k] + first[0] * walk.strides[0][k] + first[1] * walk.strides[1][k] + further;
    return {static_cast<std::byte*>(walk.data[k]) + offset * size_of(walk.dtypes[k]), walk.dtypes[k],
            walk.strides[1][k], walk.strides[0][k]};
  }
};

// The columns and rows of a patch. Where an operand crosses the rows, it is a square.
std::array<int64_t, 2> patch_size(const Walk& walk, int buffers) {
  bool crosses = false;
  for (int k = 0; k < walk.operands; ++k) crosses |= walk.crossing_dimension(k) == 1;
  const int64_t elements =
      crosses ? kSquareSide * (std::min(walk.sizes[0], walk.sizes[1]) < kShortRow ? 64 : kSquareSide)
              : kPatchElements >> std::min(buffers, 2);
  const int64_t most =
      crosses ? elements / std::min<int64_t>(kSquareSide, walk.sizes[1]) / 64 * 64 : elements;
  const int64_t columns =
      std::min(walk.sizes[0], round_up(ceil_div(walk.sizes[0], ceil_div(walk.sizes[0], most)), 64));
  return {columns, crosses && elements / columns > 16 ? elements / columns / 16 * 16 : elements / columns};
}

// Cuts the walk into regions of at most this size, and calls body(region) for each, on several threads. They
// come in the order of the leader's memory.
template <class Body>
void for_each_region(const Walk& walk, std::array<int64_t, 2> size, const Body& body) {
  const int rank = std::max(walk.rank, 2);
  const auto step = [&](int d) { return d < 2 ? size[d] : 1; };
  const auto steps = [&](int d) { return ceil_div(walk.sizes[d], step(d)); };
  const auto spacing = [&](int d) {
    return static_cast<uint64_t>(step(d) * walk.strides[d][walk.leader] - 1);
  };
  int order[Walk::kMaxRank]{};
  for (int d = 0; d < rank; ++d) {
    int place = d;
    for (; place > 0 && spacing(order[place - 1]) > spacing(d); --place) order[place] = order[place - 1];
    order[place] = d;
  }
  const int64_t count = steps(0) * steps(1) * walk.count(2);
  parallel_for(count, ceil_div(walk.count(), count), [&](int64_t begin, int64_t end) {
    Region r{};
    const auto move = [&](int d, int64_t to) {
      for (int k = 0; d >= 2 && k < walk.operands; ++k)
        r.offsets[k] += (to - r.first[d]) * walk.strides[d][k];
      r.first[d] = to;
    };
    for (int64_t i = 0, rest = begin; i < rank; rest /= steps(order[i++]))
      move(order[i], rest % steps(order[i]) * step(order[i]));
    for (; begin < end; ++begin) {
      for (int d = 0; d < 2; ++d) r.size[d] = std::min(size[d], walk.sizes[d] - r.first[d]);
      body(r);
      for (int i = 0; i < rank; ++i) {
        const int d = order[i];
        move(d, r.first[d] + step(d) < walk.sizes[d] ? r.first[d] + step(d) : 0);
        if (r.first[d] != 0) break;
      }
    }
  });
}

// Runs a patch of single elements, whose steps are 1 or 0, as vectors. A step of 0 must have a vector of
// copies. A row's last vector overlaps the one before it, unless the loop `overwrites` an input.
template <class R>
void run_in_vectors(const Loops& loops, const Patch<R>& elements, bool overwrites) {
  const int places = loops.inputs + loops.outputs * (loops.of_partials != nullptr ? 2 : 1);
  const bool shares_totals = loops.of_partials != nullptr && elements.places[places - 1].row == 0;
  const auto run = [&](int first, int count, int lanes, int counted) {
    const bool goes_down = count < std::min(elements.rows, shares_totals ? 8 : 4);
    Patch<R> patch;
    patch.rows = goes_down ? count : elements.rows, patch.columns = goes_down ? elements.rows : count;
    patch.lanes = lanes, patch.counted = counted, patch.totalled = elements.totalled;
    for (int k = 0; k < places; ++k) {
      const Place<R>& given = elements.places[k];
      Place<R>& place = patch.places[k] = {given.at(0, first), given.row, given.step * lanes};
      if (goes_down) std::swap(place.row, place.step);
    }
    loops.on_cpu<R>().run(loops.formula, patch);
  };
  const int vectors = elements.columns / kVector, rest = elements.columns % kVector;
  if (vectors > 0) run(0, vectors, kVector, 0);
  if (rest == 0) return;
  vectors == 0 || overwrites ? run(vectors * kVector, rest, 1, 0)
                             : run(elements.columns - kVector, 1, kVector, kVector - rest);
}

template <class R>
class Runner {
 public:
  Runner(const Loops& loops, const Plan& plan) : loops_(loops), p_(plan), walk_(plan.walk) {
    const std::span outputs(walk_.data, loops.outputs), inputs(walk_.data + loops.outputs, loops.inputs);
    overwrites_ = std::ranges::find_first_of(outputs, inputs) != outputs.end();
    joins_rows_ = p_.along != 0 && walk_.sizes[0] < kShortRow && walk_.sizes[1] > 1;
    int buffers = 0;
    for (int k = 0; k < walk_.operands; ++k) {
      const bool is_small = is_repeated(k) && (walk_.sizes[0] >= 4 * kVector || walk_.strides[1][k] == 0);
      buffers += is_streamed(k) && !is_in_place(k) && !is_small ? 1 : 0;
    }
    size_ = patch_size(walk_, buffers);
    if (joins_rows_) size_[1] -= size_[1] % kVector;
  }

  void run() const {
    if (p_.along < 0) {
      return for_each_region(walk_, size_, [&](const Region& region) {
        Patch<R> patch;
        run_patch(region, patch);
      });
    }
    if (p_.along == 2) {
      Walk layer = walk_;
      layer.sizes[2] = 1;
      return for_each_region(layer, size_, [&](const Region& region) { reduce_layers(region); });
    }
    const Loops finish = loops_.of_partials();
    const int64_t rows = std::clamp<int64_t>(8 * kPatchElements / p_.run, 1, 64);  // few, if they are long
    for_each_region(walk_, p_.along == 0 ? std::array{p_.run, rows} : std::array{size_[0], p_.run},
                    [&](const Region& region) { reduce(region, finish); });
  }

 private:
  enum Buffer {
    kTotals = Walk::kMaxOperands,
    kLanes = kTotals + kMaxOutputs,
    kBuffers = kLanes + kMaxOutputs
  };

  // The buffers are a cache line more than a power of two apart, so that they fall into different sets of the
  // cache.
  static R* buffer(int index) {
    constexpr int kStride = kSquareSide * kSquareSide + 64 / sizeof(R);
    struct alignas(64) Memory {
      R at[kBuffers][kStride];
    };
    thread_local const std::unique_ptr<Memory> memory = std::make_unique_for_overwrite<Memory>();
    return memory->at[index];
  }

  bool is_streamed(int k) const {
    return walk_.has(k) && (k >= loops_.outputs || (p_.totalled >> k & 1) == 0);
  }
  bool is_repeated(int k) const {
    return k >= loops_.outputs && walk_.has(k) && walk_.strides[0][k] == 0 && !joins_rows_;
  }
  bool is_in_place(int k) const {
    return walk_.dtypes[k] == dtype_of<R>() && walk_.strides[0][k] == 1 &&
           (!joins_rows_ || walk_.strides[1][k] == walk_.sizes[0]);
  }

  Place<R>& totals_of(Patch<R>& patch, int k) const { return patch.places[walk_.operands + k]; }

  void run_patch(const Region& r, Patch<R>& patch) const {
    const int columns = static_cast<int>(r.size[0]), rows = static_cast<int>(r.size[1]);
    const auto buffered = [&](int k) { return Elements{buffer(k), dtype_of<R>(), patch.places[k].row, 1}; };
    for (int k = 0; k < walk_.operands; ++k) {
      if (is_streamed(k) && is_in_place(k)) {
        patch.places[k] = {static_cast<R*>(r.of(walk_, k).data), walk_.strides[1][k], 1};
        continue;
      }
      const bool is_position = !walk_.has(k) && k >= loops_.outputs;
      const bool has_rows =
          joins_rows_ || (is_position ? p_.along == 1 : is_streamed(k) && walk_.strides[1][k] != 0);
      const bool repeats = is_position ? p_.along != 0 && !joins_rows_ : is_repeated(k);
      const int width = repeats ? kVector : columns;
      patch.places[k] = {buffer(k), has_rows ? width : 0, repeats ? 0 : 1};
      if (is_position) {
        number(buffer(k), r, has_rows ? rows : 1, width);
      } else if (k >= loops_.outputs) {
        copy_elements(buffered(k), r.of(walk_, k), has_rows ? rows : 1, width);
      }
    }
    // Down columns, kVector rows are joined at a time, so that each lane stays with one column.
    const int joined = !joins_rows_ ? 1 : p_.along == 1 ? std::min(rows, kVector) : rows;
    patch.rows = rows / joined, patch.columns = columns * joined, patch.totalled = p_.totalled;
    for (int k = 0; k < walk_.operands; ++k) patch.places[k].row *= joined;
    run_in_vectors(loops_, patch, overwrites_);
    for (int k = 0; k < loops_.outputs; ++k) {
      patch.places[k].row /= joined;
      if (is_streamed(k) && !is_in_place(k)) copy_elements(r.of(walk_, k), buffered(k), rows, columns);
    }
  }

  // Writes each element's position along the reduced dimension.
  void number(R* to, const Region& r, int rows, int columns) const {
    const int first = static_cast<int>(r.first[p_.along]);
    const float rate = p_.along == 0 ? 1 : p_.along == 1 ? 1 / static_cast<float>(columns) : 0;
    for (int n = 0; n < rows * columns; ++n)
      to[n] = static_cast<R>(first + static_cast<int>((static_cast<float>(n) + 0.5F) * rate));
  }

  // The region is one part of several rows, or of several columns. Each row has kVector totals, and so has
  // each column if the rows are joined.
  void reduce(const Region& whole, const Loops& finish) const {
    const bool along_row = p_.along == 0;
    const auto count = static_cast<int>(whole.size[1 - p_.along]);
    const int copies = along_row || joins_rows_ ? kVector : 1;
    Patch<R> patch;
    for (int k = 0; k < loops_.outputs; ++k)
      std::fill_n(buffer(kTotals + k), count * copies, loops_.on_cpu<R>().none.at[k]);
    Region r = whole;
    for (int64_t i = 0; i < whole.size[1]; i += r.size[1]) {
      r.first[1] = whole.first[1] + i, r.size[1] = std::min(size_[1], whole.size[1] - i);
      if (joins_rows_ && r.size[1] > kVector) r.size[1] -= r.size[1] % kVector;
      for (int k = 0; k < loops_.outputs; ++k) {
        R* const totals = buffer(kTotals + k);
        totals_of(patch, k) = along_row ? Place<R>{totals + i * kVector, kVector, 0} : Place<R>{totals, 0, 1};
      }
      for (int64_t j = 0; j < whole.size[0]; j += size_[0]) {
        r.first[0] = whole.first[0] + j, r.size[0] = std::min(size_[0], whole.size[0] - j);
        run_patch(r, patch);
      }
    }
    for (int k = 0; k < loops_.outputs; ++k) {
      if ((p_.totalled >> k & 1) == 0) continue;
      if (k % finish.outputs == 0 && copies > 1) fold(k, finish, count);
      const Elements out = whole.of(walk_, k, whole.first[p_.along] / p_.run * p_.part_strides[k]);
      put_totals(k, along_row ? out.transposed() : out, 1, count);
    }
  }

  // Each element of the region has a total, along dimension 2.
  void reduce_layers(const Region& whole) const {
    const int columns = static_cast<int>(whole.size[0]), rows = static_cast<int>(whole.size[1]);
    Patch<R> patch;
    for (int k = 0; k < loops_.outputs; ++k) {
      totals_of(patch, k) = {buffer(kTotals + k), columns, 1};
      std::fill_n(buffer(kTotals + k), rows * columns, loops_.on_cpu<R>().none.at[k]);
    }
    for (Region r = whole; r.first[2] < walk_.sizes[2]; ++r.first[2]) {
      run_patch(r, patch);
      for (int k = 0; k < walk_.operands; ++k) r.offsets[k] += walk_.strides[2][k];
    }
    for (int k = 0; k < loops_.outputs; ++k) put_totals(k, whole.of(walk_, k), rows, columns);
  }

  void put_totals(int k, const Elements& out, int rows, int columns) const {
    if ((p_.totalled >> k & 1) == 0) return;
    R* totals = buffer(kTotals + k);
    for (int j = 0; p_.scale != 1 && j < rows * columns; ++j) totals[j] *= static_cast<R>(p_.scale);
    copy_elements(out, {totals, dtype_of<R>(), columns, 1}, rows, columns);
  }

  // Combines the kVector totals of each of `count` rows or columns, for the outputs from `first` on that are
  // combined together.
  void fold(int first, const Loops& finish, int count) const {
    Patch<R> patch;
    patch.rows = kVector, patch.columns = count;
    for (int k = 0; k < finish.outputs; ++k) {
      R *const totals = buffer(kTotals + first + k), *const lanes = buffer(kLanes + k);
      copy_as<R, R>({lanes, {}, count, 1},
                    p_.along == 0 ? Elements{totals, {}, 1, kVector} : Elements{totals, {}, count, 1},
                    kVector, count);
      std::fill_n(totals, count, finish.on_cpu<R>().none.at[k]);
      patch.places[k] = patch.places[2 * finish.outputs + k] = {totals, 0, 1};
      patch.places[finish.outputs + k] = {lanes, count, 1};
    }
    run_in_vectors(finish, patch, false);
  }

  const Loops& loops_;
  const Plan& p_;
  const Walk& walk_;
  bool joins_rows_;
  bool overwrites_;
  std::array<int64_t, 2> size_{};
};

}  // namespace

void arrange_for_cpu(Plan& p) {
  Walk& walk = p.walk;
  for (int k = 0; p.along != 1 && k < walk.operands; ++k) {
    if (const int d = walk.crossing_dimension(k); d > 1) walk.swap_dimensions(1, d);
  }
  // A patch should be large enough to be worth its calls, and should not skip from one short row to a distant
  // one. A reduced row should fill a vector.
  const auto longest =
      static_cast<int>(std::max_element(walk.sizes + 2, walk.sizes + Walk::kMaxRank) - walk.sizes);
  const bool skips = walk.strides[1][walk.leader] > walk.strides[2][walk.leader];
  if (p.along == 1 && walk.sizes[0] < (skips ? 8 * kShortRow : kShortRow) && walk.sizes[1] <= 256 &&
      walk.sizes[0] * walk.sizes[2] >= 128 && walk.sizes[0] * walk.count(2) >= 4 * kPatchElements) {
    walk.swap_dimensions(1, p.along = 2);
  } else if (walk.sizes[0] * walk.sizes[1] < (p.along < 0 ? 128 : 1024) &&
             walk.sizes[longest] > 4 * walk.sizes[1]) {
    walk.swap_dimensions(1, longest);
    if (p.along == 1) walk.swap_dimensions(p.along = 2, longest);
  }
  if (p.along == 0 && walk.sizes[0] < 3 * kVector && walk.sizes[1] > walk.sizes[0])
    walk.swap_dimensions(0, p.along = 1);
  if (p.along < 0) return;
  // Parts spread a long reduction over the threads, and limit its rounding error.
  const int64_t length = walk.sizes[p.along];
  const int64_t usual = p.along == 0 ? 8 * kPatchElements : walk.sizes[0] < kShortRow ? 128 * kVector : 128;
  p.run = length <= 2 * usual || p.along == 2 ? length : usual;
  p.parts = ceil_div(length, p.run);
}

void PlannedLoops::cpu() const {
  real == DType::f32   ? Runner<float>(loops, plan).run()
  : real == DType::f64 ? Runner<double>(loops, plan).run()
                       : Runner<int32_t>(loops, plan).run();
}

void copy_on_cpu(const Walk& walk) {
  for_each_region(walk, patch_size(walk, 0), [&](const Region& r) {
    copy_elements(r.of(walk, 0), r.of(walk, 1), static_cast<int>(r.size[1]), static_cast<int>(r.size[0]));
  });
}

}  // namespace ft::detail
