// The tuned f32 product. Each thread computes its own tiles of c, so results repeat exactly. It packs a block
// of b into panels that stay in the second-level cache, and runs a few rows of a at a time past all of them.
#include "flashtape/ops/matmul/gemm_cpu.h"

namespace ft::detail {
namespace {

using namespace cpu;

// How a product is cut into tiles for the threads, and a tile into blocks for the caches.
struct Cuts {
  // By rows while they are many: other ops divide by rows too, so a thread finds its own in its cache.
  explicit Cuts(const Gemm& g) {
    const auto element_bytes = static_cast<int64_t>(size_of(g.in));
    const int64_t panel = kPanel<std::byte> / element_bytes;
    const int64_t parts = ceil_div<int64_t>(thread_count(), g.batch.count());
    int64_t across = 1;
    for (int64_t more = 2; more <= std::min(parts, g.n / panel) && g.m * across < 192 * parts; ++more)
      across = parts % more == 0 ? more : across;
    height = round_up(ceil_div(g.m, parts / across), kBlockRows);
    width = round_up(ceil_div(g.n, across), panel);
    depth = even_piece(g.k, kMostDepth, kLine);
    block_width = even_piece(width, cache_bytes() * 3 / 8 / element_bytes / depth, panel);
    tiles = g.batch.count() * ceil_div(g.m, height) * ceil_div(g.n, width);
    threads = std::min<int64_t>(thread_count(), tiles);
    workspace = depth * block_width + (g.a.transposed ? kPackedRows * (depth + kLine) : 0);
  }

  int64_t height, width, depth, block_width, tiles, threads, workspace;
};

// c = scale * sums + addend + bias, where either may be null.
template <class R>
struct Output {
  R* c;
  const R *addend, *bias;
  int64_t stride;
  R scale;

  Output from(int64_t i, int64_t j) const {
    return {c + i * stride + j, addend != nullptr ? addend + i * stride + j : nullptr,
            bias != nullptr ? bias + j : nullptr, stride, scale};
  }

  template <class Sums>
  [[gnu::always_inline]] void put(int i, int j, Sums sums) const {
    const auto read = [](const R* from) {
      if constexpr (std::is_same_v<Sums, R>)
        return *from;
      else
        return load_vector(from);
    };
    sums *= scale;
    if (addend != nullptr) sums += read(addend + i * stride + j);
    if (bias != nullptr) sums += read(bias + j);
    std::memcpy(c + i * stride + j, &sums, sizeof(sums));
  }
};

// At most kBlockRows rows of a, which are contiguous, against each of b's packed panels.
template <class R>
[[gnu::noinline]] void multiply_strip(const Output<R> out, Scalars<R> a, R* panels, int rows, int columns,
                                      int depth) {
  for (int j = 0; j < columns; j += kPanel<R>) {
    const Tile<R> b{panels + j * depth, kPanel<R>};
    if (j + kPanel<R> <= columns) {
      multiply_rows(Scalars<R>{a.data, a.row, 1}, b, 0, rows, depth,
                    [&](int i, int lane, Vector<R> sums) { out.put(i, j + lane, sums); });
      continue;
    }
    R edge[kBlockRows][kPanel<R>];
    multiply(Tile<R>{edge[0], kPanel<R>}, a, b, rows, depth);
    for (int i = 0; i < rows; ++i) {
      for (int lane = 0; lane < columns - j; ++lane) out.put(i, j + lane, edge[i][lane]);
    }
  }
}

// a [rows, depth] times b [depth, columns], into `out` and, if it is not null, `gelu`.
template <class R>
void multiply_block(const Output<R>& out, R* gelu, Scalars<R> a, Scalars<R> b, int64_t rows, int columns,
                    int depth, R* workspace) {
  pack_panels(workspace, b, depth, columns);
  const Tile<R> packed_a{workspace + round_up(columns, kPanel<R>) * depth, round_up(depth, kLine) + kLine};
  for (int64_t i = 0; i < rows; i += kBlockRows) {
    const auto at_most = [&](int64_t most) { return static_cast<int>(std::min(most, rows - i)); };
    if (a.step != 1 && i % kPackedRows == 0) copy(packed_a, a.from(i), at_most(kPackedRows), depth);
    multiply_strip(out.from(i, 0), a.step == 1 ? a.from(i) : as_is(packed_a.from(i % kPackedRows)), workspace,
                   at_most(kBlockRows), columns, depth);
    if (gelu != nullptr)
      apply_gelu<R>({gelu + i * out.stride, out.stride}, {out.from(i, 0).c, out.stride}, at_most(kBlockRows),
                    columns);
  }
}

template <class R>
void multiply_tile(const Gemm& g, const Cuts& cuts, int64_t tile, R* workspace) {
  const int64_t across = ceil_div(g.n, cuts.width), down = ceil_div(g.m, cuts.height);
  const int64_t row = tile / across % down * cuts.height, first = tile % across * cuts.width;
  const int64_t last = std::min(g.n, first + cuts.width);
  int64_t at[3];
  g.batch.locate(tile / across / down, at);
  const auto data = [&](int operand) { return static_cast<R*>(g.batch.data[operand]) + at[operand]; };
  const Output<R> begun{data(0), data(0), nullptr, g.n, static_cast<R>(g.scale)};
  const R* residual = g.residual != nullptr ? static_cast<const R*>(g.residual) + at[0] : nullptr;
  const Output<R> fresh{data(0), g.accumulate ? data(0) : residual, static_cast<const R*>(g.bias), g.n,
                        begun.scale};
  for (int64_t j = first; j < last; j += cuts.block_width) {
    for (int64_t k = 0; k < g.k; k += cuts.depth) {
      R* gelu =
          g.gelu != nullptr && k + cuts.depth >= g.k ? static_cast<R*>(g.gelu) + row * g.n + j : nullptr;
      multiply_block((k == 0 ? fresh : begun).from(row, j), gelu, scalars_of(data(1), g.a).from(row, k),
                     scalars_of(data(2), g.b).from(k, j), std::min(cuts.height, g.m - row),
                     static_cast<int>(std::min(cuts.block_width, last - j)),
                     static_cast<int>(std::min(cuts.depth, g.k - k)), workspace);
    }
  }
}

template <class R>
void multiply_all(const Gemm& g) {
  const Cuts cuts(g);
  auto* workspace = static_cast<R*>(g.workspace.mutable_raw());
  const int64_t cost = cuts.tiles / cuts.threads * cuts.height * cuts.width * g.k / 16;
  parallel_for(cuts.threads, cost, [&](int64_t begin, int64_t end) {
    for (int64_t tile = cuts.tiles * begin / cuts.threads; tile < cuts.tiles * end / cuts.threads; ++tile)
      multiply_tile(g, cuts, tile, workspace + begin * cuts.workspace);
  });
}

bool tile_takes(const Gemm& g) { return kTileIsTuned && g.in == DType::f32; }

}  // namespace

Tensor Gemm::cpu_workspace() const {
  if (size_of(in) == 2) return workspace_for_16_bits(*this);
  if (!tile_takes(*this)) return {};
  const Cuts cuts(*this);
  return Tensor::empty({cuts.threads, cuts.workspace}, in);
}

void Gemm::cpu() const {
  if (size_of(in) == 2) return multiply_16_bits(*this);
  tile_takes(*this) ? multiply_all<float>(*this) : multiply_with_eigen(*this);
}

}  // namespace ft::detail
