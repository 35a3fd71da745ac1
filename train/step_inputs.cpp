#include "flashtape/train/step_inputs.h"

#include "flashtape/ops/view/view.h"

namespace ft::detail {
namespace {

bool have_one_layout(const NamedTensors& a, const NamedTensors& b) {
  return std::ranges::equal(a, b, [](const auto& x, const auto& y) {
    return x.first == y.first && x.second.shape() == y.second.shape() && x.second.dtype() == y.second.dtype();
  });
}

}  // namespace

StepInputs::StepInputs(const Model& model, const TrainOptions& options)
    : options_(options),
      layout_(options.optimizer.group, model.parameters()),
      pass_{.training = true,
            .attention = options.attention,
            .recompute = options.recompute,
            .all_dropout = options.dropout},
      batches_(options.accumulate),
      sequences_(options.accumulate),
      shares_(shares_on_device(model, std::vector<double>(options.accumulate))) {
  const Group& group = layout_.replicas;
  if (options.ring != 1) {
    require(layout_.tensor.size() == 1 || (options.ring > 1 && group.size() % options.ring == 0),
            "--ring must divide the ", group.size(), " groups of tensor ranks, but is ", options.ring,
            ". The numbers that would work are ", list_divisors(group.size()));
    const Ring& ring = ring_.emplace(group, options.ring, options.context);
    pass_ =
        pass_.with_attention([ring](const Var& q, const Var& k, const Var& v, const AttentionOptions& given) {
          return ring_attention(q, k, v, ring, given);
        });
    pass_.positions = ring.share_of(Tensor::range(options.context, model.device()).reshape({1, -1}));
    pass_.history = [](const Tensor&) -> Tensor {
      fail("a ring cannot train a model that looks at earlier ids; leave --ring out");
    };
  }
  const int64_t rings = group.size() / options.ring, own_ring = group.rank() / options.ring;
  require(options.batch >= rings, "a batch of ", options.batch, " cannot be shared by ", rings,
          ring_                       ? " rings"
          : layout_.tensor.size() > 1 ? " groups of tensor ranks"
                                      : " ranks");
  first_row_ = options.batch * own_ring / rings;
  end_row_ = options.batch * (own_ring + 1) / rings;
}

// Unfused attention launches other kernels for each packing.
bool StepInputs::can_be_replayed() const { return options_.attention != Backend::unfused || !sequences_[0]; }

random::State StepInputs::random_state(int step) const {
  return {
      options_.seed,        step, 0, static_cast<int32_t>(first_row_ * pieces_), ring_ ? ring_->member() : 0,
      layout_.tensor.rank()};
}

NamedTensors StepInputs::own_part(const NamedTensors& all, int batch) const {
  const int64_t start = int64_t{batch} * options_.batch;
  NamedTensors rows = all.slice((start + first_row_) * pieces_, (start + end_row_) * pieces_);
  if (!ring_) return rows;
  return rows.map([&ring = *ring_](const Tensor& x) { return x.rank() >= 2 ? ring.share_of(x) : x; });
}

NamedTensors StepInputs::own_parts(const NamedTensors& all) const {
  NamedTensors joined;
  for (const auto& [name, tensor] : all) {
    std::vector<Var> parts(options_.accumulate);
    for (int i = 0; i < options_.accumulate; ++i) parts[i] = own_part(all, i)[name];
    joined.set(name, concat(parts, 0).value());
  }
  return joined;
}

bool StepInputs::load_tensors(const NamedTensors& own, Device device, int batch) {
  NamedTensors& tensors = batches_[batch].tensors;
  const bool moves = !have_one_layout(own, tensors);
  if (moves) tensors = own.map([&](const Tensor& x) { return Tensor::empty(x.shape(), x.dtype(), device); });
  for (const auto& [name, tensor] : tensors) tensor.copy_from(own[name]);
  return moves;
}

// Puts the offsets of a packed batch's sequences where a graph finds them. Returns whether they needed a
// larger buffer, which gets some spare capacity, so that the graph is seldom recorded anew.
bool StepInputs::load_sequences(const Model& model, const NamedTensors& own, int batch) {
  require(!ring_, "a ring cannot take packed documents or examples");
  const Device device = model.device();
  if (device == Device::cpu) {  // It has no graph, and spare capacity would change how it rounds its sums.
    batches_[batch].pass = pass_for_batch(pass_, model, batches_[batch].tensors);
    return false;
  }
  const std::vector<int32_t> offsets = sequence_offsets(own);
  const auto count = static_cast<int>(offsets.size()) - 1,
             row_length = static_cast<int>(own["inputs"].dim(1));
  std::optional<Sequences>& room = sequences_[batch];
  const bool grows = !room || room->count() < count || room->longest() != row_length;
  if (grows) room = Sequences::with_room(count + count / 4 + 4, row_length, device);
  room->assign(offsets);
  batches_[batch].pass = pass_.with_sequences(*room, batches_[batch].tensors["positions"]);
  return grows;
}

bool StepInputs::load_sample(const std::optional<ClassSample>& sample, Device device) {
  std::optional<ClassSample>& own = pass_.sample;
  if (own && sample) {
    own->ids.copy_from(sample->ids);
    own->places.copy_from(sample->places);
    return false;
  }
  const bool changes = own || sample;
  own = sample ? std::optional(ClassSample{sample->ids.to(device), sample->places.to(device)}) : std::nullopt;
  return changes;
}

bool StepInputs::load(const Model& model, const NamedTensors& all, const std::optional<ClassSample>& sample,
                      int step) {
  pieces_ = all.rows() / options_.batch / options_.accumulate;
  const auto count_of = [&](const NamedTensors& batch) { return dry_run() ? 1 : model.count(batch); };
  const double count = count_of(all);
  const bool is_divided = options_.accumulate > 1 || options_.optimizer.group.size() > 1;
  bool has_moved = load_sample(sample, model.device());
  const NamedTensors prepared = model.is_dynamic() ? batch_for(model, own_parts(all), step) : NamedTensors();
  std::vector<double> shares;
  for (int i = 0; i < options_.accumulate; ++i) {
    const NamedTensors own = own_part(all, i);
    MicroBatch& batch = batches_[i];
    if (model.is_dynamic()) {
      batch.tensors = prepared.slice(i * own.rows(), (i + 1) * own.rows());
    } else if (load_tensors(own, model.device(), i)) {
      has_moved = true;
    }
    batch.pass = pass_;
    if (is_packed(model, own) && load_sequences(model, own, i)) has_moved = true;
    const double share = count > 0 ? (is_divided ? count_of(own) : count) / count : 0;
    shares.push_back(share / layout_.tensor.size());  // Each tensor rank computes this same loss.
  }
  if (shares != host_shares_) shares_.copy_from(shares_on_device(model, shares));
  host_shares_ = shares;
  return has_moved;
}

}  // namespace ft::detail
