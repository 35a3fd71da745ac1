#include "support.h"

using namespace test;

namespace {

constexpr GptConfig kSmall{.layers = 2, .heads = 2, .width = 16, .context = 8, .vocab = 11, .bias = true};

}  // namespace

TEST_CASE("the GPT's gradients match finite differences, with dropout and a tied embedding") {
  GptConfig config = kSmall;
  config.dropout = 0.1;
  random::seed(1);
  const Gpt model(config, Device::cpu, DType::f64);
  const Tensor inputs = random::integers({2, 7}, 11), targets = random::integers({2, 7}, 11);
  const auto loss = [&] {
    random::start_step(1);
    return model.loss(inputs, targets);
  };
  {
    Tape tape;
    tape.backward(loss());
  }
  for (const Parameters::Entry& entry : model.parameters().entries()) {  // along one random direction each
    INFO(entry.name);
    const Var step = random::normal(entry.master.shape(), 1e-7, DType::f64);
    const double expected = sum(step * entry.var.grad()).item();
    entry.master.add_from(step.value());
    const double above = loss().item();
    entry.master.add_from((step * -2).value());
    CHECK(std::abs((above - loss().item()) / 2 - expected) < 1e-13);
    entry.master.add_from(step.value());
  }
}

DEVICE_TEST("the GPT is causal, and its padding is never scored") {
  random::seed(2);
  const Gpt model(kSmall, device);
  const Tensor ids = random::integers({1, 8}, 10);
  const Tensor before = model.logits(ids).value();
  CHECK(before.shape() == Shape{1, 8, 11});
  CHECK(model.loss(ids, ids).item() == doctest::Approx(cross_entropy(before, ids).item()));
  CHECK(largest_difference(model.logits(ids, true).value(), before.slice(1, 7, 8)) < 1e-6);
  ids.slice(1, 5, 6).fill(10);
  const Tensor after = model.logits(ids).value();
  CHECK(largest_difference(before.slice(1, 0, 5), after.slice(1, 0, 5)) == 0);
  CHECK(largest_difference(before.slice(1, 6, 8), after.slice(1, 6, 8)) > 0);
}

TEST_CASE("generation follows its seed, is greedy at temperature 0, and slides its window") {
  random::seed(3);
  const Gpt model(kSmall);
  const std::vector<int32_t> prompt{1, 2, 3, 4, 5, 6, 7, 8};
  const auto sampled = generate(model, prompt, {.tokens = 300, .seed = 1});
  CHECK(sampled.size() == 300);
  CHECK(*std::max_element(sampled.begin(), sampled.end()) == 10);
  CHECK(sampled == generate(model, prompt, {.tokens = 300, .seed = 1}));
  CHECK(sampled != generate(model, prompt, {.tokens = 300, .seed = 2}));
  const auto logits = model.logits(Tensor::from(prompt, {1, 8}), true).value().to_vector();
  CHECK(generate(model, prompt, {.tokens = 1, .temperature = 0})[0] ==
        std::max_element(logits.begin(), logits.end()) - logits.begin());
  CHECK_ERROR(generate(model, {}), "at least one token");
}

TEST_CASE("impossible models are refused") {
  CHECK_ERROR(Gpt({.heads = 3}), "3 heads do not divide the width, 128");
  CHECK_ERROR(Gpt({.layers = 0}), "layers must be from 1");
  CHECK_ERROR(GptConfig::preset("huge"), "expected tiny, small or gpt2");
  CHECK_ERROR(Gpt(kSmall).logits(Tensor::zeros({1, 9}, DType::i32)), "T at most 8");
}
