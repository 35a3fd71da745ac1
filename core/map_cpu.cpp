// Runs a formula on the CPU, one patch of dimensions 0 and 1 at a time. An operand that has another dtype
// than the arithmetic, or strided rows, passes through a buffer in the first-level cache.
#include <numeric>

#include "flashtape/core/cpu_vectors.h"
#include "flashtape/core/map_devices.h"

namespace ft::detail {
namespace {

constexpr int kPatchElements = 4096, kShortRow = 16;
// A reduction along rows keeps up to this many totals for each of that many rows.
constexpr int kMostLanes = 64, kRowsAtOnce = kPatchElements / kMostLanes;

// A matrix of any dtype.
struct Elements {
  void* data;
  DType dtype;
  int64_t row, step;

  Elements transposed() const { return {data, dtype, step, row}; }
};

template <class To, class From>
void copy_as(const Elements to, const Elements from, int rows, int columns) {
  auto* out = static_cast<To*>(to.data);
  const auto* in = static_cast<const From*>(from.data);
  if constexpr (!std::is_integral_v<From> && (std::is_same_v<To, From> || std::is_same_v<To, Real<From>>)) {
    if (to.step == 1 && from.step > 1 && from.row == 1)
      return cpu::copy(cpu::Tile<To>{out, to.row}, cpu::Scalars<From>{in, from.row, from.step}, rows,
                       columns);
  }
  const auto converted = [](From x) {
    if constexpr (std::is_same_v<To, From>)
      return x;
    else
      return narrow<To>(widen(x));
  };
  for (int i = 0; i < rows; ++i, out += to.row, in += from.row) {
    if (to.step == 1 && from.step == 0) {
      std::fill_n(out, columns, converted(*in));
    } else if (to.step == 1 && from.step == 1) {
#pragma omp simd
      for (int j = 0; j < columns; ++j) out[j] = converted(in[j]);
    } else {
      for (int j = 0; j < columns; ++j) out[j * to.step] = converted(in[j * from.step]);
    }
  }
}

void copy_elements(const Elements& to, const Elements& from, int rows, int columns) {
  if (to.step != 1 && to.row == 1 && rows >= kShortRow)
    return copy_elements(to.transposed(), from.transposed(), columns, rows);
  dispatch(to.dtype, [&]<class To>() {
    dispatch(from.dtype, [&]<class From>() { copy_as<To, From>(to, from, rows, columns); });
  });
}

// A rectangle of dimensions 0 and 1, at one place in the others.
struct Region {
  int64_t offsets[Walk::kMaxOperands];
  int64_t first[2], size[2];

  Elements of(const Walk& walk, int k, int64_t further = 0) const {
    const int64_t offset =
        offsets[k] + first[0] * walk.strides[0][k] + first[1] * walk.strides[1][k] + further;
    return {static_cast<std::byte*>(walk.data[k]) + offset * size_of(walk.dtypes[k]), walk.dtypes[k],
            walk.strides[1][k], walk.strides[0][k]};
  }
};

// The columns and rows of a patch. Where an operand crosses the rows, it is a square.
std::array<int64_t, 2> patch_size(const Walk& walk, bool has_buffers) {
  bool crosses = false;
  for (int k = 0; k < walk.operands; ++k) crosses |= walk.crossing_dimension(k) == 1;
  const int64_t elements = has_buffers && !crosses ? kPatchElements / 4 : kPatchElements;
  const int64_t most = crosses ? elements / std::min<int64_t>(64, walk.sizes[1]) / 64 * 64 : elements;
  const int64_t columns =
      std::min(walk.sizes[0], round_up(ceil_div(walk.sizes[0], ceil_div(walk.sizes[0], most)), kMostLanes));
  return {columns, crosses && elements / columns > 16 ? elements / columns / 16 * 16 : elements / columns};
}

// Cuts the walk into regions of at most this size, and calls body(region) for each, on several threads.
template <class Body>
void for_each_region(const Walk& walk, std::array<int64_t, 2> size, const Body& body) {
  const int64_t across = ceil_div(walk.sizes[0], size[0]), down = ceil_div(walk.sizes[1], size[1]);
  const int64_t count = across * down * walk.count(2);
  parallel_for(count, ceil_div(walk.count(), count), [&](int64_t begin, int64_t end) {
    Region r{{}, {begin % across * size[0], begin / across % down * size[1]}, {}};
    int64_t outer = begin / across / down;
    walk.locate(outer, r.offsets, 2);
    for (; begin < end; ++begin) {
      for (int d = 0; d < 2; ++d) r.size[d] = std::min(size[d], walk.sizes[d] - r.first[d]);
      body(r);
      for (int d = 0; d < 2 && (r.first[d] += size[d]) >= walk.sizes[d]; ++d) {
        r.first[d] = 0;
        if (d == 1) walk.locate(++outer, r.offsets, 2);
      }
    }
  });
}

template <class R>
const CpuLoop<R>& loop_of(const Loops& loops) {
  return std::get<const CpuLoop<R>&>(std::tie(loops.floats, loops.doubles, loops.integers));
}

template <class R>
class Runner {
 public:
  Runner(const Loops& loops, const Plan& plan) : loops_(loops), p_(plan), walk_(plan.walk) {
    bool has_buffers = false;
    for (int k = 0; k < walk_.operands; ++k) has_buffers |= is_streamed(k) && !is_in_place(k);
    size_ = patch_size(walk_, has_buffers);
  }

