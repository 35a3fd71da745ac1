#include "flashtape/core/formula.cuh"
#include "flashtape/core/rows.cuh"
#include "flashtape/ops/norm/formulas.h"

namespace ft::detail {
namespace {

using namespace gpu;

constexpr int kWarps = 8;

// 16 bytes as they were loaded. The compiler would give each 16-bit element a register, or keep its float
// from the first use to the second, and then run out.
template <class T>
struct Loaded {
  uint4 words{};

  __device__ void read(const T* from) { words = *reinterpret_cast<const uint4*>(from); }
  __device__ Pack<T, kPackSize<T>> elements() {
    asm volatile("" : "+r"(words.x), "+r"(words.y), "+r"(words.z), "+r"(words.w));
    return bit_cast<Pack<T, kPackSize<T>>>(words);
  }
};

// A warp takes row after row, from the last, into its registers, kPacks accesses to a lane, and keeps its
// columns' sums there.
template <class T, int kPacks>
__global__ void __launch_bounds__(32 * kWarps, kPacks < 4 ? 2 : 1)
    short_rows_kernel(ShortRowsBackward<T> kernel) {
  constexpr int V = kPackSize<T>;
  const NormBackward<T>& f = kernel.formula;
  const int width = kernel.width, lane = threadIdx.x % 32;
  const auto each_pack = [&](auto body) {
    unrolled<kPacks>([&](int p) {
      if (const int column = (32 * p + lane) * V; column < width) body(p, column);
    });
  };
  float dweight[kPacks][V] = {}, dbias[kPacks][V] = {};
  const int step = gridDim.x * kWarps;
  for (int64_t row = kernel.rows - 1 - global_thread() / 32; row >= 0; row -= step) {
    const int64_t at = row * width;
    Loaded<T> xs[kPacks], dys[kPacks], dxs[kPacks];
    each_pack([&](int p, int column) {
      xs[p].read(f.x + at + column), dys[p].read(f.dy + at + column);
      if (f.accumulate) dxs[p].read(f.dx + at + column);
    });
    const float mean = f.moments[2 * row], rstd = f.moments[2 * row + 1];
    float along_z = 0, shift = 0;
    each_pack([&](int p, int column) {
      const Pack<T, V> weight = load<V>(f.weight + column), x = xs[p].elements(), dy = dys[p].elements();
      unrolled<V>([&](int i) {
        const float z = (widen(x.at[i]) - mean) * rstd, d = widen(dy.at[i]), dz = d * widen(weight.at[i]);
        dweight[p][i] += d * z, dbias[p][i] += d, along_z += dz * z, shift += dz;
      });
    });
    along_z = warp_reduce(along_z, Plus()) / width;
    shift = f.centred ? warp_reduce(shift, Plus()) / width : 0;
    each_pack([&](int p, int column) {
      const Pack<T, V> weight = load<V>(f.weight + column), x = xs[p].elements(), dy = dys[p].elements();
      Pack<T, V> dx = dxs[p].elements();
      unrolled<V>([&](int i) {
        const float dz = widen(dy.at[i]) * widen(weight.at[i]);
        dx.at[i] =
            narrow<T>(widen(dx.at[i]) + f.gradient(dz, (widen(x.at[i]) - mean) * rstd, rstd, shift, along_z));
      });
      store(f.dx + at + column, dx);
    });
  }

  __shared__ Pack<float, V> of_warp[kWarps][32 * kPacks];
  unrolled<2>([&](int which) {
    __syncthreads();
    each_pack([&](int p, int) {
      unrolled<V>([&](int i) {
        of_warp[threadIdx.x / 32][32 * p + lane].at[i] = which == 0 ? dweight[p][i] : dbias[p][i];
      });
    });
    __syncthreads();
    for (int column = threadIdx.x; column < width; column += blockDim.x) {
      float total = 0;
      unrolled<kWarps>([&](int warp) { total += of_warp[warp][column / V].at[column % V]; });
      kernel.sums[(int64_t{which} * gridDim.x + blockIdx.x) * width + column] = total;
    }
  });
}

}  // namespace

template <class T>
void ShortRowsBackward<T>::cuda() const {
  const int packs = ceil_div(width, 32 * kPackSize<T>);
  launch(packs <= 2   ? short_rows_kernel<T, 2>
         : packs == 3 ? short_rows_kernel<T, 3>
         : packs == 4 ? short_rows_kernel<T, 4>
                      : short_rows_kernel<T, 6>,
         {parts, 32 * kWarps}, *this);
}

template void ShortRowsBackward<float>::cuda() const;
template void ShortRowsBackward<BFloat16>::cuda() const;
template void ShortRowsBackward<Float16>::cuda() const;
FT_INSTANTIATE_FOR_GPU(Rows, NormForward);
FT_INSTANTIATE_FOR_GPU(Rows, NormBackward);
template GpuKernels Map<NormTerms, 4, Add>::cuda();

}  // namespace ft::detail
