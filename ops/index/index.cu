#include <bit>

#include "flashtape/core/formula.cuh"
#include "flashtape/core/gpu.cuh"
#include "flashtape/ops/index/along.h"

namespace ft::detail {
namespace {

template <Indexing::Action kAction, class R>
__global__ void __launch_bounds__(256) indexing_kernel(const __grid_constant__ Indexing k) {
  using namespace gpu;
  constexpr int kPicked = Indexing::kPicked, kIndexed = Indexing::kIndexed;
  const Plan& p = k.plan;
  if (global_thread() >= p.slots) return;
  int64_t at[3];
  const Share share(p, locate_item(p, global_thread(), at));
  if (!share.has(0)) return;
  share.move_to_first(p, at);
  await_earlier_kernels();
  const Fetched index(p, Indexing::kIndex, at[Indexing::kIndex], share);
  [[maybe_unused]] Fetched elements;
  if (kAction != Indexing::Action::read) elements = Fetched(p, kPicked, at[kPicked], share);
  const Values<int32_t, kShare> n = index.values<int32_t>(DType::i32);
  bool valid = true;
  unrolled<kShare>([&](int e) { valid = valid && (!share.has(e) || k.is_index(n.at[e])); });
  if (!valid) return;
  const int64_t step = p.walk.strides[0][kIndexed], row = at[kIndexed] + n.at[0] * k.stride;
  const auto offset = [&](int e) { return at[kIndexed] + share.position(e) * step + n.at[e] * k.stride; };
  if (kAction == Indexing::Action::read)
    elements = k.moves_rows() ? Fetched(p, kIndexed, row, share) : Fetched(p, kIndexed, share, offset);
  const Values<R, kShare> values =
      elements.values<R>(p.walk.dtypes[kAction == Indexing::Action::read ? kIndexed : kPicked]);
  const auto value_of = [&](int e) { return values.at[e]; };

  if constexpr (kAction == Indexing::Action::read) {
    put(p, kPicked, at[kPicked], share, value_of);
  } else if constexpr (kAction == Indexing::Action::add) {
    unrolled<kShare>([&](int e) {
      if (share.has(e)) atomicAdd(static_cast<float*>(p.walk.data[kIndexed]) + offset(e), value_of(e));
    });
  } else if (k.moves_rows()) {
    put(p, kIndexed, row, share, value_of);
  } else {
    dispatch_type(p.walk.dtypes[kIndexed], [&]<class T>(T) {
      unrolled<kShare>([&](int e) {
        if (share.has(e)) static_cast<T*>(p.walk.data[kIndexed])[offset(e)] = narrow<T>(value_of(e));
      });
    });
  }
}

// Adds in the order of the index. `owners` threads go along each line, and each takes the indices that leave
// its own remainder. In `lines`, the indexed dimension has size 1.
template <class T>
__global__ void __launch_bounds__(256) add_in_order_kernel(const __grid_constant__ Indexing lines,
                                                           int64_t line_count, int64_t length, int owners) {
  const Walk& walk = lines.plan.walk;
  const int64_t owner = gpu::global_thread() / line_count;
  if (owner >= owners) return;
  int64_t at[3];
  walk.locate(gpu::global_thread() % line_count, at);
  const T* picked = static_cast<const T*>(walk.data[0]) + at[0];
  const int32_t* index = static_cast<const int32_t*>(walk.data[1]) + at[1];
  float* sums = static_cast<float*>(walk.data[2]) + at[2];
  for (int64_t first = 0; first < length; first += 8) {
    int32_t n[8];
    gpu::unrolled<8>(
        [&](int i) { n[i] = first + i < length ? index[(first + i) * walk.strides[lines.along][1]] : 0; });
    gpu::unrolled<8>([&](int i) {
      if ((n[i] & (owners - 1)) == owner && first + i < length && lines.is_index(n[i]))
        sums[n[i] * lines.stride] += widen(picked[(first + i) * walk.strides[lines.along][0]]);
    });
  }
}

// A thread takes a whole line, and sums the elements of each index before it adds them.
template <class T>
__global__ void __launch_bounds__(256)
    add_few_kernel(const __grid_constant__ Indexing lines, int64_t line_count, int length) {
  const Walk& walk = lines.plan.walk;
  if (gpu::global_thread() >= line_count) return;
  int64_t at[3];
  walk.locate(gpu::global_thread(), at);
  int32_t n[Indexing::kFew];
  float totals[Indexing::kFew];
  gpu::unrolled<Indexing::kFew>([&](int i) {
    const int place = min(i, length - 1);
    n[i] = static_cast<const int32_t*>(walk.data[1])[at[1] + place * walk.strides[lines.along][1]];
    totals[i] = widen(static_cast<const T*>(walk.data[0])[at[0] + place * walk.strides[lines.along][0]]);
  });
  gpu::unrolled<Indexing::kFew>([&](int i) {
    bool is_first = i < length && lines.is_index(n[i]);
    gpu::unrolled<Indexing::kFew>([&](int j) {
      if (j < i) is_first &= n[j] != n[i];
      if (j > i && j < length && n[j] == n[i]) totals[i] += totals[j];
    });
    if (!is_first) return;
    T& sum = static_cast<T*>(walk.data[2])[at[2] + n[i] * lines.stride];
    sum = narrow<T>(widen(sum) + totals[i]);
  });
}

}  // namespace

void Indexing::cuda() const {
  const DType dtype = plan.walk.dtypes[kPicked];
  const bool is_few = plan.walk.sizes[along] <= kFew && plan.walk.dtypes[kIndexed] == dtype;
  require(action != Action::add || is_few || plan.walk.dtypes[kIndexed] == DType::f32,
          "indexed sums need f32");
  if (action == Action::add && (is_few || deterministic())) {
    Indexing lines = *this;
    const int64_t count = std::exchange(lines.plan.walk.sizes[along], 1),
                  line_count = lines.plan.walk.count();
    const int owners = int(std::bit_floor<uint64_t>(std::clamp<int64_t>((1 << 17) / line_count, 1, length)));
    return gpu::dispatch_packed(dtype, false, [&]<class T, int V>() {
      if (is_few)
        return gpu::launch(add_few_kernel<T>, gpu::threads_for(line_count), lines, line_count, int(count));
      gpu::launch(add_in_order_kernel<T>, gpu::threads_for(line_count * owners), lines, line_count, count,
                  owners);
    });
  }
  const bool exact = dtype == DType::i32;
  const auto kernel =
      action == Action::add ? indexing_kernel<Action::add, float>
      : action == Action::read
          ? (exact ? indexing_kernel<Action::read, int32_t> : indexing_kernel<Action::read, float>)
          : (exact ? indexing_kernel<Action::write, int32_t> : indexing_kernel<Action::write, float>);
  // Atomic additions are fastest where neighbouring threads have neighbouring elements.
  Indexing divided = *this;
  const bool moves_runs = action != Action::add && (!moves_rows() || stride % 8 == 0);
  form_teams(divided.plan, moves_runs ? 1U << kPicked | 1U << (moves_rows() ? kIndexed : kIndex) : 0);
  if (stride % 8 != 0) divided.plan.teams.packed &= ~(1U << kIndexed);
  gpu::launch_early(kernel, gpu::threads_for(divided.plan.slots), divided);
}

}  // namespace ft::detail
