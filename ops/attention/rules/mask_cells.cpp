#include "flashtape/ops/attention/rules/mask_cells.h"

#include <bit>
#include <utility>

namespace ft::detail {
namespace {

MaskSide side_of(int length, int64_t stride) {
  constexpr int kMostCells = 512;
  const int cell = stride == 0 ? BandedMatrix::kMaxSize : std::max(kCell, ceil_div(length, kMostCells));
  const int shift = std::countr_zero(std::bit_ceil(static_cast<unsigned>(cell)));
  return {stride == 0 ? 1 : length, shift, ceil_div(length, 1 << shift)};
}

}  // namespace

// With a pattern too, the pattern's lines stay, and kernels read the mask in every tile that they visit.
Tensor find_mask_cells(Problem& p) {
  const Broadcast& mask = p.rules.mask;
  if (!mask || p.rules.has_pattern) return {};
  const MaskSide queries = side_of(p.queries, mask.first.query), keys = side_of(p.keys, mask.first.key);
  const int batch = mask.batch_bytes == 0 ? 1 : p.batch, heads = mask.head_bytes == 0 ? 1 : p.heads;
  const int kv_heads = std::min(heads, p.kv_heads);
  const int64_t matrices = int64_t{batch} * kv_heads, cells = matrices * queries.cells * keys.cells;

  const Tensor flags = Tensor::zeros({cells, 2}, DType::boolean, p.device);
  auto* flag = static_cast<uint8_t*>(flags.mutable_raw());
  const auto starts =
      reinterpret_cast<intptr_t>(mask.first.data) | mask.batch_bytes | mask.head_bytes | mask.first.query;
  const bool wide = mask.first.key == 1 && (starts | keys.length) % 8 == 0;
  run(p.device, Each<FlagMaskCells>{int64_t{batch} * heads * queries.length * keys.cells,
                                    {mask, heads, heads / kv_heads, queries, keys, wide, flag}});

  static_assert(sizeof(Line) == sizeof(CellRun));
  const int64_t all_lines = matrices * (queries.cells + keys.cells);
  Tensor memory = Tensor::empty({2 * (all_lines + cells), sizeof(Line)}, DType::boolean, p.device);
  auto* lines = static_cast<Line*>(memory.mutable_raw());
  auto* runs = reinterpret_cast<CellRun*>(lines + all_lines);
  const auto list = [&](const MaskSide& own, const MaskSide& other, int own_stride, int other_stride) {
    const int64_t count = matrices * own.cells;
    run(p.device, Each<ListMaskRuns>{count, {flag, own, other, own_stride, other_stride, lines, runs}});
    runs += count + cells;
    return Lines{std::exchange(lines, lines + count), batch == 1 ? 0 : kv_heads * own.cells,
                 kv_heads == 1 ? 0 : own.cells, own.shift};
  };
  p.rules.by_query = list(queries, keys, keys.cells, 1);
  p.rules.by_key = list(keys, queries, 1, keys.cells);
  return memory;
}

}  // namespace ft::detail
