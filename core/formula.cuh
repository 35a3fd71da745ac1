// The GPU's kernels for a formula. The dtypes and layouts are the same for all threads, so the branches on
// them cost little.
#pragma once

#include "flashtape/core/formula.h"
#include "flashtape/core/intrinsics.cuh"

namespace ft::detail::gpu {

// A thread's elements of a row.
struct Share {
  __device__ Share(const Plan& p, int64_t item) {
    const int team = 1 << p.teams.bits, member = int(item) & (team - 1);
    step = p.teams.wide ? 1 : team;
    jump = 4 * team;
    first = (item - member) * kShare + (p.teams.wide ? 4 * member : member);
    left = int(math::min<int64_t>(p.walk.sizes[0] - first, 1 << 30));
    move_on(p, 0);
  }

  // To the share that starts so many elements later.
  __device__ void move_on(const Plan& p, int elements) {
    left -= elements;
    count = !p.teams.wide ? (left + step - 1) >> p.teams.bits : left < 4 ? left : 4 + max(0, left - jump);
  }
  // Element e's distance from `first`.
  template <class Number = int>
  __device__ Number position(int e) const {
    return (e % 4 == 0 ? 0 : Number(e % 4) * Number(step)) + (e < 4 ? 0 : Number(jump));
  }
  __device__ bool has(int e) const { return e < count; }
  // Calls visit(e, address) for each element that it has.
  template <class T, class Visit>
  __device__ __forceinline__ void each(T* address, int64_t stride, Visit visit) const {
    const int64_t to_next = step * stride, to_second_run = (jump - 3 * step) * stride;
    unrolled<kShare>([&](int e) {
      if (e == 0 || has(e)) visit(e, address);
      address += e == 3 ? to_second_run : to_next;
    });
  }
  __device__ bool is_packed(const Plan& p, int operand) const {
    return has(kShare - 1) && (p.teams.packed >> operand & 1) != 0;
  }
  // From the offsets of the operands' rows to those of their first elements.
  template <int N>
  __device__ void move_to_first(const Plan& p, int64_t (&offsets)[N]) const {
    unrolled<N>([&](int k) { offsets[k] += first * p.walk.strides[0][k]; });
  }

  int64_t first;  // its first element's place in the row
  int step,
      jump;   // Its elements are two sets of 4, `step` apart within a set, and the sets are `jump` apart.
  int left;   // the row's elements from `first` on
  int count;  // how many of its own are among those, which may exceed kShare
};

__device__ inline int size_bits(DType dtype) {
  return dtype == DType::bf16 || dtype == DType::f16 ? 1 : dtype == DType::boolean ? 0 : 2;
}

// Calls f(Word()) with an unsigned type of the dtype's size.
template <class F>
__device__ __forceinline__ void dispatch_size(DType dtype, F f) {
  size_bits(dtype) == 1 ? f(uint16_t()) : size_bits(dtype) == 2 ? f(uint32_t()) : f(uint8_t());
}

// A thread's elements of an operand, on their way from memory. Nothing waits for them before values(), so
// the loads of all operands are in flight together.
class Fetched {
 public:
  Fetched() = default;

  // `at` is the offset of the first.
  __device__ __forceinline__ Fetched(const Plan& p, int operand, int64_t at, const Share& share) {
    const int64_t stride = p.walk.strides[0][operand];
    layout_ = share.is_packed(p, operand) ? kPacked : stride == 0 ? kRepeated : kSingle;
    dispatch_size(p.walk.dtypes[operand], [&]<class Word>(Word) {
      const Word* from = static_cast<const Word*>(p.walk.data[operand]) + at;
      if (layout_ == kPacked && sizeof(Word) == 2 && share.jump == 4) {
        read<4>(0, from);
      } else if (layout_ == kPacked) {
        read<sizeof(Word)>(0, from), read<sizeof(Word)>(sizeof(Word), from + share.jump);
      } else if (layout_ == kRepeated) {
        words_[0] = *from;
      } else {
        share.each(from, stride, [&](int e, const Word* address) { words_[e] = *address; });
      }
    });
  }

  // Element e comes from the offset offset_of(e).
  template <class Offset>
  __device__ __forceinline__ Fetched(const Plan& p, int operand, const Share& share, Offset offset_of) {
    dispatch_size(p.walk.dtypes[operand], [&]<class Word>(Word) {
      const auto* from = static_cast<const Word*>(p.walk.data[operand]);
      unrolled<kShare>([&](int e) {
        if (share.has(e)) words_[e] = from[offset_of(e)];
      });
    });
  }

