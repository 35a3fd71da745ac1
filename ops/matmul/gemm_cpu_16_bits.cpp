// The CPU's product of bf16 or f16 matrices. A thread gathers a block of c as f32 sums over the whole depth,
// and then rounds it once. The order of a sum depends on k alone, so results are the same on any number of
// threads.
//
// A multiplier says how operands are packed and multiplied: Widening below, or one from cpu_bf16.h.
#include <numeric>

#include "flashtape/ops/matmul/cpu_bf16.h"
#include "flashtape/ops/matmul/gemm_cpu.h"

namespace ft::detail::cpu {
namespace {

// Widens the operands to f32 as it packs them, which any processor can do.
template <class T>
struct Widening {
  using Element = T;
  static constexpr int kStripRows = kBlockRows;  // what multiply() takes at a time
  static constexpr int kBandRows = kPackedRows;  // what pack_a() takes at a time
  static constexpr int kBlockDepth = kMostDepth;
  static constexpr int kFewRows = 24;  // up to which packing b costs more than it gains

  // The floats that a packed row of a takes. A packed column of b takes no more.
  static int packed_length(int depth) { return round_up(depth, kLine) + kLine; }

  static void pack_a(float* to, Scalars<T> a, int rows, int depth) {
    copy(Tile<float>{to, packed_length(depth)}, a, rows, depth);
  }
  static void pack_b(float* to, Scalars<T> b, int depth, int columns) { pack_panels(to, b, depth, columns); }

  // sums = a b, or with `adds`, sums += a b.
  [[gnu::noinline]] static void multiply(Tile<float> sums, bool adds, float* a, float* b, int rows,
                                         int columns, int depth) {
    for (int j = 0; j < columns; j += kPanel<float>) {
      multiply_rows(Scalars<float>{a, packed_length(depth), 1}, Tile<float>{b + j * depth, kPanel<float>}, 0,
                    rows, depth, [=](int i, int lane, Vector<float> more) {
                      float* to = sums[i] + j + lane;
                      store_vector(to, adds ? load_vector(to) + more : more);
                    });
    }
  }
};

// Calls f<Multiplier>() with the fastest multiplier that this processor has for the dtype.
template <class F>
void dispatch_multiplier(DType dtype, const F& f) {
  if (dtype == DType::f16) return f.template operator()<Widening<Float16>>();
#ifdef FLASHTAPE_HAS_BF16_MULTIPLIERS
  if (Amx::is_permitted()) return f.template operator()<Amx>();
  if (Avx512Bf16::beats_f32()) return f.template operator()<Avx512Bf16>();
#endif
  f.template operator()<Widening<BFloat16>>();
}

// Rows and columns of one of the batch's products.
struct Block {
  int64_t product, row, column;
  int rows, columns;
};

// How c is cut into blocks, and a thread's workspace into a's band, b's block and the sums.
template <class Multiplier>
struct Cuts {
  static constexpr int kUnit = 32;  // of widths and depths: whole panels and whole AMX tiles
  // Heights are whole strips, and whole vectors for a transposing copy.
  static constexpr int kRowUnit = std::lcm(Multiplier::kStripRows, kWidth<float>);
  static constexpr int kMostRows = 512, kMostColumns = 384;

  explicit Cuts(const Gemm& g) : depth(even_piece(g.k, Multiplier::kBlockDepth, kUnit)) {
    const int64_t length = Multiplier::packed_length(depth);
    const auto [share_height, share_width] = share_of_a_thread(g);
    height = even_piece(share_height, kMostRows, kRowUnit);
    // b's block stays in the second-level cache.
    const int64_t columns_in_cache = cache_bytes() * 3 / 8 / (length * int64_t{sizeof(float)});
    width = even_piece(share_width, std::min<int64_t>(kMostColumns, columns_in_cache), kUnit);
    down = ceil_div(g.m, height);
    across = ceil_div(g.n, width);
    blocks = g.batch.count() * down * across;
    threads = std::min<int64_t>(thread_count(), blocks);
    a_size = std::min(height, Multiplier::kBandRows) * length;
    b_size = width * length;
    sums_stride = width + kLine;
    workspace = a_size + b_size + (g.k > depth ? height : Multiplier::kStripRows) * sums_stride;
  }

  // The rows and columns for each thread that take least time, counting both products and packing.
  static std::pair<int64_t, int64_t> share_of_a_thread(const Gemm& g) {
    constexpr int64_t kPackingCost = 64;  // of an element, in multiply-adds
    const int64_t parts = ceil_div<int64_t>(thread_count(), g.batch.count());
    std::pair<int64_t, int64_t> best;
    int64_t least = INT64_MAX;
    for (int64_t across = 1; across <= parts; ++across) {
      const int64_t height = round_up(ceil_div(g.m, parts / across), kRowUnit);
      const int64_t width = round_up(ceil_div(g.n, across), kUnit);
      const int64_t packed = height * ceil_div(width, kMostColumns) + width * ceil_div(height, kMostRows);
      const int64_t cost = height * width + kPackingCost * packed;
      if (cost >= least) continue;
      least = cost;
      best = {height, width};
    }
    return best;
  }

