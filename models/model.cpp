#include "flashtape/models/model.h"

#include <bit>

#include "flashtape/core/kernel.h"
#include "flashtape/core/storage.h"
#include "flashtape/models/tensor_parallel.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/loss/loss.h"
#include "flashtape/ops/view/view.h"

namespace ft {
namespace {

Var last_token(const Var& x) { return slice(x, 1, x.dim(1) - 1, x.dim(1)); }

}  // namespace

const Tensor& NamedTensors::operator[](const std::string& name) const {
  if (const auto found = tensors_.find(name); found != end()) return found->second;
  std::string names;
  for (const auto& named : tensors_) names += detail::join(names.empty() ? "" : ", ", "'", named.first, "'");
  fail("the batch has no '", name, "'; it has ", names.empty() ? "nothing" : names);
}

int64_t NamedTensors::rows() const {
  require(!tensors_.empty(), "the batch has no tensor");
  const auto& first = *begin();
  for (const auto& [name, tensor] : tensors_) {
    require(tensor.defined() && tensor.rank() >= 1,
            "each tensor of a batch needs a first dimension for its rows, but '", name, "' is ", tensor);
    require(tensor.dim(0) == first.second.dim(0), "the tensors of a batch need as many rows, but '",
            first.first, "' is ", first.second.shape(), " and '", name, "' is ", tensor.shape());
  }
  return first.second.dim(0);
}

NamedTensors NamedTensors::map(const std::function<Tensor(const Tensor&)>& change) const {
  NamedTensors result;
  for (const auto& [name, tensor] : tensors_) result.set(name, change(tensor));
  return result;
}

NamedTensors NamedTensors::slice(int64_t begin, int64_t end) const {
  return map([&](const Tensor& x) { return x.slice(0, begin, end); });
}

NamedTensors NamedTensors::to(Device device) const {
  return map([&](const Tensor& x) { return x.to(device); });
}

void Model::split_over(const Group& group) {
  if (group.size() == 1) return;
  for (const LayerRef& layer : list_layers()) {
    const auto split = [&](auto* listed) {
      if constexpr (requires { ft::split_over(group, parameters_, *listed); })
        ft::split_over(group, parameters_, *listed);
    };
    std::visit(split, layer);
  }
  require(parameters_.tensor_ranks().size() > 1,
          "this model cannot be split over tensor ranks, since its list_layers() names no block; leave "
          "--tensor out");
}

std::vector<Embedding*> detail::token_tables(LanguageModel& model) {
  std::vector<Embedding*> tables;
  for (const LayerRef& layer : model.list_layers()) {
    Embedding* const* table = std::get_if<Embedding*>(&layer);
    if (table != nullptr && (*table)->count == model.vocab()) tables.push_back(*table);
  }
  return tables;
}

bool detail::has_learned_positions(Model& model) {
  return std::ranges::any_of(model.list_layers(), [](const LayerRef& layer) {
    Positions* const* positions = std::get_if<Positions*>(&layer);
    return positions != nullptr && (*positions)->weight.defined();
  });
}

void LanguageModel::grow_vocab(int vocab) {
  if (vocab <= vocab_) return;
  const std::vector<Embedding*> tables = detail::token_tables(*this);
  for (Embedding* table : tables) table->grow(parameters(), vocab);
  const NoGrad no_grad;
  require(!tables.empty() && logits(Tensor::zeros({1, 1}, DType::i32)).dim(-1) >= vocab, "the model has ",
          vocab_, " tokens and needs ", vocab,
          ". It can get more only if its embedding and its head are Embeddings that list_layers() names");
  vocab_ = vocab;
}

Var LanguageModel::loss(const NamedTensors& batch, const Pass& pass) const {
  const Var x = hidden(batch["inputs"], detail::pass_for_batch(pass, *this, batch));
  const Scope head("head"), logits("logits");
  return cross_entropy(logits_of(x), batch["targets"]);
}

Var LanguageModel::log_probabilities_of(const Var& hidden, const Tensor& targets) const {
  constexpr int64_t kMostLogits = 1 << 25;
  const int64_t length = std::max<int64_t>(1, kMostLogits / vocab_ / std::max<int64_t>(1, hidden.dim(0)));
  std::vector<Var> parts = split(hidden, length, 1);
  for (int64_t first = 0; Var & part : parts) {
    const Tensor own = targets.slice(1, first, first + part.dim(1));
    first += part.dim(1);
    part =
        checkpoint([this, own](const Var& x) { return -cross_entropy_per_token(logits_of(x), own); }, part);
  }
  return concat(parts, 1);
}

double LanguageModel::count(const NamedTensors& batch) const {
  if (!batch.contains("targets")) return Model::count(batch);  // It is for another objective.
  return static_cast<double>(
      std::ranges::count_if(batch["targets"].to_vector<int32_t>(), [](int32_t id) { return id >= 0; }));
}

Var LanguageModel::logits(const Tensor& inputs, bool last_only) const {
  const Var x = hidden(inputs, {});
  return logits_of(last_only ? last_token(x) : x);
}

KvCacheOptions LanguageModel::cache_options(int sequences) const {
  std::optional<KvCacheOptions> options = cache_layout();
  if (!options) fail("this model has no KV cache; give it a cache_layout()");
  options->sequences = sequences;
  return *options;
}

Tensor LanguageModel::next_logits(const Tensor& inputs, KvCache& cache, const std::vector<int>& sequences,
                                  const Tensor& preceding) const {
  require(
      inputs.rank() == 2 && inputs.dim(0) == std::ssize(sequences) && cache.options().capacity <= context_,
      "next_logits: expected ids [", sequences.size(), ", T] and a cache of at most ", context_,
      " tokens, got ", inputs, " and ", cache.options().capacity);
  cache.extend(sequences, static_cast<int>(inputs.dim(1)));
  const Var x = detail::run_with(Pass().with_cache(cache, preceding),
                                 [&](const Pass& pass) { return hidden(inputs, pass); });
  return logits_of(last_token(x)).value().select(1, 0);
}

Tensor document_positions(const Tensor& ids, int32_t start) {
  require(ids.defined() && ids.rank() == 2, "packed documents: expected ids [B, T], got ", ids);
  std::vector<int32_t> positions;
  for (const int32_t id : ids.to_vector<int32_t>())
    positions.push_back(id == start || positions.size() % ids.dim(1) == 0 ? 0 : positions.back() + 1);
  return Tensor::from(positions, ids.shape());
}

int64_t detail::common_size(int64_t size, Device device, int sizes) {
  if (device == Device::cpu) return size;
  return round_up(size, std::max<int64_t>(1, static_cast<int64_t>(std::bit_floor<uint64_t>(size)) / sizes));
}

NamedTensors detail::batch_for(const Model& model, const NamedTensors& rows, int step) {
  if (!model.is_dynamic()) return rows.to(model.device());
  const NoGrad no_grad;
  NamedTensors prepared = model.prepare(rows.to(Device::cpu), step);
  require(prepared.rows() == rows.rows(), "a model's prepare() was given ", rows.rows(),
          " rows, but returned ", prepared.rows());
  return prepared;
}

bool detail::is_packed(const Model& model, const NamedTensors& batch) {
  if (!batch.contains("positions")) return false;
  if (dynamic_cast<const LanguageModel*>(&model) != nullptr) return true;
  // Another model may use that name for something else, unless its batch is laid out as PackedExamples' are.
  const Shape& rows = batch["positions"].shape();
  return std::ranges::all_of(std::array{"inputs", "targets", "positions"}, [&](const char* name) {
    return batch.contains(name) && batch[name].dtype() == DType::i32 && rows.rank() == 2 &&
           batch[name].shape() == rows;
  });
}

std::vector<int32_t> detail::sequence_offsets(const NamedTensors& batch) {
  const Tensor& positions = batch["positions"];
  require(positions.dtype() == DType::i32 && positions.rank() == 2 &&
              positions.shape() == batch["inputs"].shape(),
          "a batch's positions must be i32 and shaped like its inputs, got ", positions);
  // A dry run has no values, and takes each row for one sequence.
  const std::vector<int32_t> values =
      positions.storage()->has_values() ? positions.to_vector<int32_t>() : std::vector<int32_t>();
  const auto count = static_cast<int32_t>(positions.numel()), length = static_cast<int32_t>(positions.dim(1));
  std::vector<int32_t> offsets;
  for (int32_t row = 0; row < count; row += length) {
    offsets.push_back(row);
    for (int32_t at = row + 1; at < row + length && !values.empty(); ++at) {
      if (values[at] == 0) offsets.push_back(at);
    }
  }
  offsets.push_back(count);
  return offsets;
}

Pass detail::pass_for_batch(const Pass& pass, const Model& model, const NamedTensors& batch) {
  if (pass.positions.defined() || !is_packed(model, batch)) return pass;
  return pass.with_sequences(Sequences(sequence_offsets(batch), model.device()),
                             batch["positions"].to(model.device()));
}

}  // namespace ft
