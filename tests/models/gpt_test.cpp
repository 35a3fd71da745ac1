#include "support.h"

using namespace test;

namespace {

constexpr GptConfig kSmall{.layers = 2, .heads = 2, .width = 16, .context = 8, .vocab = 11, .bias = true};
constexpr GptConfig kLlama{.layers = 2,
                           .heads = 4,
                           .width = 16,
                           .context = 8,
                           .vocab = 11,
                           .form = Form::llama,
                           .hidden = 24,
                           .tied = false,
                           .kv_heads = 2,
                           .head_size = 8};

// With weights large enough that every token of the past changes the likeliest next one.
Gpt opinionated(GptConfig config, int context, Device device = Device::cpu) {
  config.context = context;
  random::seed(3);
  Gpt model(config, device);
  for (const Parameters::Entry& entry : model.parameters().entries()) {
    if (entry.master.rank() == 2) model.parameters().assign(entry.name, (Var(entry.master) * 8).value());
  }
  return model;
}

}  // namespace

TEST_CASE("the GPT's gradients match finite differences, in both forms and with dropout") {
  GptConfig config = kSmall;
  SUBCASE("GPT-2") {}
  SUBCASE("Llama") { config = kLlama; }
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

DEVICE_TEST("logits are the same with the KV cache and without") {
  for (const GptConfig& config : {kSmall, kLlama}) {
    const Gpt model = opinionated(config, 8, device);
    const Tensor ids = random::integers({2, 8}, 11), expected = model.logits(ids).value();
    KvCache cache(model.cache_options(2));
    for (int done = 0; const int count : {3, 1, 2, 1, 1}) {
      const Tensor found = model.next_logits(ids.slice(1, done, done + count), cache, {1, 0});
      done += count;
      CHECK(largest_difference(found, expected.select(1, done - 1)) < 1e-4);
    }
    CHECK_ERROR(model.next_logits(ids.slice(1, 0, 1), cache, {0, 1}), "is full");
  }
}

DEVICE_TEST("a batch of prompts gives what each gives without a cache, also past the context") {
  for (const GptConfig& config : {kSmall, kLlama}) {
    const Gpt model = opinionated(config, 70, device);
    const std::vector<std::vector<int32_t>> prompts{
        {1, 2}, std::vector<int32_t>(62, 3), {1, 2}, std::vector<int32_t>(75, 5)};
    const auto found = generate_batch(model, prompts, {.tokens = 12, .temperature = 0});
    for (size_t s = 0; s < prompts.size(); ++s) {
      std::vector<int32_t> text = prompts[s];
      for (const int32_t id : found[s]) {
        const int64_t seen = std::min<int64_t>(70, std::ssize(text));
        const auto logits =
            model.logits(Tensor::from<int32_t>({text.end() - seen, text.end()}, {1, seen}), true)
                .value()
                .to_vector();
        CHECK(logits[id] > std::ranges::max(logits) - 1e-3);
        text.push_back(id);
      }
      CHECK(found[s].size() == 12);
    }
  }
}

DEVICE_TEST("packed documents have the loss that each has alone") {
  for (const GptConfig& config : {kSmall, kLlama}) {
    const Gpt model = opinionated(config, 8, device);
    const Tensor inputs = Tensor::from<int32_t>({1, 2, 3, 0, 4, 5, 0, 6, 7, 8, 9, 1, 2, 3, 4, 0}, {2, 8});
    const Tensor targets = random::integers({2, 8}, 11);
    double total = 0;
    for (int first = 0; const int end : {3, 6, 8, 15, 16}) {
      const auto document = [&](const Tensor& x) { return x.reshape({1, 16}).slice(1, first, end); };
      total += model.loss(document(inputs), document(targets)).item() * (end - first);
      first = end;
    }
    const NamedTensors packed{
        {"inputs", inputs}, {"targets", targets}, {"positions", document_positions(inputs, 0)}};
    CHECK(model.loss(packed, {}).item() == doctest::Approx(total / 16));
    CHECK(model.loss(inputs, targets).item() != doctest::Approx(total / 16));
  }
}

TEST_CASE("top-k and top-p draw among the likeliest tokens, in proportion") {
  random::seed(3);
  const Gpt model(kSmall);
  const std::vector<float> p =
      softmax(model.logits(Tensor::from<int32_t>({1}, {1, 1})) * 10).value().to_vector();
  std::vector<float> sorted = p;
  std::ranges::sort(sorted, std::greater());
  const double kept = sorted[0] + sorted[1] + sorted[2];
  for (SamplingOptions options : {SamplingOptions{.top_k = 3}, SamplingOptions{.top_p = kept - 1e-4}}) {
    options.tokens = 1, options.temperature = 0.1;
    std::vector<double> shares(p.size());
    for (const auto& ids : generate_batch(model, {2000, {1}}, options)) shares[ids[0]] += 1.0 / 2000;
    for (size_t id = 0; id < p.size(); ++id) {
      CHECK((shares[id] > 0) == (p[id] >= sorted[2]));
      CHECK(std::abs(shares[id] - (p[id] >= sorted[2] ? p[id] / kept : 0)) < 0.04);
    }
  }
  CHECK(std::ranges::count(generate(model, {1}, {.tokens = 500, .stop_tokens = {4}}), 4) == 0);
  CHECK(std::ranges::max(generate(model, {1}, {.tokens = 100, .vocab = 3})) == 2);
  CHECK_ERROR(generate(model, {1}, {.top_p = 0}), "top-p must be in (0, 1]");
}

TEST_CASE("impossible models are refused") {
  CHECK_ERROR(Gpt({.heads = 3}), "3 heads do not divide the width, 128");
  CHECK_ERROR(Gpt({.windows = {4, -1}}), "a window cannot be negative");
  CHECK_ERROR(Gpt({.form = Form::llama, .kv_heads = 3}), "do not divide the 4 heads");
  CHECK_ERROR(Gpt(kSmall).logits(Tensor::full({1, 1}, 11, DType::i32)), "id 11 is outside [0, 11)");
  CHECK_ERROR(Gpt({.layers = 0}), "layers must be from 1");
  CHECK_ERROR(Preset("huge").config(), "expected tiny, small, gpt2, modern or speedrun");
  CHECK_ERROR(Gpt(kSmall).logits(Tensor::zeros({1, 9}, DType::i32)), "T at most 8");
}
