// Plans an elementwise kernel or a reduction. Nothing here depends on the number of threads or on the GPU's
// model, so the order of a sum does not either.
#include <bit>
#include <ranges>

#include "flashtape/core/map_devices.h"

namespace ft::detail {
namespace {

int bits_for(int64_t count) { return static_cast<int>(std::bit_width<uint64_t>(count - 1)); }

bool is_broadcast(const Walk& walk, int operand, int d) {
  return walk.has(operand) && walk.sizes[d] > 1 && walk.strides[d][operand] == 0;
}

// Whether an operand's rows are contiguous, and start on 16 bytes (bool on 8).
bool can_be_packed(const Walk& walk, int operand) {
  const auto size = static_cast<int64_t>(size_of(walk.dtypes[operand]));
  auto bits = reinterpret_cast<uintptr_t>(walk.data[operand]);
  for (int d = 1; d < walk.rank; ++d) bits |= walk.strides[d][operand] * size;
  return walk.strides[0][operand] == 1 && bits % std::min<int64_t>(16, 8 * size) == 0;
}

DType real_of(const Loops& loops, const Walk& walk) {
  bool reads_floats = false;
  for (int k = 0; k < walk.operands; ++k) {
    if (!walk.has(k)) continue;
    if (walk.dtypes[k] == DType::f64) return DType::f64;
    reads_floats |= (k >= loops.outputs || loops.inputs == 0) && is_floating(walk.dtypes[k]);
  }
  return reads_floats || loops.integers.run == nullptr ? DType::f32 : DType::i32;
}

// The longest dimension among those along which the most outputs are broadcast. If there is none, it is the
// first that the walk does not use.
int dimension_to_reduce(const Walk& walk, int outputs) {
  std::pair<int, int64_t> most{0, INT64_MAX};
  int best = walk.rank;
  for (int d = 0; d < walk.rank; ++d) {
    std::pair<int, int64_t> gain{0, walk.sizes[d]};
    for (int k = 0; k < outputs; ++k) gain.first += is_broadcast(walk, k, d) ? 1 : 0;
    if (gain > most) most = gain, best = d;
  }
  return best;
}

// Gives each thread up to 32 steps: enough to spread the cost of combining, and few enough to fill the GPU.
void arrange_for_gpu(Plan& p, unsigned streamed) {
  constexpr int64_t kFullGpu = 1 << 18;  // threads
  form_teams(p, streamed);
  if (p.along < 0) return;
  const int64_t items = p.teams.items, steps = p.along == 0 ? items : p.walk.sizes[1];
  p.slots = p.along == 0 ? p.walk.count(1) : items * p.walk.count(2);
  const int64_t work = p.slots * steps, each = work < kFullGpu / 8 ? 1 : std::clamp<int64_t>(work / kFullGpu, 4, 32);
  // Neighbouring threads should read neighbouring memory, which limits a group from below and from above. A
  // group that one warp holds is the quickest to combine.
  int least = std::max(p.teams.bits, 3), most = p.slots * 32 >= kFullGpu / 2 && steps <= 512 ? 5 : 8;
  if (p.across_slots) {
    const int side_by_side = bits_for(p.along == 0 ? p.walk.sizes[1] : items);
    least = std::max(0, 3 - side_by_side);
    most = 8 - std::max(p.teams.bits, std::min(side_by_side, p.along == 0 ? (p.slots > 128 ? 5 : 4) : work < kFullGpu / 2 ? 1 : 4));
  }
  p.group_bits = std::min({std::max(bits_for(ceil_div(steps, each)), least), most, bits_for(steps)});
  const int64_t alone = steps >> p.group_bits;  // a thread's steps if there is one part
  const bool fills_gpu = p.slots << p.group_bits >= kFullGpu;
  p.run = alone <= std::max<int64_t>(16, each) || (fills_gpu && alone <= 256) ? steps : each << p.group_bits;
  p.parts = ceil_div(steps, p.run);
  p.blocks = Divisor(ceil_div(p.slots, kMapThreads >> p.group_bits));
}

// Makes `count` outputs from `first` on go to new tensors, which `partials` keeps. Returns the walk that
// reduces those to the real outputs.
Walk redirect(Plan& p, int first, int count, DType real, Device device, std::vector<Tensor>& partials) {
  const bool totalled = (p.totalled >> first & 1) != 0;
  Walk next;
  next.rank = p.walk.rank, next.operands = 2 * count;
  std::copy_n(p.walk.sizes, Walk::kMaxRank, next.sizes);
  if (totalled) next.sizes[p.along] = p.parts;
  for (int to = 0, from = count, k = first; to < count; ++to, ++from, ++k) {
    next.defined |= 1U << to | 1U << from;
    next.data[to] = p.walk.data[k], next.dtypes[to] = p.walk.dtypes[k];
    p.walk.data[k] = next.data[from] =
        partials.emplace_back(Tensor::empty({next.count()}, real, device)).mutable_raw();
    p.walk.dtypes[k] = next.dtypes[from] = real;
    int64_t stride = 1;
    for (int d = 0; d < next.rank; ++d) {
      next.strides[d][to] = p.walk.strides[d][k];
      if (totalled && d == p.along) continue;
      p.walk.strides[d][k] = next.strides[d][from] = std::exchange(stride, stride * next.sizes[d]);
    }
    if (totalled) p.part_strides[k] = next.strides[p.along][from] = stride;
  }
  next.leader = count;
  next.simplify();
  return next;
}

// A kernel reduces along one dimension. What it leaves, as parts or along other dimensions, goes to the next.
void run_walk(const Loops& loops, const Walk& walk, Device device, double scale) {
  Plan p{walk};
  unsigned streamed = walk.defined;  // the operands that are read or written once for each element
  if (loops.of_partials != nullptr) {
    const int along = dimension_to_reduce(walk, loops.outputs);
    p.along = std::min(along, 1);
    for (int d = along; d > 1; --d) p.walk.swap_dimensions(d, d - 1);
    p.walk.rank = std::max(p.walk.rank, 2);
    for (int k = 0; k < loops.outputs; ++k) {
      if (walk.has(k) && p.walk.strides[p.along][k] == 0) p.totalled |= 1U << k;
      for (int d = 0; d < walk.rank; ++d) streamed &= is_broadcast(walk, k, d) ? ~(1U << k) : ~0U;
    }
  }
  device == Device::cpu ? arrange_for_cpu(p) : arrange_for_gpu(p, streamed);

  const DType real = real_of(loops, walk);
  std::vector<Tensor> partials;
  std::vector<Walk> unfinished;
  const int together = p.along >= 0 ? loops.of_partials().outputs : 0;
  for (int k = 0; p.along >= 0 && k < loops.outputs; k += together) {
    bool is_partial = (p.totalled >> k & 1) != 0 && p.parts > 1;
    for (int d = 0; d < p.walk.rank; ++d) is_partial |= d != p.along && is_broadcast(p.walk, k, d);
    if (is_partial) unfinished.push_back(redirect(p, k, together, real, device, partials));
  }
  for (int k = 0; !unfinished.empty() && k < loops.outputs; ++k) {
    const bool packs = p.teams.wide && can_be_packed(p.walk, k) && p.part_strides[k] % 4 == 0;
    p.teams.packed = packs ? p.teams.packed | 1U << k : p.teams.packed & ~(1U << k);
  }
  for (int k = 0; p.along >= 0 && k < walk.operands; ++k)
    p.advance[k] = p.walk.strides[p.along][k] * (p.along == 0 ? 8 : 1) << p.group_bits;
  p.scale = unfinished.empty() ? scale : 1;
  run(device, PlannedLoops{loops, p, real});
  for (const Walk& next : unfinished) run_walk(loops.of_partials(), next, device, scale);
}

int experiment() { static const int x = getenv("FT_X") ? atoi(getenv("FT_X")) : 0; return x; }

// The bits of a team that gives a warp neighbouring elements, if threads go along dimension d.
int bits_to_fill_warp(const Walk& walk, int d) { return bits_for(ceil_div(32, walk.count() / walk.count(d))); }

// The dimension along which a thread's single elements lie. It is the one in which an operand is contiguous,
// if the first is not, and otherwise the first that leaves few threads idle.
int dimension_to_share(const Walk& walk) {
  for (int k = 0; k < walk.operands; ++k) {
    if (const int d = walk.crossing_dimension(k); d != 0 && walk.sizes[d] >= 4) return d;
  }
  const auto use = [&](int d) {
    return std::min(7., 8. * walk.sizes[d] / round_up(walk.sizes[d], 8 << bits_to_fill_warp(walk, d)));
  };
  return std::ranges::max(std::views::iota(0, walk.rank), {}, use);
}

}  // namespace

void form_teams(Plan& plan, unsigned wanted) {
  Walk& walk = plan.walk;
  Teams teams{.wide = walk.sizes[0] >= 8 && wanted != 0};
  for (int k = 0; k < walk.operands; ++k) {
    if ((wanted >> k & 1) == 0 || walk.strides[0][k] == 0) continue;
    teams.wide &= can_be_packed(walk, k);
    teams.bits |= size_of(walk.dtypes[k]) == 4 ? 1 : 0;  // Such runs fill a sector only in pairs.
  }
  if (walk.sizes[0] < 48 && walk.sizes[0] % (8 << teams.bits) != 0) teams.wide = false;
  plan.across_slots = plan.along == 1;
  if (!teams.wide && plan.along == 1 && (experiment() & 4) == 0 && walk.sizes[0] < (walk.sizes[1] < 16 ? 8 : 256)) {
    // Short rows would leave threads idle, so a thread's elements go down the rows, into one total.
    walk.swap_dimensions(plan.along = teams.bits = 0, 1);
  } else if (!teams.wide) {
    const int shared = plan.along < 0 && walk.count() <= INT32_MAX ? dimension_to_share(walk) : 0;
    teams.bits = std::min(bits_to_fill_warp(walk, shared), bits_for(ceil_div(walk.sizes[shared], 8)));
    plan.abreast = Divisor(walk.count() / walk.count(shared));
    for (int d = shared; d > 0; --d) walk.swap_dimensions(d, d - 1);
  }
  for (int k = 0; (teams.wide || teams.bits == 0) && k < walk.operands; ++k)
    teams.packed |= can_be_packed(walk, k) ? 1U << k : 0;
  teams.items = ceil_div(walk.sizes[0], 8 << teams.bits) << teams.bits;
  plan.teams = teams;
  plan.slots = teams.items * walk.count(1);
  for (int d = 0; d < walk.rank; ++d) plan.divisors[d] = Divisor(d == 0 ? teams.items : walk.sizes[d]);
}

Tensor in_order_of(const Tensor& model, const Tensor& x) {
  if (x.device() != Device::cuda || x.shape() != model.shape() || x.strides() == model.strides())
    return x;
  if (x.numel() < 1 << 16 || Walk(x.shape(), std::array{model, x}, 0).crossing_dimension(1) == 0) return x;
  const Tensor copy = empty_in_order_of(model, x.shape(), x.dtype());
  convert(copy, x);
  return copy;
}

Loops Add::of_partials() { return compile<1, Add>(kIdentity); }

void run_loops(const Loops& loops, const Shape& shape, std::span<const Tensor> operands, double scale) {
  const Tensor& leader = largest_of(operands);
  if (shape.numel() == 0) {
    for (int k = 0; k < loops.outputs; ++k) {
      if (operands[k].defined() && operands[k].numel() > 0)
        operands[k].fill(loops.doubles.none.at[k] * scale);
    }
    return;
  }
  const Walk walk(shape, operands, loops.outputs);
  std::vector<Tensor> agreeing;
  for (int k = loops.outputs; leader.device() == Device::cuda && k < walk.operands; ++k) {
    const int d = walk.crossing_dimension(k);
    if (d == 0 || (loops.of_partials == nullptr && d == dimension_to_share(walk))) continue;
    if (agreeing.empty()) agreeing.assign(operands.begin(), operands.end());
    agreeing[k] = in_order_of(leader, operands[k]);
  }
  run_walk(loops, agreeing.empty() ? walk : Walk(shape, agreeing, loops.outputs), leader.device(), scale);
}

void convert(const Tensor& to, const Tensor& from) {
  if (to.numel() == 0) return void(from.broadcast_to(to.shape()));
  Plan p{Walk(to.shape(), std::array{to, from})};
  if (to.device() != Device::cpu || p.walk.crossing_dimension(1) != 0)
    return run_walk(compile<1>(kIdentity), p.walk, to.device(), 1);
  arrange_for_cpu(p);
  if (!dry_run()) copy_on_cpu(p.walk);
}

}  // namespace ft::detail
