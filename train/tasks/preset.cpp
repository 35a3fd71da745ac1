// The values of the presets. docs/training.md and docs/recipes.md list them.
#include "flashtape/train/tasks/preset.h"

#include <array>
#include <cmath>

#include "flashtape/core/kernel.h"
#include "flashtape/models/speedrun.h"

namespace ft {
namespace {

using Entry = Parameters::Entry;

constexpr double kTokensForEachWeight = 10;  // in a run that is given no length
constexpr double kTunedWidth = 512;          // the rates below are scaled from this
constexpr AdamWRule kAdamW{.beta1 = 0.8, .beta2 = 0.99, .epsilon = 1e-10};

struct Sizes {
  int width, head_size, context, tokens_of_a_step;
};

// Small models learn more from depth than from width, so they are narrower than the rule for the others.
Sizes sizes_at(int depth) {
  constexpr std::array<Sizes, 6> kSmall{{{64, 32, 64, 512},
                                         {64, 32, 64, 512},
                                         {96, 32, 128, 1024},
                                         {128, 32, 128, 2048},
                                         {256, 64, 256, 4096},
                                         {384, 128, 1024, 24576}}};
  if (depth <= std::ssize(kSmall)) return kSmall.at(depth - 1);
  return {64 * depth, depth % 2 == 0 ? 128 : 64, 1024,
          std::max(kSmall.back().tokens_of_a_step, 384 * depth * depth)};
}

// The optimiser's own rate is that of the matrices, which Muon steps. A run has dropout if it repeats its
// text, and then the embedding and the head would memorise that unless they decayed too.
std::vector<ParameterGroup> groups_for(const GptConfig& c, bool is_speedrun, const Preset::Groups& given) {
  const double of_embedding = 100 * std::sqrt(c.width / kTunedWidth),
               of_tables = given.table_rate * of_embedding;
  std::vector<ParameterGroup> groups{
      {.parameters = c.tied ? "tokens.*" : "head.*",
       .rate_scale = 8,
       .weight_decay = given.head_decay + 4 * c.dropout},
      {.parameters = "tokens.*", .rate_scale = of_embedding, .weight_decay = c.dropout / 3},
      {.parameters = "*norm.*", .rate_scale = 10, .weight_decay = 0}};
  if (given.muon_by_head && c.resolved().value_size == 0)
    groups.push_back({.parameters = "*.qkv.weight", .muon_rows = c.resolved().head_size});
  if (!is_speedrun) return groups;
  const double inputs = Speedrun::input_scale(c);
  if (c.ngram_table > 0)
    groups.push_back({.parameters = "*gram_table.*",
                      .rule = SparseRmsRule(),
                      .rate_scale = of_tables * inputs,
                      .weight_decay = 0});
  groups.insert(
      groups.end(),
      {{.parameters = "*_table.*", .rule = SparseRmsRule(), .rate_scale = of_tables, .weight_decay = 0},
       {.parameters = "*_gate.*", .rule = kAdamW, .weight_decay = 0},
       {.parameters = "match_lengths.*", .rule = kAdamW, .rate_scale = 10 * inputs, .weight_decay = 0}});
  return groups;
}

// In this order, a name's first match gives its deviation.
void draw_modern_weights(const Gpt& model) {
  const GptConfig& c = model.config();
  const double usual = 1 / std::sqrt(c.width);
  const std::vector<std::pair<Parameters::Selector, double>> deviations{
      {c.tied ? "tokens.*" : "head.*", c.tied ? 0.02 : 0.001},
      {"tokens.*", 0.8},
      {"*.qkv.weight", usual},
      {"*.mlp_up.weight", 0.4 * usual},
      {"positions.*", 0.02}};
  for (const Entry& entry : model.parameters().entries()) {
    const auto found = std::ranges::find_if(deviations, [&](const auto& row) { return row.first(entry); });
    if (found == deviations.end()) continue;
    const Tensor weights = entry.unpadded();
    weights.copy_from(random::normal(weights.shape(), found->second, DType::f32, model.device()));
  }
  model.parameters().refresh();
}

}  // namespace

double detail::multiplied_weights(const GptConfig& config) {
  const GptConfig c = config.resolved();
  const int mlp_layers = is_gated(c.activation_kind()) ? 3 : 2;
  const double of_a_block =
      1.0 * (c.heads + c.kv_heads) * (c.head_size + c.value_head_size()) + 1.0 * mlp_layers * c.hidden;
  return (c.layers * of_a_block + c.vocab) * c.width;
}

std::string detail::describe_sizes(const GptConfig& config) {
  const auto count = [](int n, const char* noun) { return join(n, ' ', noun, n == 1 ? "" : "s"); };
  return join(count(config.layers, "layer"), ", ", count(config.heads, "head"), ", width ", config.width);
}

Preset::Preset(std::string_view name, int depth) : name_(name), depth_(depth) {
  require(is_scaled() || name == "tiny" || name == "small" || name == "gpt2", "unknown preset '", name,
          "': expected tiny, small, gpt2, modern or speedrun");
  require(1 <= depth && depth <= kLargestDepth, "the depth must be from 1 to ", kLargestDepth, ", got ",
          depth);
}

GptConfig Preset::config() const {
  if (name_ == "tiny") return {};
  if (name_ == "small") return {.layers = 6, .heads = 6, .width = 384, .context = 256, .dropout = 0.2};
  if (name_ == "gpt2")
    return {.layers = 12, .heads = 12, .width = 768, .context = 1024, .vocab = 50257, .bias = true};
  const Sizes sizes = sizes_at(depth_);
  GptConfig config{.layers = depth_,
                   .heads = sizes.width / sizes.head_size,
                   .width = sizes.width,
                   .context = sizes.context,
                   .vocab = 16384,
                   .form = Form::llama,
                   .tied = depth_ >= 3,  // A narrower table cannot serve as both.
                   .norm_epsilon = 1e-6,
                   .rope_theta = 1e4,
                   .qk_norm = true};
  if (name_ != "speedrun") return config;
  config.activation = ActivationKind::relu_squared;
  config.ngrams = {2, 2, 3, 3};  // Two hashes of one n-gram seldom both collide.
  return config;
}

TrainOptions Preset::recipe(const GptConfig& config, const Groups& groups) const {
  if (name_ == "tiny") return {};
  if (name_ == "small") return {.steps = 5000, .batch = 64};
  if (name_ == "gpt2")
    return {
        .steps = 5000, .batch = 32, .optimizer = {.learning_rate = 6e-4, .beta2 = 0.95}, .warmup_steps = 200};
  const int rows = std::max(1, sizes_at(depth_).tokens_of_a_step / config.context);
  const int accumulate = detail::ceil_div(rows * config.context * depth_, 12 * 36 * 1024);
  const int batch = detail::ceil_div(rows, accumulate);
  const double tokens = 1.0 * batch * accumulate * config.context;
  const double steps = kTokensForEachWeight * detail::multiplied_weights(config) / tokens;
  const bool saves_time = config.dropout == 0;  // A run with dropout is short of text, and not of time.
  return {.steps = static_cast<int>(std::min(std::ceil(steps), 1e9)),
          .batch = batch,
          .accumulate = accumulate,
          .optimizer = {.learning_rate = 1e-3 * std::pow(kTunedWidth / config.width, 0.25),
                        .beta1 = kAdamW.beta1,
                        .beta2 = kAdamW.beta2,
                        .epsilon = kAdamW.epsilon,
                        .weight_decay = 0.5,
                        .clip = 0,
                        .muon = true,
                        .muon_rule = {.iterations = depth_ <= 4 ? 3 : 4,
                                      .even_rows = true,
                                      .momentum_warmup = 300},
                        .parameter_groups = groups_for(config, name_ == "speedrun", groups)},
          .warmup_steps = 20,
          .final_rate_fraction = 0.1,
          .schedule = schedule::wsd(0.65),
          .short_context = saves_time ? 0.5 : 0,
          .sampled_softmax = saves_time ? 0.9 : 0,
          .average = 0.6};
}

std::shared_ptr<LanguageModel> Preset::make_model(const GptConfig& config, Device device, DType dtype) const {
  if (name_ == "speedrun") return std::make_shared<Speedrun>(config, device, dtype);
  if (name_ != "modern") return std::make_shared<Gpt>(config, device, dtype);
  const auto model = std::make_shared<Gpt>(Gpt::blank(config, device, dtype));
  draw_modern_weights(*model);
  return model;
}

}  // namespace ft