  template <class R>
  __device__ __forceinline__ Values<R, kShare> values(DType dtype) const {
    if (dtype == DType::bf16) return values_of<R, BFloat16, uint16_t>();
    if (dtype == DType::f32) return values_of<R, float, uint32_t>();
    if (dtype == DType::f16) return values_of<R, Float16, uint16_t>();
    return dtype == DType::i32 ? values_of<R, int32_t, uint32_t>() : values_of<R, uint8_t, uint8_t>();
  }

 private:
  template <int kWords>
  __device__ __forceinline__ void read(int first, const void* from) {
    const auto pack = load<kWords>(static_cast<const uint32_t*>(from));
    unrolled<kWords>([&](int i) { words_[first + i] = pack.at[i]; });
  }

  template <class R, class T, class Word>
  __device__ __forceinline__ Values<R, kShare> values_of() const {
    constexpr int kInAWord = 4 / sizeof(Word);
    const auto value = [](uint32_t bits) { return R(widen(bit_cast<T>(Word(bits)))); };
    Values<R, kShare> result;
    if (layout_ == kRepeated) {
      unrolled<kShare>([&](int e) { result.at[e] = value(words_[0]); });
    } else if (kInAWord > 1 && layout_ == kPacked) {
      unrolled<kShare>(
          [&](int e) { result.at[e] = value(words_[e / kInAWord] >> e % kInAWord * 8 * sizeof(Word)); });
    } else {
      unrolled<kShare>([&](int e) { result.at[e] = value(words_[e]); });
    }
    return result;
  }

