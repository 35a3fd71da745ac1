// Runs a formula on the CPU, one patch of dimensions 0 and 1 at a time. An operand that has another dtype
// than the arithmetic, or strided rows, passes through a buffer in the first-level cache.
#include "flashtape/core/cpu_vectors.h"
#include "flashtape/core/map_devices.h"

namespace ft::detail {
namespace {

constexpr int kPatchElements = 4096;
constexpr int kSquareSide = 128;  // of a patch in which an operand is transposed
constexpr int kShortRow = 32;     // Shorter rows are joined, so that they fill vectors.
constexpr int kMostLanes = 256;   // totals for each row, in a reduction along rows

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
    const auto copy = columns < 8         ? chunked.template operator()<4>()
                      : columns < kVector ? chunked.template operator()<8>()
                                          : chunked.template operator()<kVector>();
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

template <class R>
class Runner {
 public:
  Runner(const Loops& loops, const Plan& plan) : loops_(loops), p_(plan), walk_(plan.walk) {
    const std::span outputs(walk_.data, loops.outputs), inputs(walk_.data + loops.outputs, loops.inputs);
    can_overlap_ = std::ranges::find_first_of(outputs, inputs) == outputs.end();
    joins_rows_ = p_.along != 0 && walk_.sizes[0] < kShortRow && walk_.sizes[1] > 1;
    int buffers = 0;
    for (int k = 0; k < walk_.operands; ++k) {
      has_repeats_ |= is_repeated(k);
      const bool is_small = is_repeated(k) && (walk_.sizes[0] >= 2 * kRepeats || walk_.strides[1][k] == 0);
      buffers += is_streamed(k) && !is_in_place(k) && !is_small ? 1 : 0;
    }
    size_ = patch_size(walk_, buffers);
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
    const int64_t length = walk_.sizes[0];
    const int lanes = static_cast<int>(p_.along == 1    ? size_[0]
                                       : length >= 2048 ? kMostLanes
                                       : length >= 256  ? 64
                                                        : std::min<int64_t>(length, kVector));
    for_each_region(walk_,
                    p_.along == 0 ? std::array<int64_t, 2>{p_.run, kPatchElements / std::max(lanes, 64)}
                                  : std::array{size_[0], p_.run},
                    [&](const Region& region) { reduce(region, lanes, finish); });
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

  void run_patch(const Region& r, Patch<R>& patch) const {
    const int columns = static_cast<int>(r.size[0]), rows = static_cast<int>(r.size[1]);
    patch.columns = joins_rows_ ? rows * columns : columns, patch.rows = joins_rows_ ? 1 : rows;
    patch.totalled = p_.totalled;
    if (p_.along < 0) {
      patch.lanes = has_repeats_ ? kRepeats : patch.columns;
      patch.rest = can_overlap_ && patch.columns > kVector ? patch.columns % kVector : 0;
    }
    const auto buffered = [&](int k) { return Elements{patch.data[k], dtype_of<R>(), patch.strides[k], 1}; };
    for (int k = 0; k < walk_.operands; ++k) {
      if (is_streamed(k) && is_in_place(k)) {
        patch.data[k] = static_cast<R*>(r.of(walk_, k).data), patch.strides[k] = walk_.strides[1][k];
        continue;
      }
      const bool is_position = !walk_.has(k) && k >= loops_.outputs;
      const bool has_rows =
          joins_rows_ || (is_position ? p_.along == 1 : is_streamed(k) && walk_.strides[1][k] != 0);
      patch.repeated[k] = is_repeated(k);
      const int width = patch.repeated[k] ? std::min(columns, std::max(patch.lanes, kRepeats)) : columns;
      patch.data[k] = buffer(k), patch.strides[k] = has_rows ? width : 0;
      if (is_position) {
        number(patch.data[k], r, has_rows ? rows : 1, columns);
      } else if (k >= loops_.outputs) {
        copy_elements(buffered(k), r.of(walk_, k), has_rows ? rows : 1, width);
      }
    }
    loops_.on_cpu<R>().run(loops_.formula, patch);
    for (int k = 0; k < loops_.outputs; ++k) {
      if (is_streamed(k) && !is_in_place(k)) copy_elements(r.of(walk_, k), buffered(k), rows, columns);
    }
  }

  // Writes each element's position along the reduced dimension.
  void number(R* to, const Region& r, int rows, int columns) const {
    const int first = static_cast<int>(r.first[p_.along]), step = p_.along == 0, down = p_.along == 1;
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < columns; ++j) to[i * columns + j] = static_cast<R>(first + i * down + j * step);
    }
  }