  void run() const {
    if (p_.along < 0) {
      return for_each_region(walk_, size_, [&](const Region& region) {
        Patch<R> patch;
        run_patch(region, patch);
      });
    }
    const Loops finish = loops_.of_partials();
    for_each_region(
        walk_, p_.along == 0 ? std::array<int64_t, 2>{p_.run, kRowsAtOnce} : std::array{size_[0], p_.run},
        [&](const Region& region) { reduce(region, finish); });
  }

 private:
  enum Buffer {
    kTotals = Walk::kMaxOperands,
    kLanes = kTotals + kMaxOutputs,
    kBuffers = kLanes + kMaxOutputs
  };

  // The buffers are a cache line more than 4 KiB apart, so that they fall into different sets of the cache.
  static R* buffer(int index) {
    constexpr int kStride = kPatchElements + 64 / sizeof(R);
    struct alignas(64) Memory {
      R at[kBuffers][kStride];
    };
    thread_local const std::unique_ptr<Memory> memory = std::make_unique_for_overwrite<Memory>();
    return memory->at[index];
  }

  bool is_streamed(int k) const {
    return walk_.has(k) && (k >= loops_.outputs || (p_.totalled >> k & 1) == 0);
  }
  bool is_in_place(int k) const { return walk_.dtypes[k] == dtype_of<R>() && walk_.strides[0][k] == 1; }

  void run_patch(const Region& r, Patch<R>& patch) const {
    const int columns = patch.columns = static_cast<int>(r.size[0]),
              rows = patch.rows = static_cast<int>(r.size[1]);
    const auto buffered = [&](int k) { return Elements{patch.data[k], dtype_of<R>(), patch.strides[k], 1}; };
    for (int k = 0; k < walk_.operands; ++k) {
      if (is_streamed(k) && is_in_place(k)) {
        patch.data[k] = static_cast<R*>(r.of(walk_, k).data), patch.strides[k] = walk_.strides[1][k];
        continue;
      }
      const bool is_position = !walk_.has(k) && k >= loops_.outputs;
      const bool has_rows = is_position ? p_.along == 1 : is_streamed(k) && walk_.strides[1][k] != 0;
      patch.data[k] = buffer(k), patch.strides[k] = has_rows ? columns : 0;
      if (is_position) {
        number(patch.data[k], r, has_rows ? rows : 1, columns);
      } else if (k >= loops_.outputs) {
        copy_elements(buffered(k), r.of(walk_, k), has_rows ? rows : 1, columns);
      }
    }
    loop_of<R>(loops_).run(loops_.formula, patch);
    for (int k = 0; k < loops_.outputs; ++k) {
      if (is_streamed(k) && !is_in_place(k)) copy_elements(r.of(walk_, k), buffered(k), rows, columns);
    }
  }