  enum { kSingle, kRepeated, kPacked } layout_ = kSingle;
  uint32_t words_[kShare]{1, 1, 1, 1, 1, 1, 1, 1};  // Past the row's end, a formula may divide by these.
};

// Calls f(T()) with the dtype's element type.
template <class F>
__device__ __forceinline__ void dispatch_type(DType dtype, F f) {
  dtype == DType::bf16  ? f(BFloat16())
  : dtype == DType::f32 ? f(float())
  : dtype == DType::f16 ? f(Float16())
  : dtype == DType::i32 ? f(int32_t())
                        : f(bool());
}

// Stores value_of(e) as each of a thread's elements of an operand.
template <class Value>
__device__ __forceinline__ void put(const Plan& p, int operand, int64_t at, const Share& share,
                                    Value value_of) {
  const int64_t stride = p.walk.strides[0][operand];
  dispatch_type(p.walk.dtypes[operand], [&]<class T>(T) {
    T* to = static_cast<T*>(p.walk.data[operand]) + at;
    Pack<T, 4> runs[2];
    unrolled<kShare>([&](int e) { runs[e / 4].at[e % 4] = narrow<T>(value_of(e)); });
    if (!share.is_packed(p, operand)) {
      share.each(to, stride, [&](int e, T* address) { *address = runs[e / 4].at[e % 4]; });
    } else if (sizeof(T) == 2 && share.jump == 4) {
      store(to, bit_cast<Pack<T, kShare>>(Pack<Pack<T, 4>, 2>{runs[0], runs[1]}));
    } else {
      store(to, runs[0]), store(to + share.jump, runs[1]);
    }
  });
}

// Walk::locate, by multiplications where the numbers allow.
template <int N>
__device__ __forceinline__ void locate(const Plan& p, int64_t index, int64_t (&at)[N], int first) {
  if (p.slots > INT32_MAX) return p.walk.locate(index, at, first);
  unrolled<N>([&](int k) { at[k] = 0; });
  auto rest = uint32_t(index);
#pragma unroll 1
  for (int d = first; d < p.walk.rank; ++d) {
    const uint32_t outer = p.divisors[d].divide(rest);
    unrolled<N>([&](int k) { at[k] += int64_t{rest} * p.walk.strides[d][k]; });
    rest = outer;
  }
}

// Finds the row of an item that is counted through the dimensions from `first` on, and its item in that row.
template <int N>
__device__ __forceinline__ int64_t locate_item(const Plan& p, int64_t item, int64_t (&rows)[N],
                                               int first = 1) {
  int64_t row = 0;
  if (p.slots > INT32_MAX) {
    row = item / p.teams.items, item -= row * p.teams.items;
  } else if (p.walk.rank > first) {
    auto near = uint32_t(item), within = p.abreast.divide(near);
    row = near + p.divisors[0].divide(within) * p.abreast.value, item = within;
  }
  locate(p, row, rows, first);
  return item;
}

template <class R, class Formula, int M, size_t... I>
__global__ void __launch_bounds__(kMapThreads) map_kernel(const __grid_constant__ Plan p, Formula formula) {
  if (global_thread() >= p.slots) return;
  int64_t at[M + sizeof...(I)];
  const Share share(p, locate_item(p, global_thread(), at));
  if (!share.has(0)) return;
  share.move_to_first(p, at);
  await_earlier_kernels();
  [[maybe_unused]] const Fetched fetched[]{Fetched(p, M + I, at[M + I], share)..., {}};
  [[maybe_unused]] const Values<R, kShare> in[]{fetched[I].template values<R>(p.walk.dtypes[M + I])..., {}};
  Values<R, M> results[kShare];
  unrolled<kShare>([&](int e) { results[e] = evaluate_formula<R>(formula, in[I].at[e]...); });
  unrolled<M>([&](int k) {
    if (M == 1 || p.walk.has(k)) put(p, k, at[k], share, [&](int e) { return results[e].at[k]; });
  });
}

// Combines a total with a result that lies after all of its own.
template <class Combine, class Total>
__device__ __forceinline__ Total append(const Total& total, const Total& result) {
  if constexpr (requires { Combine::append(total, result); }) {
    return Combine::append(total, result);
  } else {
    return Combine::combine(total, result);
  }
}

// Combines the first kCount totals of the threads that share a slot, into those of the first.
template <class Combine, int kCount, class Total>
__device__ __forceinline__ void combine_group(const Plan& p, Total (&totals)[kShare],
                                              Total (&handed)[kShare][kMapThreads / 2], int member,
                                              int slot) {
#pragma unroll 1
  for (int half = 1 << p.group_bits >> 1; half > 0; half /= 2) {
    if (kCount == 1 && !p.across_slots && half < 32) {  // within one warp
      Total other;
      for (size_t k = 0; k < sizeof(other) / sizeof(*other.at); ++k)
        other.at[k] = __shfl_down_sync(~0U, totals[0].at[k], half);
      totals[0] = Combine::combine(totals[0], other);
      continue;
    }
    // A receiver and its sender agree on a place among the half of the threads that can receive.
    const int receiver = member & (half - 1);
    const int place =
        p.across_slots ? (receiver << (kMapThreadBits - p.group_bits)) + slot : slot * half + receiver;
    if (half <= member && member < 2 * half) unrolled<kCount>([&](int e) { handed[e][place] = totals[e]; });
    __syncthreads();
    if (member < half)
      unrolled<kCount>([&](int e) { totals[e] = Combine::combine(totals[e], handed[e][place]); });
    __syncthreads();
  }
}

// How many blocks fit on a multiprocessor, given the registers that a reduction of so many operands needs.
constexpr int blocks_that_fit(size_t operands) {
  return operands <= 2 ? 5 : operands == 3 ? 4 : operands <= 5 ? 3 : 2;
}

// A group of threads shares a slot, and its members take turns at the steps of one part: along dimension 0
// the items of a row, and along dimension 1 the rows.
template <class R, class Formula, class Combine, int M, size_t... I>
__global__ void __launch_bounds__(kMapThreads, blocks_that_fit(M + sizeof...(I) - kTakesPosition<Formula>))
    reduce_kernel(const __grid_constant__ Plan p, Formula formula) {
  constexpr int N = sizeof...(I), kAhead = 2;  // steps, whose inputs are on their way to L2
  const bool along_row = p.along == 0;
  const int group = 1 << p.group_bits, slot_bits = kMapThreadBits - p.group_bits;
  const int member = p.across_slots ? threadIdx.x >> slot_bits : threadIdx.x & (group - 1);
  uint32_t block = block_from_last();
  const uint32_t part = p.blocks.divide(block);
  const int own_slot = p.across_slots ? threadIdx.x & ((1 << slot_bits) - 1) : threadIdx.x >> p.group_bits;
  const int64_t slot = (int64_t{block} << slot_bits) + own_slot;
  const int64_t first = part * p.run + member;
  int64_t at[M + N], item = first;
  along_row ? locate(p, slot, at, 1) : void(item = locate_item(p, slot, at, 2));
  Share share(p, item);
  share.move_to_first(p, at);
  unrolled<M + N>([&](int k) { at[k] += along_row ? 0 : first * p.walk.strides[1][k]; });
  const bool works = slot < p.slots && share.has(0);
  const int64_t end = math::min((part + 1) * p.run, along_row ? p.teams.items : p.walk.sizes[1]);
  int position = int(along_row ? share.first : first);
  const int prefetched = share.position(threadIdx.x % kShare);  // so that a warp covers all of its elements

  Values<R, M> totals[kShare];
  unrolled<kShare>([&](int e) { totals[e] = Combine::template none<R, M>(); });
  await_earlier_kernels();
#pragma unroll 1
  for (int steps = works ? int(end - first + group - 1) >> p.group_bits : 0; steps > 0 && share.has(0);
       --steps) {
    const auto is_read = [&](int k) { return k + 1 < N || !kTakesPosition<Formula>; };
    const Fetched fetched[]{is_read(I) ? Fetched(p, M + I, at[M + I], share) : Fetched()...};
    if (steps > kAhead) {
      unrolled<N>([&](int k) {
        const int64_t later = at[M + k] + kAhead * p.advance[M + k] + prefetched * p.walk.strides[0][M + k];
        if (is_read(k))
          prefetch_to_l2(static_cast<const char*>(p.walk.data[M + k]) +
                         (later << size_bits(p.walk.dtypes[M + k])));
      });
    }
    Values<R, kShare> in[N];
    unrolled<N>([&](int k) {
      if (is_read(k)) return void(in[k] = fetched[k].template values<R>(p.walk.dtypes[M + k]));
      unrolled<kShare>([&](int e) { in[k].at[e] = R(position) + (along_row ? share.position<R>(e) : 0); });
    });
    Values<R, M> results[kShare];
    unrolled<kShare>([&](int e) { results[e] = evaluate_formula<R>(formula, in[I].at[e]...); });
    if (along_row) {
      Values<R, M> total = results[0];
      unrolled<kShare - 1>(
          [&](int e) { total = share.has(e + 1) ? append<Combine>(total, results[e + 1]) : total; });
      totals[0] = append<Combine>(totals[0], total);
    } else {  // Totals past the row's end are never stored.
      unrolled<kShare>([&](int e) { totals[e] = append<Combine>(totals[e], results[e]); });
    }
    if constexpr (M > 1 && std::is_same_v<Combine, Add>) {
      unrolled<M>([&](int k) {
        if (((p.walk.defined & ~p.totalled) >> k & 1) != 0)
          put(p, k, at[k], share, [&](int e) { return results[e].at[k]; });
      });
    }
    unrolled<M + N>([&](int k) { at[k] += p.advance[k]; });
    position += along_row ? kShare * group : group;
    if (along_row) share.move_on(p, kShare * group);
  }

  __shared__ Values<R, M> handed[kShare][kMapThreads / 2];
  if (along_row) {
    combine_group<Combine, 1>(p, totals, handed, member, own_slot);
  } else {
    combine_group<Combine, kShare>(p, totals, handed, member, own_slot);
  }
  unrolled<M>([&](int k) {
    if (!works || member != 0 || (p.totalled >> k & 1) == 0) return;
    const int64_t place = at[k] + part * p.part_strides[k];
    const auto total = [&](int e) { return totals[e].at[k] * R(p.scale); };
    if (!along_row) return put(p, k, place, share, total);
    dispatch_type(p.walk.dtypes[k],
                  [&]<class T>(T) { static_cast<T*>(p.walk.data[k])[place] = narrow<T>(total(0)); });
  });
}

template <class R, class Formula, class Combine, int M, size_t... I>
const void* kernel_for(std::index_sequence<I...> /*inputs*/) {
  if constexpr (std::is_void_v<Combine>) {
    return reinterpret_cast<const void*>(map_kernel<R, Formula, M, I...>);
  } else {
    return reinterpret_cast<const void*>(reduce_kernel<R, Formula, Combine, M, I...>);
  }
}

}  // namespace ft::detail::gpu

namespace ft::detail {

template <class Formula, size_t N, class Combine>
GpuKernels Map<Formula, N, Combine>::cuda() {
  GpuKernels kernels{gpu::kernel_for<float, Formula, Combine, kOutputs>(Inputs())};
  kernels.launcher = reinterpret_cast<void (*)()>(cudaLaunchKernelExC);
  if constexpr (kHasIntegerLoop<Formula>)
    kernels.integers = gpu::kernel_for<int32_t, Formula, Combine, kOutputs>(Inputs());
  return kernels;
}

}  // namespace ft::detail
