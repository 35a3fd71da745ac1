// An MLP's activation, as an epilogue of the product before it. That epilogue also stores the slopes of h,
// which cost it little more, so the epilogue in backward only has to multiply by them.
#include "flashtape/ops/matmul/fused_product.cuh"
#include "flashtape/ops/matmul/mlp_kernels.h"

namespace ft::detail {
namespace {

using namespace gpu;
using namespace gpu::hopper;

struct Point {
  float value, slope;
};

// Of x sigmoid(u), given u / 2 and the slope of u. The GPU's tanh is more precise than bf16.
__device__ Point times_sigmoid(float x, float half_u, float u_slope) {
  const float s = fmaf(math::tanh<false>(half_u), 0.5F, 0.5F), y = x * s;
  return {y, fmaf(y - y * s, u_slope, s)};
}

__device__ Point point_of(Silu<float>, float x) { return times_sigmoid(x, x / 2, 1); }
__device__ Point point_of(Gelu<float> f, float x) {
  return times_sigmoid(x, x * (f.kLinear / 2 + f.kCubic / 2 * (x * x)), f.kLinear + 3 * f.kCubic * (x * x));
}
// The normal CDF is sigmoid(u) for an odd u, which three terms fit. That is within 3e-5 of the value and 2e-4
// of the slope, so also more precise than bf16. Past |x| = 7, u only has to stay large.
__device__ Point point_of(GeluErf<float>, float x) {
  constexpr float kA = 1.5949715F, kB = 0.073975563F, kC = -0.00069452939F;
  const float y = fminf(x * x, 49);
  return times_sigmoid(x, x * (kA / 2 + y * (kB / 2 + y * (kC / 2))), kA + y * (3 * kB + y * (5 * kC)));
}
__device__ Point point_of(ReluSquared<float> f, float x) { return {f.value(x), f.slope(x)}; }

template <class Function>
struct Activated {
  Run values, slopes;

  __device__ explicit Activated(const Run& x) {
    unrolled<Run::kSize>([&](int j) {
      const Point point = point_of(Function(), x.at[j]);
      values.at[j] = point.value, slopes.at[j] = point.slope;
    });
  }
};

template <class Function>
struct Activate {
  Matrix bias, slopes, h;
  float* largest_h;

  __device__ void operator()(const ProductTile& tile) const {
    const int columns[2]{tile.column(), tile.column() + tile.kHalf};
    const Run biases[2]{Run(bias.read(0, columns[0])), Run(bias.read(0, columns[1]))};
    Largest largest;
    tile.each_row([&](int row, const Run(&product)[2]) {
      unrolled<2>([&](int i) {
        const Activated<Function> y(product[i] + biases[i]);
        slopes.write(row, columns[i], y.slopes);
        h.write(row, columns[i], largest.of(y.values));
      });
    });
    largest.report(largest_h);
  }
};

__device__ Run twice_the_roots(const Run& h) {
  return make_run([&](int j) {
    float root = 0;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(root) : "f"(h.at[j]));
    return 2 * root;
  });
}

template <bool kFromSquares>
struct ApplySlopes {
  Matrix slopes, dz;
  float *largest_dz, *sums;
  int rows, width;

  __device__ void operator()(const ProductTile& tile) const {
    const int columns[2]{tile.column(), tile.column() + tile.kHalf};
    Largest largest;
    Run totals[2];
    const auto read = [&](int row) {
      return Pack<uint4, 2>{slopes.read(row, columns[0]), slopes.read(row, columns[1])};
    };
    tile.each_row(tile.kHalf, read, [&](int row, const Run(&dh)[2], const Pack<uint4, 2>& in) {
      unrolled<2>([&](int i) {
        const Run d = dh[i] * (kFromSquares ? twice_the_roots(Run(in.at[i])) : Run(in.at[i]));
        dz.write(row, columns[i], largest.of(d));
        totals[i] = totals[i] + d;
      });
    });
    largest.report(largest_dz);
    if (sums == nullptr || tile.first_row >= rows) return;

    // The two halves of a warp have the same columns, and each stores one of the two runs.
    const bool upper = lane() >= tile.kLanesOfARow;
    const Run total = make_run([&](int j) {
      const float own = upper ? totals[1].at[j] : totals[0].at[j];
      return own + __shfl_xor_sync(~0U, upper ? totals[0].at[j] : totals[1].at[j], tile.kLanesOfARow);
    });
    const int64_t part = tile.first_row / FusedProduct::kTileRows * FusedProduct::kEpilogueWarps + tile.warp;
    if (const int column = upper ? columns[1] : columns[0]; column < width)
      store(sums + part * width + column, bit_cast<Pack<float, Run::kSize>>(total));
  }
};

// The two halves of a gated layer's bias, slopes or dz.
struct GatesAndValues {
  explicit GatesAndValues(const Tensor& x)
      : gates(x.defined() ? gates_of(x) : x), values(x.defined() ? values_of(x) : x) {}

