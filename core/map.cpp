// Plans an elementwise kernel or a reduction. A plan, and so the order of a sum, depends on the operands'
// strides and alignment, but not on the number of threads or on the GPU's model.
#include "flashtape/core/map_devices.h"

namespace ft::detail {
namespace {

bool is_broadcast(const Walk& walk, int operand, int d) {
  return walk.has(operand) && walk.sizes[d] > 1 && walk.strides[d][operand] == 0;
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
    const bool packs = p.teams.wide && can_be_packed(p.walk, k) && p.part_strides[k] % 4 == 0;
    p.teams.packed = packs ? p.teams.packed | 1U << k : p.teams.packed & ~(1U << k);
  }
  next.leader = count;
  next.simplify();
  return next;
}

// A kernel reduces along one dimension. What it leaves, as parts or along other dimensions, goes to the next.
void run_walk(const Loops& loops, const Walk& walk, Device device, double scale) {
  Plan p{walk};
  unsigned streamed = walk.defined;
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
  for (int k = 0; p.along >= 0 && k < walk.operands; ++k)
    p.advance[k] = p.walk.strides[p.along][k] * (p.along == 0 ? kShare : 1) << p.group_bits;
  p.scale = unfinished.empty() ? scale : 1;
  run(device, PlannedLoops{loops, p, real});
  for (const Walk& next : unfinished) run_walk(loops.of_partials(), next, device, scale);
}

}  // namespace

Tensor in_order_of(const Tensor& model, const Tensor& x) {
  if (x.device() != Device::cuda || x.shape() != model.shape() || x.strides() == model.strides()) return x;
  if (x.numel() < 1 << 16 || Walk(x.shape(), std::array{model, x}, 0).crossing_dimension(1) == 0) return x;
  Tensor copy = empty_in_order_of(model, x.shape(), x.dtype());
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
