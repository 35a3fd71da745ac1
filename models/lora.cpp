#include "flashtape/models/lora.h"

#include <cmath>
#include <set>

#include "flashtape/models/vocabulary.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/matmul/low_rank.h"
#include "flashtape/ops/matmul/matmul.h"

namespace ft {
namespace {

using detail::AdaptedLayer;

// Collects the linear layers in a model's list, with the targets that each has.
class Projections {
 public:
  explicit Projections(Model& model) : joins_qkv_(detail::has_learned_positions(model)) {
    for (const LayerRef& layer : model.list_layers()) std::visit([&](auto* listed) { add(*listed); }, layer);
    require(!all.empty(), "LoRA has nothing to adapt, since the model's list_layers() names no linear layer");
  }

  std::vector<AdaptedLayer> all;

 private:
  // The targets divide the layer's rows in this order.
  void add(Linear& layer, const std::vector<std::pair<std::string, int64_t>>& targets) {
    AdaptedLayer& added = all.emplace_back(AdaptedLayer{&layer, detail::layer_name_of(layer.weight), {}});
    for (int64_t end = 0; const auto& [target, rows] : targets) {
      added.parts.push_back({target, {end, end + rows}});
      end += rows;
    }
  }
  void add_whole(Linear& layer, const std::string& target) { add(layer, {{target, layer.weight.dim(0)}}); }

  void add(Linear& layer) {
    const std::string name = detail::layer_name_of(layer.weight);
    add_whole(layer, name.substr(name.rfind('.') + 1));
  }
  void add(Attention& layer) {
    const std::vector<int64_t> sizes = layer.qkv_sizes();
    joins_qkv_ ? add_whole(layer.qkv, "qkv")
               : add(layer.qkv, {{"q", sizes[0]}, {"k", sizes[1]}, {"v", sizes[2]}});
    add_whole(layer.out, "o");
  }
  void add(Mlp& layer) {
    const int64_t hidden = layer.options.hidden;
    is_gated(layer.options.activation) ? add(layer.up, {{"gate", hidden}, {"up", hidden}})
                                       : add_whole(layer.up, "up");
    add_whole(layer.down, "down");
  }
  void add(Block& block) { add(block.attention), add(block.mlp); }
  void add(const Embedding& /*table*/) {}
  void add(const Positions& /*table*/) {}

  bool joins_qkv_;
};

// The layers that the options adapt. Throws, naming `action`, if the model has been changed or split.
std::vector<AdaptedLayer> plain_layers(Model& model, const LoraOptions& options, const char* action) {
  require(model.parameters().tensor_ranks().size() == 1, "cannot ", action,
          " a model that is split over ranks");
  std::vector<AdaptedLayer> layers = detail::adapted_layers(model, options);
  for (const Projections projections(model); const AdaptedLayer& layer : projections.all)
    require(layer.linear->is_plain(), "cannot ", action, " a model whose layers were changed, as ",
            layer.name, " was");
  return layers;
}

// Our names for what may be one of PEFT's.
std::vector<std::string> targets_named(const std::string& name, const std::vector<std::string>& all) {
  if (std::ranges::count(all, name) > 0) return {name};
  if (name == "all-linear") return all;
  if (name == "c_attn") return {"qkv"};
  if (name == "c_fc") return {"up"};
  if (name == "c_proj") return {"o", "down"};
  return {name.ends_with("_proj") ? name.substr(0, name.rfind('_')) : name};
}

// Throws unless the adapter has this tensor, in this shape.
const Tensor& weight_of(const LoraAdapter& adapter, const std::string& name, const Shape& shape) {
  const auto found = adapter.weights.find(name);
  require(found != adapter.weights.end(), "the adapter has no '", name, "'");
  require(found->second.shape() == shape, "the adapter's '", name, "' is ", found->second.shape(),
          ", but the model needs ", shape);
  return found->second;
}

struct Factors {
  Factors(const LoraAdapter& adapter, const AdaptedLayer& layer)
      : a(weight_of(adapter, layer.name + ".lora_a",
                    {adapter.options.rank * std::ssize(layer.parts), layer.in()})),
        b(weight_of(adapter, layer.name + ".lora_b", {layer.out(), adapter.options.rank})) {}