  // The region is one part of several rows, or of several columns.
  void reduce(const Region& whole, int lanes, const Loops& finish) const {
    const bool along_row = p_.along == 0;
    const auto count = static_cast<int>(whole.size[1 - p_.along]);
    const int copies = joins_rows_ ? kVector : 1;  // of each column's total
    Patch<R> patch;
    patch.lanes = along_row ? lanes : copies * count, patch.totals_stride = along_row ? lanes : 0;
    for (int k = 0; k < loops_.outputs; ++k)
      std::fill_n(buffer(kTotals + k), count * (along_row ? lanes : copies), loops_.on_cpu<R>().none.at[k]);
    Region r = whole;
    for (int64_t i = 0; i < whole.size[1]; i += size_[1]) {
      r.first[1] = whole.first[1] + i, r.size[1] = std::min(size_[1], whole.size[1] - i);
      for (int k = 0; k < loops_.outputs; ++k)
        patch.totals[k] = buffer(kTotals + k) + i * patch.totals_stride;
      for (int64_t j = 0; j < whole.size[0]; j += size_[0]) {
        r.first[0] = whole.first[0] + j, r.size[0] = std::min(size_[0], whole.size[0] - j);
        run_patch(r, patch);
      }
    }
    for (int k = 0; k < loops_.outputs; ++k) {
      if ((p_.totalled >> k & 1) == 0) continue;
      if (k % finish.outputs == 0) {
        const int left = std::min(lanes, kVector);
        if (along_row && lanes > left) fold(k, finish, {count, lanes, lanes, 1}, left, left);
        if (along_row) fold(k, finish, {left, count, 1, left}, count, 0);
        if (copies > 1) fold(k, finish, {copies, count, count, 1}, count, 0);
      }
      const Elements out = whole.of(walk_, k, whole.first[p_.along] / p_.run * p_.part_strides[k]);
      put_totals(k, along_row ? out.transposed() : out, 1, count);
    }
  }

  // Each element of the region has a total, along dimension 2.
  void reduce_layers(const Region& whole) const {
    const int columns = static_cast<int>(whole.size[0]), rows = static_cast<int>(whole.size[1]);
    Patch<R> patch;
    patch.lanes = rows * columns, patch.totals_stride = columns;
    for (int k = 0; k < loops_.outputs; ++k)
      std::fill_n(patch.totals[k] = buffer(kTotals + k), patch.lanes, loops_.on_cpu<R>().none.at[k]);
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

  struct Layout {
    int rows, columns, row, step;
  };

  // Combines totals into fewer, as Patch says, for the outputs from `first` on that are combined together.
  static void fold(int first, const Loops& finish, const Layout& from, int lanes, int totals_stride) {
    Patch<R> patch;
    patch.rows = from.rows, patch.columns = from.columns, patch.lanes = lanes,
    patch.totals_stride = totals_stride;
    for (int k = 0, in = finish.outputs; k < finish.outputs; ++k, ++in) {
      patch.totals[k] = buffer(kTotals + first + k);
      patch.data[in] = buffer(kLanes + k), patch.strides[in] = from.columns;
      copy_as<R, R>({patch.data[in], {}, from.columns, 1}, {patch.totals[k], {}, from.row, from.step},
                    from.rows, from.columns);
      std::fill_n(patch.totals[k], (from.rows - 1) * totals_stride + lanes, finish.on_cpu<R>().none.at[k]);
    }
    finish.on_cpu<R>().run(finish.formula, patch);
  }

  const Loops& loops_;
  const Plan& p_;
  const Walk& walk_;
  bool joins_rows_;
  bool has_repeats_ = false;
  bool can_overlap_;  // whether an element may be computed twice, because no output is also an input
  std::array<int64_t, 2> size_{};
};

}  // namespace

void arrange_for_cpu(Plan& p) {
  Walk& walk = p.walk;
  for (int k = 0; p.along != 1 && k < walk.operands; ++k) {
    if (const int d = walk.crossing_dimension(k); d > 1) walk.swap_dimensions(1, d);
  }
  // A patch should be large enough to be worth its calls, and a reduced row should fill a vector.
  const auto longest =
      static_cast<int>(std::max_element(walk.sizes + 2, walk.sizes + Walk::kMaxRank) - walk.sizes);
  if (p.along == 1 && walk.sizes[0] < kShortRow && walk.sizes[1] <= 256 &&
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
  const int64_t usual = p.along == 0 ? 128 * kMostLanes : walk.sizes[0] < kShortRow ? 128 * kVector : 128;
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