  Matrix gates, values;
};

template <class Function>
struct Gate {
  GatesAndValues bias, slopes;
  Matrix h;
  float* largest_h;

  __device__ void operator()(const ProductTile& tile) const {
    const int column = tile.column();
    const Run gate_bias(bias.gates.read(0, column)), value_bias(bias.values.read(0, column));
    Largest largest;
    tile.each_row([&](int row, const Run(&product)[2]) {
      const Activated<Function> gate(product[0] + gate_bias);
      const Run value = product[1] + value_bias;
      slopes.gates.write(row, column, gate.slopes * value);
      slopes.values.write(row, column, gate.values);
      h.write(row, column, largest.of(gate.values * value));
    });
    largest.report(largest_h);
  }
};

struct ApplyGateSlopes {
  GatesAndValues slopes, dz;
  float* largest_dz;

  struct Inputs {
    uint4 gates[2], values[2];
  };

  __device__ void operator()(const ProductTile& tile) const {
    const int columns[2]{tile.column(), tile.column() + tile.kHalf};
    Largest largest;
    const auto read = [&](int row) {
      return Inputs{{slopes.gates.read(row, columns[0]), slopes.gates.read(row, columns[1])},
                    {slopes.values.read(row, columns[0]), slopes.values.read(row, columns[1])}};
    };
    tile.each_row(tile.kHalf, read, [&](int row, const Run(&dh)[2], const Inputs& in) {
      unrolled<2>([&](int i) {
        dz.gates.write(row, columns[i], largest.of(dh[i] * Run(in.gates[i])));
        dz.values.write(row, columns[i], largest.of(dh[i] * Run(in.values[i])));
      });
    });
    largest.report(largest_dz);
  }
};

float* floats_or_null(const Tensor& x) { return x.defined() ? x.mutable_data<float>() : nullptr; }

}  // namespace

void HiddenProduct::cuda() const {
  const auto plain = [&]<class Function>(Function) {
    launch_product<Direction::forward>(
        product, Activate<Function>{Matrix(bias), Matrix(slopes), Matrix(h), floats_or_null(largest)});
  };
  const auto gated = [&]<class Function>(Function) {
    launch_product<Direction::gated>(product, Gate<Function>{GatesAndValues(bias), GatesAndValues(slopes),
                                                             Matrix(h), floats_or_null(largest)});
  };
  switch (kind) {
    case MlpKind::gelu: return plain(Gelu<float>());
    case MlpKind::gelu_erf: return plain(GeluErf<float>());
    case MlpKind::relu_squared: return plain(ReluSquared<float>());
    case MlpKind::swiglu: return gated(Silu<float>());
    case MlpKind::geglu: return gated(Gelu<float>());
  }
}

void HiddenGradientProduct::cuda() const {
  if (has_gates(kind)) {
    return launch_product<Direction::backward>(
        product, ApplyGateSlopes{GatesAndValues(slopes), GatesAndValues(dz), floats_or_null(largest)});
  }
  const auto plain = [&]<bool kFromSquares>(std::bool_constant<kFromSquares>) {
    launch_product<Direction::backward>(
        product,
        ApplySlopes<kFromSquares>{Matrix(slopes), Matrix(dz), floats_or_null(largest), floats_or_null(sums),
                                  int(product.rows()), int(product.columns())});
  };
  kind == MlpKind::relu_squared ? plain(std::true_type()) : plain(std::false_type());
}

}  // namespace ft::detail