  Tensor a, b;
};

// The replacement of a layer that has an adapter.
struct LowRankUpdate {
  // If N ranks have split the layer since, each has 1/N of every part's rows, so every N-th row stands for
  // them.
  Var blocks() const {
    if (!part_of_row.defined()) return b;
    return detail::spread_into_blocks(b, part_of_row.reshape({b.dim(0), -1}).select(1, 0).contiguous(),
                                      parts);
  }
  Var operator()(const Linear& base, const Var& x, const Var& residual) const {
    return low_rank_linear(x, base.weight, a, blocks(), scale, base.bias, residual);
  }

  Var a, b;
  Tensor part_of_row;
  int parts;
  double scale;
};

void set_new_tokens(LanguageModel& model, const LoraAdapter& adapter) {
  if (adapter.new_tokens.empty() || adapter.weights.empty()) return;
  model.grow_vocab(std::ranges::max(adapter.new_tokens) + 1);
  for (const std::string& table : detail::token_table_names(model)) {
    const Shape shape{std::ssize(adapter.new_tokens), model.parameters()[table + ".weight"].dim(1)};
    detail::set_token_rows(model, table, adapter.new_tokens, weight_of(adapter, table + ".rows", shape));
  }
}

}  // namespace

void add_lora(Parameters& parameters, Linear& layer, const std::string& name, int rank, double alpha,
              const std::vector<RowRange>& parts) {
  const int64_t out = layer.weight.dim(0), in = layer.weight.dim(1);
  const int64_t count = std::max<int64_t>(1, std::ssize(parts));
  require(rank >= 1 && std::isfinite(alpha), name, ": LoRA needs a rank of 1 or more and a finite alpha");
  require(layer.is_plain(), name, ": the layer already has a replacement");

  std::vector<int32_t> numbers(out, parts.empty() ? 0 : -1);
  for (int32_t part = 0; const auto [begin, end] : parts) {
    require(0 <= begin && begin < end && end <= out &&
                std::count(numbers.begin() + begin, numbers.begin() + end, -1) == end - begin,
            name, ": the parts must lie apart within the layer's ", out, " rows");
    std::fill(numbers.begin() + begin, numbers.begin() + end, part++);
  }
  const bool is_whole = std::ranges::count(numbers, 0) == out;
  const Tensor part_of_row = is_whole ? Tensor() : Tensor::from(numbers, {out}, parameters.device());

  const double bound = 1 / std::sqrt(in);  // as in PEFT
  const Var a = parameters.add(name + ".lora_a", random::uniform({count * rank, in}, -bound, bound),
                               Parameters::Kind::linear);
  const Var b = parameters.add(name + ".lora_b", Tensor::zeros({out, rank}), Parameters::Kind::linear);
  parameters.unfreeze(
      [&](const Parameters::Entry& entry) { return entry.name.starts_with(name + ".lora_"); });
  layer.replacement = LowRankUpdate{a, b, part_of_row, static_cast<int>(count), alpha / rank};
}

ScopedAdapter::ScopedAdapter(const Model& model, Mode mode) {
  if (std::ranges::none_of(model.parameters().entries(),
                           [](const auto& entry) { return entry.name.ends_with(".lora_a"); }))
    return;
  require(model.parameters().tensor_ranks().size() == 1,
          "cannot merge or turn off an adapter that is split over ranks");
  const NoGrad no_grad;
  const Scope scope("merged_adapter");
  for (const Projections projections(const_cast<Model&>(model));
       const AdaptedLayer& layer : projections.all) {
    const auto* update = layer.linear->replacement.target<LowRankUpdate>();
    if (update == nullptr) continue;
    Linear plain = *layer.linear;
    plain.replacement = nullptr;
    if (mode == merged)
      plain.weight =
          detail::folded(plain.weight.value(), update->a.value(), update->blocks().value(), update->scale);
    swapped_.emplace_back(layer.linear, plain);
  }
  swap();  // only now that nothing can throw
}

void ScopedAdapter::swap() {
  for (auto& [own, other] : swapped_) std::swap(*own, other);
}

LoraOptions LoraOptions::resolved(Model& model) const {
  require(rank >= 1, "LoRA needs a rank of 1 or more, got ", rank);
  std::vector<std::string> all;
  std::string listed;
  for (const Projections projections(model); const AdaptedLayer& layer : projections.all) {
    for (const AdaptedLayer::Part& part : layer.parts) {
      if (std::ranges::count(all, part.target) > 0) continue;
      listed += (all.empty() ? "" : ", ") + part.target;
      all.push_back(part.target);
    }
  }
  std::set<std::string> wanted;
  for (const std::string& name : targets) {
    for (const std::string& target : targets_named(name, all)) {
      require(std::ranges::count(all, target) > 0, "the model has no LoRA target '", name, "'; it has ",
              listed);
      wanted.insert(target);
    }
  }
  std::erase_if(all, [&](const std::string& target) { return !targets.empty() && !wanted.contains(target); });
  return {rank, alpha.value_or(2.0 * rank), all};
}

std::vector<AdaptedLayer> detail::adapted_layers(Model& model, const LoraOptions& options) {
  const std::vector<std::string> targets = options.resolved(model).targets;
  std::vector<AdaptedLayer> layers = Projections(model).all;
  for (AdaptedLayer& layer : layers)
    std::erase_if(layer.parts,
                  [&](const auto& part) { return std::ranges::count(targets, part.target) == 0; });
  std::erase_if(layers, [](const AdaptedLayer& layer) { return layer.parts.empty(); });
  return layers;
}

void attach_adapter(LanguageModel& model, const LoraAdapter& adapter) {
  const LoraOptions options = adapter.options.resolved(model);
  const std::vector<AdaptedLayer> layers = plain_layers(model, options, "attach an adapter to");
  set_new_tokens(model, adapter);
  model.parameters().freeze();
  for (const AdaptedLayer& layer : layers) {
    std::vector<RowRange> parts;
    parts.reserve(layer.parts.size());
    for (const AdaptedLayer::Part& part : layer.parts) parts.push_back(part.rows);
    add_lora(model.parameters(), *layer.linear, layer.name, options.rank, options.alpha.value_or(0), parts);
    if (adapter.weights.empty()) continue;
    const Factors stored(adapter, layer);
    model.parameters().assign(layer.name + ".lora_a", stored.a);
    model.parameters().assign(layer.name + ".lora_b", stored.b);
  }
}

LoraAdapter read_adapter(const LanguageModel& model, LoraAdapter attached) {
  auto& listed = const_cast<LanguageModel&>(model);  // Its layers are only read.
  attached.options = attached.options.resolved(listed);
  attached.weights.clear();
  for (const AdaptedLayer& layer : detail::adapted_layers(listed, attached.options)) {
    for (const std::string& name : {layer.name + ".lora_a", layer.name + ".lora_b"})
      attached.weights[name] = model.parameters().entry(name).whole();
  }
  if (attached.new_tokens.empty()) return attached;
  for (const std::string& table : detail::token_table_names(listed))
    attached.weights[table + ".rows"] = detail::token_rows(model, table, attached.new_tokens);
  return attached;
}

void merge_adapter(LanguageModel& model, const LoraAdapter& adapter) {
  const LoraOptions options = adapter.options.resolved(model);
  const std::vector<AdaptedLayer> layers = plain_layers(model, options, "merge an adapter into");
  std::vector<Factors> factors;  // All are checked before any weight changes.
  factors.reserve(layers.size());
  for (const AdaptedLayer& layer : layers) factors.emplace_back(adapter, layer);
  set_new_tokens(model, adapter);

  const auto widened = [&](const Tensor& x) {
    return x.to(accumulator_of(model.dtype())).to(model.device());
  };
  const int64_t rank = options.rank;
  for (size_t i = 0; i < layers.size(); ++i) {
    const Tensor& weight = model.parameters().entry(layers[i].name + ".weight").master;
    for (int64_t p = 0; p < std::ssize(layers[i].parts); ++p) {
      const auto [begin, end] = layers[i].parts[p].rows;
      const Var update = matmul(widened(factors[i].b.slice(0, begin, end)),
                                widened(factors[i].a.slice(0, p * rank, (p + 1) * rank)),
                                options.alpha.value_or(0) / options.rank);
      const Tensor rows = weight.slice(0, begin, end);
      rows.copy_from((widened(rows) + update).value());
    }
  }
  model.parameters().refresh();
}

}  // namespace ft