  Block block(const Gemm& g, int64_t index) const {
    const int64_t row = index / across % down * height, column = index % across * width;
    return {.product = index / across / down,
            .row = row,
            .column = column,
            .rows = static_cast<int>(std::min<int64_t>(height, g.m - row)),
            .columns = static_cast<int>(std::min<int64_t>(width, g.n - column))};
  }

  int depth, height, width;                        // of a block
  int64_t down, across, blocks, threads;           // counts
  int64_t a_size, b_size, sums_stride, workspace;  // in floats
};

// c = scale * sums + bias + the residual or c itself, and then its GELU. `first` is the offset in c.
template <class Out>
[[gnu::noinline]] void write_strip(const Gemm& g, int64_t first, int64_t column, Tile<float> sums, int rows,
                                   int columns) {
  const auto at = [](const void* data, int64_t offset) {
    return data != nullptr ? static_cast<const Out*>(data) + offset : nullptr;
  };
  const Tile<Out> c{static_cast<Out*>(g.batch.data[0]) + first, g.n};
  const Out* bias = at(g.bias, column);
  const auto scale = static_cast<float>(g.scale);
  for (int i = 0; i < rows; ++i) {
    Out* to = c[i];
    const float* from = sums[i];
    const Out* addend = g.accumulate ? to : at(g.residual, first + i * g.n);
#pragma omp simd
    for (int j = 0; j < columns; ++j) {
      float value = from[j] * scale;
      if (addend != nullptr) value += widen(addend[j]);
      if (bias != nullptr) value += widen(bias[j]);
      to[j] = narrow<Out>(value);
    }
  }
  if (g.gelu != nullptr) apply_gelu<Out>({static_cast<Out*>(g.gelu) + first, g.n}, c, rows, columns);
}

// For each piece of the depth: packs b's block, and runs a's strips past it.
template <class Multiplier>
void multiply_block(const Gemm& g, const Cuts<Multiplier>& cuts, const Block& block, float* workspace) {
  using T = typename Multiplier::Element;
  int64_t at[3];
  g.batch.locate(block.product, at);
  const Scalars<T> a = scalars_of(static_cast<const T*>(g.batch.data[1]) + at[1], g.a).from(block.row);
  const Scalars<T> b = scalars_of(static_cast<const T*>(g.batch.data[2]) + at[2], g.b).from(0, block.column);
  float* const packed_a = workspace;
  float* const packed_b = packed_a + cuts.a_size;
  const Tile<float> sums{packed_b + cuts.b_size, cuts.sums_stride};
  const auto write = g.out == DType::f32 ? write_strip<float> : write_strip<T>;

  for (int64_t k = 0; k < g.k; k += cuts.depth) {
    const int depth = static_cast<int>(std::min<int64_t>(cuts.depth, g.k - k));
    Multiplier::pack_b(packed_b, b.from(k), depth, block.columns);
    for (int i = 0; i < block.rows; i += Multiplier::kStripRows) {
      const int in_band = i % Multiplier::kBandRows, rows = std::min(Multiplier::kStripRows, block.rows - i);
      if (in_band == 0)
        Multiplier::pack_a(packed_a, a.from(i, k), std::min(Multiplier::kBandRows, block.rows - i), depth);
      // If one pass covers the depth, no sums need to be kept, and all strips use the same memory.
      const Tile<float> strip = sums.from(g.k > cuts.depth ? i : 0);
      Multiplier::multiply(strip, k > 0, packed_a + in_band * Multiplier::packed_length(depth), packed_b,
                           rows, block.columns, depth);
      if (k + depth == g.k)
        write(g, at[0] + (block.row + i) * g.n + block.column, block.column, strip, rows, block.columns);
    }
  }
}

}  // namespace

int few_rows_in_16_bits(DType dtype) {
  int rows = 0;
  dispatch_multiplier(dtype, [&]<class Multiplier>() { rows = Multiplier::kFewRows; });
  return rows;
}

Tensor workspace_for_16_bits(const Gemm& g) {
  Tensor workspace;
  dispatch_multiplier(g.in, [&]<class Multiplier>() {
    const Cuts<Multiplier> cuts(g);
    workspace = Tensor::empty({cuts.threads, cuts.workspace}, DType::f32);
  });
  return workspace;
}

void multiply_16_bits(const Gemm& g) {
  auto* workspace = g.workspace.mutable_data<float>();
  dispatch_multiplier(g.in, [&]<class Multiplier>() {
    const Cuts<Multiplier> cuts(g);
    const int64_t cost = cuts.blocks / cuts.threads * cuts.height * cuts.width * g.k / 16;
    parallel_for(cuts.threads, cost, [&](int64_t begin, int64_t end) {
      [[maybe_unused]] const Multiplier registers{};  // AMX sets up this thread's tile registers here.
      for (int64_t i = cuts.blocks * begin / cuts.threads; i < cuts.blocks * end / cuts.threads; ++i)
        multiply_block(g, cuts, cuts.block(g, i), workspace + begin * cuts.workspace);
    });
  });
}

}  // namespace ft::detail::cpu
