// A thread holds 8 pairs of one head, so a head lies in half / 8 neighbouring lanes. That is a power of two.
#include "flashtape/core/gpu.cuh"
#include "flashtape/ops/rotary/norm_and_rotate.h"

namespace ft::detail {
namespace {

constexpr int kPairs = 8;

// A thread's elements of a head: 8 from its first half, and their partners from the second.
struct HeadPiece {
  template <class T>
  __device__ HeadPiece(const T* from, int half) {
    const Pack<T, kPairs> first = load<kPairs>(from), second = load<kPairs>(from + half);
    gpu::unrolled<kPairs>([&](int j) { at[j] = widen(first.at[j]), at[kPairs + j] = widen(second.at[j]); });
  }
  HeadPiece() = default;

  template <class T>
  __device__ void write(T* to, int half) const {
    Pack<T, kPairs> first, second;
    gpu::unrolled<kPairs>(
        [&](int j) { first.at[j] = narrow<T>(at[j]), second.at[j] = narrow<T>(at[kPairs + j]); });
    store(to, first);
    store(to + half, second);
  }

  // `angles` is a piece of the table: cosines, and then sines.
  __device__ void turn(const HeadPiece& angles, float direction) {
    gpu::unrolled<kPairs>([&](int j) {
      const TurnedPair<float> turned(at[j], at[kPairs + j], angles.at[j], direction * angles.at[kPairs + j]);
      at[j] = turned.first;
      at[kPairs + j] = turned.second;
    });
  }

  float at[2 * kPairs] = {};
};

// Where a thread works. A row is a token in the forward pass, and a part in the backward pass.
struct PlaceInHeads {
  __device__ PlaceInHeads(int heads, int half) : lanes(half / kPairs) {
    const int64_t index = int64_t{gpu::block_from_last()} * blockDim.x + threadIdx.x;
    const int64_t of_all = index >> (__ffs(lanes) - 1);
    row = of_all / heads;
    head = int(of_all - row * heads);
    column = int(threadIdx.x & (lanes - 1)) * kPairs;
  }

  // The sum of term(j) over the head. Only the lanes of this head take part, as the others may hold v.
  template <class Term>
  __device__ float sum(Term term) const {
    float total = 0;
    gpu::unrolled<2 * kPairs>([&](int j) { total += term(j); });
    return gpu::reduce_lanes(total, lanes, threadIdx.x, gpu::Plus());
  }

  int lanes, head, column;
  int64_t row;
};

template <class T>
__global__ void __launch_bounds__(256) norm_and_rotate_kernel(NormAndRotate<T> kernel) {
  gpu::await_earlier_kernels();
  const PackedHeads<T>& in = kernel.in;
  const PlaceInHeads place(in.heads, in.half);
  if (place.row >= in.tokens) return;
  const int64_t at = in.start_of(place.row, place.head) + place.column;
  HeadPiece x(in.x + at, in.half);
  if (!in.is_value(place.head)) {
    const HeadPiece weight(in.weight_of(place.head) + place.column, in.half);
    const HeadPiece angles(in.cosines_of(place.row) + place.column, in.half);
    const float rstd = in.rstd(place.sum([&](int j) { return x.at[j] * x.at[j]; }));
    gpu::unrolled<2 * kPairs>([&](int j) { x.at[j] = x.at[j] * rstd * weight.at[j]; });
    x.turn(angles, 1);
  }
  x.write(kernel.y + at, in.half);
}

template <class T>
__global__ void __launch_bounds__(256, 2) norm_and_rotate_backward_kernel(NormAndRotateBackward<T> kernel) {
  gpu::await_earlier_kernels();
  const PackedHeads<T>& in = kernel.in;
  const PlaceInHeads place(kernel.normed_heads(), in.half);
  if (place.row >= kernel.parts) return;
  const HeadPiece weight(in.weight_of(place.head) + place.column, in.half);
  const float inverse_size = 1.F / (2 * in.half);
  HeadPiece dweight;
  // The last tokens are the likeliest to be in the cache.
  for (int64_t token = in.tokens - 1 - place.row; token >= 0; token -= kernel.parts) {
    T* gradient = kernel.gradient + in.start_of(token, place.head) + place.column;
    HeadPiece d(gradient, in.half);
    const HeadPiece x(kernel.x_of(token, place.head) + place.column, in.half);
    d.turn(HeadPiece(in.cosines_of(token) + place.column, in.half), -1);
    const float rstd =
        rsqrtf(place.sum([&](int j) { return x.at[j] * x.at[j]; }) * inverse_size + in.epsilon);
    const float along_z =
        place.sum([&](int j) { return d.at[j] * weight.at[j] * x.at[j]; }) * rstd * inverse_size;
    gpu::unrolled<2 * kPairs>([&](int j) {
      const float z = x.at[j] * rstd;
      dweight.at[j] += d.at[j] * z;
      d.at[j] = rstd * (d.at[j] * weight.at[j] - z * along_z);
    });
    d.write(gradient, in.half);
  }
  dweight.write(kernel.dweight_of(place.row, place.head) + place.column, in.half);
}

}  // namespace

template <class T>
void NormAndRotate<T>::cuda() const {
  gpu::launch_early(norm_and_rotate_kernel<T>, gpu::threads_for(in.tokens * in.heads * (in.half / kPairs)),
                    *this);
}

template <class T>
void NormAndRotateBackward<T>::cuda() const {
  gpu::launch_early(norm_and_rotate_backward_kernel<T>,
                    gpu::threads_for(parts * normed_heads() * (in.half / kPairs)), *this);
}

template void NormAndRotate<float>::cuda() const;
template void NormAndRotate<BFloat16>::cuda() const;
template void NormAndRotate<Float16>::cuda() const;
template void NormAndRotateBackward<float>::cuda() const;
template void NormAndRotateBackward<BFloat16>::cuda() const;
template void NormAndRotateBackward<Float16>::cuda() const;

}  // namespace ft::detail
