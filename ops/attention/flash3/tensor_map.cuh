#pragma once

#include "flashtape/ops/attention/problem.h"
#include "flashtape/ops/tensor_cores/tile.cuh"

namespace ft::detail::gpu::hopper {

// Of a [B, T, H, D] tensor. The copy engine's zeros pad both the last tile and the head size.
inline CUtensorMap tensor_map(const FusedCall& call, const Strided& x, int rows, int heads, int tile_rows) {
  return tensor_map(x.data, {x.size, rows, heads, call.packed() ? 1 : call.batch}, {x.row, x.head, x.batch},
                    tile_rows);
}

}  // namespace ft::detail::gpu::hopper