  // Writes each element's position along the reduced dimension.
  void number(R* to, const Region& r, int rows, int columns) const {
    const int first = static_cast<int>(r.first[p_.along]), step = 1 - p_.along;
    for (int i = 0; i < rows; ++i) {
      for (int j = 0; j < columns; ++j) to[i * columns + j] = static_cast<R>(first + i + j * step);
    }
  }

  // The region is one part of several rows, or of several columns.
  void reduce(const Region& whole, const Loops& finish) const {
    const bool along_row = p_.along == 0;
    const auto count = static_cast<int>(whole.size[1 - p_.along]);
    const int lanes = static_cast<int>(
        !along_row ? count : std::min<int64_t>(whole.size[0], whole.size[0] < 512 ? 16 : kMostLanes));
    Patch<R> patch;
    patch.lanes = lanes, patch.totals_stride = along_row ? lanes : 0;
    for (int k = 0; k < loops_.outputs; ++k)
      std::fill_n(buffer(kTotals + k), along_row ? count * lanes : count, loop_of<R>(loops_).none.at[k]);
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
      if (along_row && k % finish.outputs == 0) combine_lanes(k, count, lanes, finish);
      R* totals = buffer(kTotals + k);
      for (int j = 0; p_.scale != 1 && j < count; ++j) totals[j] *= static_cast<R>(p_.scale);
      const Elements out = whole.of(walk_, k, whole.first[p_.along] / p_.run * p_.part_strides[k]);
      copy_elements(along_row ? out.transposed() : out, {totals, dtype_of<R>(), 0, 1}, 1, count);
    }
  }

  // Turns the totals [rows, lanes] into [rows], for the outputs from `first` on that are combined together.
  static void combine_lanes(int first, int rows, int lanes, const Loops& finish) {
    Patch<R> patch;
    patch.rows = lanes, patch.columns = patch.lanes = rows, patch.totals_stride = 0;
    for (int k = 0, in = finish.outputs; k < finish.outputs; ++k, ++in) {
      patch.totals[k] = buffer(kTotals + first + k), patch.data[in] = buffer(kLanes + k),
      patch.strides[in] = rows;
      copy_elements({patch.data[in], dtype_of<R>(), rows, 1}, {patch.totals[k], dtype_of<R>(), 1, lanes},
                    lanes, rows);
      std::fill_n(patch.totals[k], rows, loop_of<R>(finish).none.at[k]);
    }
    loop_of<R>(finish).run(finish.formula, patch);
  }

  const Loops& loops_;
  const Plan& p_;
  const Walk& walk_;
  std::array<int64_t, 2> size_{};
};

}  // namespace

void arrange_for_cpu(Plan& p) {
  Walk& walk = p.walk;
  for (int k = 0; p.along != 1 && k < walk.operands; ++k) {
    if (const int d = walk.crossing_dimension(k); d > 1) walk.swap_dimensions(1, d);
  }
  if (walk.sizes[0] < kShortRow && walk.sizes[1] > walk.sizes[0]) {  // Vectors need the longer of the two.
    walk.swap_dimensions(0, 1);
    if (p.along >= 0) p.along = 1 - p.along;
  }
  if (p.along < 0) return;
  // Parts spread a long reduction over the threads, and limit its rounding error.
  const int64_t length = walk.sizes[p.along];
  const int64_t usual = p.along == 0 ? 256 * kMostLanes : std::max<int64_t>(128, 4096 / walk.sizes[0]);
  p.run = length <= 2 * usual ? length : usual;
  p.parts = ceil_div(length, p.run);
}

void PlannedLoops::cpu() const {
  real == DType::f32   ? Runner<float>(loops, plan).run()
  : real == DType::f64 ? Runner<double>(loops, plan).run()
                       : Runner<int32_t>(loops, plan).run();
}

void BlockedCopy::cpu() const {
  const Walk& walk = plan.walk;
  for_each_region(walk, patch_size(walk, false), [&](const Region& r) {
    copy_elements(r.of(walk, 0), r.of(walk, 1), static_cast<int>(r.size[1]), static_cast<int>(r.size[0]));
  });
}

}  // namespace ft::detail
