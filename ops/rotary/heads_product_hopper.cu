// QK-norm and RoPE as an epilogue. A tile has whole heads. A lane's first run is from the first half of a
// head, and its second run has the partners of those elements from the second half.
#include "flashtape/ops/matmul/fused_product.cuh"
#include "flashtape/ops/rotary/heads_product.h"
#include "flashtape/ops/rotary/norm_and_rotate.h"

namespace ft::detail {
namespace {

using namespace gpu;
using namespace gpu::hopper;

template <bool kNorm>
struct NormAndTurn {
  Matrix bias, q_weight, k_weight, qk, y;
  const float* table;
  unsigned table_rows;
  int half;              // of a head
  int first_k, first_v;  // columns
  float epsilon;

  struct Angles {
    Pack<float, Run::kSize> cosines, sines;
  };

  // One over the root mean square of the head, which lies in half / 8 neighbouring lanes.
  __device__ float inverse_rms(const Run (&x)[2]) const {
    float squares = 0;
    unrolled<Run::kSize>([&](int j) { squares += x[0].at[j] * x[0].at[j] + x[1].at[j] * x[1].at[j]; });
    unrolled<4>([&](int level) {
      const float other = __shfl_xor_sync(~0U, squares, 1 << level);
      squares += Run::kSize << level < half ? other : 0;
    });
    return rsqrtf(__fdividef(squares, 2 * half) + epsilon);
  }

  __device__ void operator()(const ProductTile& tile) const {
    const int column = tile.column(half), in_head = column & (half - 1);
    const bool is_value = column >= first_v;
    const uint4 biases[2]{bias.read(0, column), bias.read(0, column + half)};
    if (tile.first_column >= first_v) {
      return tile.each_row(
          half, [](int) { return 0; },
          [&](int row, const Run(&product)[2], int) {
            unrolled<2>([&](int i) { y.write(row, column + i * half, product[i] + Run(biases[i])); });
          });
    }
    const auto weight_at = [&](int j) {
      return column < first_k ? q_weight.read(0, j) : k_weight.read(0, j);
    };
    const uint4 weights[2]{weight_at(in_head), weight_at(in_head + half)};
    const auto read = [&](int row) {
      const float* cosines = table + int64_t{row % table_rows} * 2 * half + in_head;
      return Angles{load<Run::kSize>(cosines), load<Run::kSize>(cosines + half)};
    };
    tile.each_row(half, read, [&](int row, const Run(&product)[2], const Angles& angles) {
      Run x[2]{product[0] + Run(biases[0]), product[1] + Run(biases[1])};
      if constexpr (kNorm) {
        const float rstd = inverse_rms(x);
        unrolled<2>([&](int i) {
          qk.write(row, column + i * half, x[i]);
          const Run weight(weights[i]);
          if (!is_value) x[i] = make_run([&](int j) { return x[i].at[j] * rstd * weight.at[j]; });
        });
      }
      unrolled<Run::kSize>([&](int j) {
        const TurnedPair<float> turned(x[0].at[j], x[1].at[j], angles.cosines.at[j], angles.sines.at[j]);
        if (is_value) return;
        x[0].at[j] = turned.first;
        x[1].at[j] = turned.second;
      });
      y.write(row, column, x[0]);
      y.write(row, column + half, x[1]);
    });
  }
};

}  // namespace

void HeadsProduct::cuda() const {
  const int heads = int(y.dim(2)), size = int(y.dim(3));
  const auto as_matrix = [&](const Tensor& x) {
    return Matrix(x.defined() ? x.reshape({-1, x.dim(2) * size}) : x);
  };
  const auto launch_with = [&]<bool kNorm>(std::bool_constant<kNorm>) {
    launch_product<Direction::forward>(
        product,
        NormAndTurn<kNorm>{Matrix(bias), Matrix(q_weight), Matrix(k_weight), as_matrix(qk), as_matrix(y),
                           table.data<float>(), unsigned(table.numel() / size), size / 2,
                           (heads - 2 * kv_heads) * size, (heads - kv_heads) * size, epsilon});
  };
  q_weight.defined() ? launch_with(std::true_type()) : launch_with(std::false_type());
}

}  // namespace ft::detail
