#include "flashtape/models/tensor_parallel.h"

#include <numeric>

#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/parallel/collectives.h"

namespace ft {
namespace {

// The name of one of the layer's parameters: "block0.qkv" and then the suffix.
std::string parameter_of(const Linear& layer, const char* suffix) {
  return detail::layer_name_of(layer.weight) + suffix;
}

void require_splittable(const Parameters& parameters, std::initializer_list<const Linear*> layers) {
  for (const Linear* layer : layers) {
    require(parameters.entry(parameter_of(*layer, ".weight")).split.is_whole(), parameter_of(*layer, ""),
            " is already split over ranks");
    require(layer->is_plain() || parameters.contains(parameter_of(*layer, ".lora_a")),
            parameter_of(*layer, ""),
            " has a replacement that is no LoRA adapter, so it cannot be split over ranks");
  }
}

// `sizes` are what the ranks must divide, each with its name.
void require_divisible(const Group& group, std::initializer_list<std::pair<const char*, int64_t>> sizes) {
  int64_t common = 0;
  std::string named;
  for (const auto& [name, size] : sizes) {
    common = std::gcd(common, size);
    named += detail::join(named.empty() ? "" : ", ", name, " (", size, ")");
  }
  require(common % group.size() == 0, "cannot split the model over ", group.size(),
          " tensor ranks, because their number must divide each of these: ", named,
          ". The numbers that would work are ", detail::list_divisors(common));
}

// Splits those of the layer's parameters that it has.
void split_parameters(Parameters& parameters, const Linear& layer,
                      std::initializer_list<const char*> suffixes, const Split& split) {
  for (const char* suffix : suffixes) {
    if (parameters.contains(parameter_of(layer, suffix)))
      parameters.split(parameter_of(layer, suffix), split);
  }
}

void split_by_output(const Group& group, Parameters& parameters, const Linear& layer,
                     const std::vector<int64_t>& sections) {
  split_parameters(parameters, layer, {".weight", ".bias", ".lora_b"}, {group, 0, sections});
}

// The bias and the residual must be added once, so they come after the sum.
void split_by_input(const Group& group, Parameters& parameters, Linear& layer) {
  split_parameters(parameters, layer, {".weight", ".lora_a"}, {group, 1, {layer.weight.dim(1)}});
  layer.replacement = [group, adapter = layer.replacement](const Linear& base, const Var& x,
                                                           const Var& residual) {
    Linear part = base;
    part.bias = {};
    part.replacement = adapter;
    Var y = all_reduce(part(x), group);
    if (base.bias.defined()) y = y + base.bias;
    return residual.defined() ? y + residual : y;
  };
}

}  // namespace

void split_over(const Group& group, Parameters& parameters, Attention& layer) {
  if (group.size() == 1) return;
  AttentionLayerOptions& sizes = layer.options;
  require_splittable(parameters, {&layer.qkv, &layer.out});
  require_divisible(group, {{"heads", sizes.heads}, {"KV heads", sizes.kv_heads}});
  split_by_output(group, parameters, layer.qkv, layer.qkv_sizes());
  for (const Var& by_head : {layer.sinks, layer.relative_bias}) {
    if (by_head.defined()) parameters.split(by_head.origin().leaf->name, {group, 0, {sizes.heads}});
  }
  split_by_input(group, parameters, layer.out);
  sizes.heads /= group.size();
  sizes.kv_heads /= group.size();
}

void split_over(const Group& group, Parameters& parameters, Mlp& layer) {
  if (group.size() == 1) return;
  MlpOptions& sizes = layer.options;
  require_splittable(parameters, {&layer.up, &layer.down});
  require_divisible(group, {{"hidden units", sizes.hidden}});
  split_by_output(group, parameters, layer.up, std::vector(is_gated(sizes.activation) ? 2 : 1, sizes.hidden));
  split_by_input(group, parameters, layer.down);
  sizes.hidden /= group.size();
}

void split_over(const Group& group, Parameters& parameters, Block& block) {
  if (group.size() == 1) return;
  const AttentionLayerOptions& attention = block.attention.options;
  require_splittable(parameters, {&block.mlp.up, &block.mlp.down});
  require_divisible(group, {{"heads", attention.heads},
                            {"KV heads", attention.kv_heads},
                            {"hidden units", block.mlp.options.hidden}});
  split_over(group, parameters, block.attention);
  split_over(group, parameters, block.mlp);
}

}  // namespace ft
