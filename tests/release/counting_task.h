// The Task of the stored run version2/task: a small language model of a user's own, which learns to count.
#pragma once

#include "flashtape/flashtape.h"

namespace test {

class Counter : public ft::LanguageModel {
 public:
  static constexpr int kVocab = 12, kWidth = 8;

  explicit Counter(const ft::ModelSetup& setup)
      : LanguageModel(kVocab, setup.context, setup.device, setup.dtype),
        tokens_(parameters(), "tokens", kVocab, kWidth),
        block_(parameters(), 0, {.attention = {.width = kWidth, .heads = 2}, .mlp = {kWidth, 16}}) {}

  ft::Var hidden(const ft::Tensor& ids, const ft::Pass& pass) const override {
    return block_(tokens_(ids), pass);
  }
  ft::Var logits_of(const ft::Var& hidden) const override { return tokens_.logits(hidden); }
  std::string description() const override { return "a counter with 2 heads"; }

 private:
  ft::Embedding tokens_;
  ft::Block block_;
};

inline ft::Task counting_task() {
  std::vector<int32_t> tokens(400);
  for (size_t i = 0; i < tokens.size(); ++i) tokens[i] = static_cast<int32_t>(i % Counter::kVocab);
  const auto [training, held_out] = ft::Dataset(tokens).split(0.1);
  return {.name = "Counting",
          .model = [](const ft::ModelSetup& setup) { return std::make_shared<Counter>(setup); },
          .training = ft::BatchSource::shuffled(training),
          .held_out = held_out,
          .recipe = {.steps = 60,
                     .batch = 4,
                     .context = 8,
                     .optimizer = {.learning_rate = 1e-2},
                     .warmup_steps = 5,
                     .eval_every = 20,
                     .log_every = 5,
                     .schedule = ft::schedule::wsd()}};
}

// What the model in a run's folder writes after the token 3.
inline std::vector<int32_t> sample_of_counter(const std::string& folder) {
  const Counter model({ft::Device::cpu, ft::DType::f32, 8});
  model.parameters().load(folder);
  return ft::generate(model, {3}, {.tokens = 24, .seed = 1});
}

}  // namespace test
