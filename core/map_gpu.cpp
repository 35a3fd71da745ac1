// Divides a walk among the GPU's threads, for the kernels in formula.cuh. A dry run needs this too, so it is
// compiled with or without CUDA.
#include <bit>

#include "flashtape/core/map_devices.h"

namespace ft::detail {
namespace {

constexpr int64_t kFullGpu = 1 << 18;  // threads

int bits_for(int64_t count) { return static_cast<int>(std::bit_width<uint64_t>(count - 1)); }

// The bits of a team that gives a warp neighbouring elements, if threads go along dimension d.
int bits_to_fill_warp(const Walk& walk, int d) {
  return bits_for(ceil_div(32, walk.count() / walk.count(d)));
}

// The bounds on a group's bits. Neighbouring threads should read neighbouring memory, and a group that one
// warp holds is the quickest to combine.
std::pair<int, int> group_bounds(const Plan& p, int64_t steps) {
  if (!p.across_slots) {
    const bool warps_suffice = p.slots * 32 >= kFullGpu / 2 && steps <= 512;
    return {std::max(p.teams.bits, 3), warps_suffice ? 5 : kMapThreadBits};
  }
  const int adjacent = bits_for(p.along == 0 ? p.walk.sizes[1] : p.teams.items);  // slots, in memory
  int wanted = p.slots * steps < kFullGpu / 2 ? 1 : 4;                            // of those, in a block
  if (p.along == 0) wanted = p.slots > 128 ? 5 : 4;
  return {std::max(0, 3 - adjacent), kMapThreadBits - std::max(p.teams.bits, std::min(adjacent, wanted))};
}

}  // namespace

bool can_be_packed(const Walk& walk, int operand) {
  const auto size = static_cast<int64_t>(size_of(walk.dtypes[operand]));
  auto bits = reinterpret_cast<uintptr_t>(walk.data[operand]);
  for (int d = 1; d < walk.rank; ++d) bits |= walk.strides[d][operand] * size;
  return walk.strides[0][operand] == 1 && bits % std::min<int64_t>(16, kShare * size) == 0;
}

int dimension_to_share(const Walk& walk) {
  for (int k = 0; k < walk.operands; ++k) {
    if (const int d = walk.crossing_dimension(k); d != 0 && walk.sizes[d] >= 4) return d;
  }
  const auto use = [&](int d) {
    return std::min(7., 8. * walk.sizes[d] / round_up(walk.sizes[d], kShare << bits_to_fill_warp(walk, d)));
  };
  int best = 0;
  for (int d = 1; d < walk.rank; ++d) best = use(d) > use(best) ? d : best;
  return best;
}

void form_teams(Plan& plan, unsigned wanted) {
  Walk& walk = plan.walk;
  Teams teams{.wide = walk.sizes[0] >= kShare && wanted != 0};
  for (int k = 0; k < walk.operands; ++k) {
    if ((wanted >> k & 1) == 0 || walk.strides[0][k] == 0) continue;
    teams.wide &= can_be_packed(walk, k);
    teams.bits |= size_of(walk.dtypes[k]) == 4 ? 1 : 0;  // Such runs fill a sector only in pairs.
  }
  if (walk.sizes[0] < 48 && walk.sizes[0] % (kShare << teams.bits) != 0) teams.wide = false;
  plan.across_slots = plan.along == 1;
  if (!teams.wide && plan.along == 1 && walk.sizes[0] < (walk.sizes[1] < 16 ? 8 : 256)) {
    // Short rows would leave threads idle, so a thread's elements go down the rows, into one total.
    walk.swap_dimensions(plan.along = teams.bits = 0, 1);
  } else if (!teams.wide) {
    const int shared = plan.along < 0 && walk.count() <= INT32_MAX ? dimension_to_share(walk) : 0;
    teams.bits = std::min(bits_to_fill_warp(walk, shared), bits_for(ceil_div(walk.sizes[shared], kShare)));
    plan.abreast = Divisor(walk.count() / walk.count(shared));
    for (int d = shared; d > 0; --d) walk.swap_dimensions(d, d - 1);
  }
  for (int k = 0; (teams.wide || teams.bits == 0) && k < walk.operands; ++k)
    teams.packed |= can_be_packed(walk, k) ? 1U << k : 0;
  teams.items = ceil_div(walk.sizes[0], kShare << teams.bits) << teams.bits;
  plan.teams = teams;
  plan.slots = teams.items * walk.count(1);
  for (int d = 0; d < walk.rank; ++d) plan.divisors[d] = Divisor(d == 0 ? teams.items : walk.sizes[d]);
}

// Gives each thread up to 32 steps: enough to spread the cost of combining, and few enough to fill the GPU.
void arrange_for_gpu(Plan& p, unsigned streamed) {
  form_teams(p, streamed);
  if (p.along < 0) return;
  const int64_t steps = p.along == 0 ? p.teams.items : p.walk.sizes[1];
  p.slots = p.along == 0 ? p.walk.count(1) : p.teams.items * p.walk.count(2);
  const int64_t work = p.slots * steps;
  const int64_t each = work < kFullGpu / 8 ? 1 : std::clamp<int64_t>(work / kFullGpu, 4, 32);
  const auto [least, most] = group_bounds(p, steps);
  p.group_bits = std::min({std::max(bits_for(ceil_div(steps, each)), least), most, bits_for(steps)});
  const int64_t alone = steps >> p.group_bits;  // a thread's steps if there is one part
  const bool fills_gpu = p.slots << p.group_bits >= kFullGpu;
  p.run = alone <= std::max<int64_t>(16, each) || (fills_gpu && alone <= 256) ? steps : each << p.group_bits;
  p.parts = ceil_div(steps, p.run);
  p.blocks = Divisor(ceil_div(p.slots, kMapThreads >> p.group_bits));
}

}  // namespace ft::detail
