#include "flashtape/train/score.h"

#include "flashtape/ops/index/index.h"
#include "flashtape/ops/view/view.h"
#include "flashtape/train/evaluate.h"

namespace ft {
namespace {

// Examples that share their first `trunk` inputs.
struct Tree {
  size_t first;  // example
  int64_t trunk;
  std::vector<int64_t> branches{};  // their lengths
  int64_t length = trunk;
};

int64_t inputs_before_first_target(const TokenExample& example) {
  return std::find(example.is_scored.begin() + 1, example.is_scored.end(), true) - example.is_scored.begin() -
         1;
}

std::vector<Tree> trees_of(std::span<const TokenExample> examples, int shareable) {
  std::vector<Tree> trees;
  for (size_t i = 0; i < examples.size(); ++i) {
    const TokenExample& example = examples[i];
    const int64_t start = inputs_before_first_target(example);
    const auto can_join = [&](const Tree& tree) {
      return tree.trunk > 0 && tree.trunk <= start &&
             tree.length + example.length() - tree.trunk <= shareable &&
             std::equal(example.ids.begin(), example.ids.begin() + tree.trunk,
                        examples[tree.first].ids.begin());
    };
    if (trees.empty() || !can_join(trees.back())) trees.push_back({i, start});
    trees.back().length += trees.back().branches.emplace_back(example.length() - trees.back().trunk);
  }
  return trees;
}

// The patterns of packed sequences have one size, so each tree's last branch goes on to the longest's end.
Pattern pattern_of(std::vector<Tree> trees, int64_t longest) {
  std::vector<Pattern> patterns;
  for (Tree& tree : trees) {
    tree.branches.back() += longest - tree.length;
    patterns.push_back(Pattern::shared_prefix(tree.trunk, tree.branches));
  }
  return Pattern::stack(patterns);
}

}  // namespace

int ExampleBatch::shareable_length(const LanguageModel& model) {
  int64_t longest = model.context();
  bool attends = false;
  Pass probe;
  probe.history = [&](const Tensor& ids) { return longest = 0, ids; };
  probe.attend = [&](int layer, const Var& qkv, int64_t kv_heads, const AttentionOptions& options) {
    attends = true;
    if (options.window.left >= 0) longest = std::min(longest, options.window.left + 1);
    if (options.causal == Causal::none || options.pattern.defined() || options.relative_bias.defined() ||
        options.alibi_slopes.defined())
      longest = 0;
    return Pass::attend_plainly(layer, qkv, kv_heads, options);
  };
  const NoGrad no_grad;
  model.hidden(Tensor::zeros({1, 1}, DType::i32, model.device()), probe);
  return attends ? static_cast<int>(longest) : 0;
}

ExampleBatch::ExampleBatch(const LanguageModel& model, std::span<const TokenExample> examples, int shareable)
    : examples_(std::ssize(examples)) {
  require(!examples.empty(), "a batch needs at least one example");
  for (const TokenExample& example : examples) {
    require(example.ids.size() == example.is_scored.size() && example.length() >= 1,
            "an example needs a flag for each token, and a scored token after its first");
    require(example.length() <= model.context(), "an example has ", example.length(),
            " tokens, which do not fit the model's context of ", model.context());
  }
  const Device device = model.device();
  const std::vector<Tree> trees = trees_of(examples, std::min(shareable, model.context()));
  int64_t total = 0;
  for (const Tree& tree : trees) total += tree.length;
  const int64_t width =
      examples_ == 1 ? total : std::min<int64_t>(model.context(), detail::common_size(total, device));

  std::vector<Tree> sequences;  // the trees, and padding that ends a row
  std::vector<int32_t> inputs, positions, offsets{0}, places, targets, example_of_token;
  const auto end_sequence = [&](const Tree& tree) {
    sequences.push_back(tree);
    offsets.push_back(static_cast<int32_t>(inputs.size()));
  };
  const auto room = [&] { return (width - std::ssize(inputs) % width) % width; };
  const auto end_row = [&] {
    const int64_t padding = room();
    for (int32_t at = 0; at < padding; ++at) inputs.push_back(0), positions.push_back(at);
    if (padding > 0) end_sequence({0, 0, {padding}, padding});
  };
  for (const Tree& tree : trees) {
    if (tree.length > room()) end_row();
    for (size_t i = tree.first; i < tree.first + tree.branches.size(); ++i) {
      for (int64_t at = i == tree.first ? 0 : tree.trunk, end = examples[i].length(); at < end; ++at) {
        if (examples[i].target(at) >= 0) {
          places.push_back(static_cast<int32_t>(inputs.size()));
          targets.push_back(examples[i].target(at));
          example_of_token.push_back(static_cast<int32_t>(i));
        }
        inputs.push_back(examples[i].ids[at]);
        positions.push_back(static_cast<int32_t>(at));
      }
    }
    end_sequence(tree);
  }
  end_row();

  const Shape shape{std::ssize(inputs) / width, width};
  inputs_ = Tensor::from(inputs, shape, device);
  positions_ = Tensor::from(positions, shape, device);
  if (examples_ > 1) sequences_.emplace(offsets, device);
  if (trees.size() < examples.size())
    pattern_ = pattern_of(sequences, std::ranges::max(sequences, {}, &Tree::length).length);
  places.resize(detail::common_size(std::ssize(places), device));
  targets.resize(places.size(), -1);
  places_ = Tensor::from(places).to(device);
  targets_ = Tensor::from(targets, {1, std::ssize(targets)}, device);
  example_of_token_ = Tensor::from(example_of_token).to(device);
}

Var ExampleBatch::log_probabilities(const LanguageModel& model, const Pass& pass) const {
  Pass packed = pattern_.defined() ? pass.with_pattern(pattern_) : pass;
  if (sequences_) packed = packed.with_sequences(*sequences_, positions_);
  const Var hidden =
      detail::run_with(packed, [&](const Pass& watched) { return model.hidden(inputs_, watched); });
  const Var scored = index_select(reshape(hidden, {1, tokens(), -1}), 1, places_);
  return slice(reshape(model.log_probabilities_of(scored, targets_), {-1}), 0, 0, example_of_token_.numel());
}

Var ExampleBatch::totals(const LanguageModel& model, const Pass& pass) const {
  const Var of_tokens = log_probabilities(model, pass);
  return index_add(Tensor::zeros({examples_}, of_tokens.dtype(), of_tokens.device()), 0, example_of_token_,
                   of_tokens);
}

std::vector<double> log_probabilities(const LanguageModel& model, const TokenExample& example, int context) {
  require(example.ids.size() == example.is_scored.size(), "an example needs a flag for each token");
  const int64_t window = detail::context_for(model, context), length = example.length();
  const NoGrad no_grad;
  std::vector<double> result;
  for (int64_t begin = 0; begin < length; begin += window) {
    TokenExample part;
    for (int64_t at = begin; at <= std::min(length, begin + window); ++at)
      part.append(example.ids[at], example.is_scored[at]);
    if (part.length() == 0) continue;
    for (const double value :
         ExampleBatch(model, {&part, 1}, 0).log_probabilities(model).value().to_vector<double>())
      result.push_back(value);
  }
  return result;
}

}  // namespace ft
