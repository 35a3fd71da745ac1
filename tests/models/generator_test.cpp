// The generation engine, and the fused kernels of its steps.
#include "support.h"

using namespace test;

namespace {

using Ids = std::vector<int32_t>;

// Its weights are large enough that every token of a text matters.
std::shared_ptr<LanguageModel> lively(const std::string& name, const GptConfig& config, Device device,
                                      DType dtype = DType::f32) {
  random::seed(7);
  std::shared_ptr<LanguageModel> model = Preset(name, config.layers).make_model(config, device, dtype);
  random::seed(8);
  for (const Parameters::Entry& entry : model->parameters().entries()) {
    const Tensor values =
        random::normal(entry.unpadded().shape(), entry.var.rank() == 1 ? 1 : 1 / std::sqrt(config.width));
    entry.unpadded().copy_from(values.to(DType::bf16).to(DType::f32));
  }
  model->parameters().refresh();
  return model;
}

GptConfig small_config(const std::string& name, int context) {
  GptConfig config = Preset(name, 2).config();
  config.layers = 2, config.width = 32, config.heads = 2, config.kv_heads = 1, config.head_size = 16,
  config.hidden = 48;
  config.vocab = 40, config.context = context;
  return config;
}

struct Asked {
  Ids prompt;
  SamplingOptions options;
};

std::vector<Asked> random_requests(Dice& dice, int count, int longest) {
  std::vector<Asked> all;
  for (int i = 0; i < count; ++i) {
    const Ids prompt =
        i > 0 && dice.one_in(3)
            ? all.back().prompt
            : random::integers({dice.pick({1, 64, 65, dice.between(2, longest)})}, 40).to_vector<int32_t>();
    all.push_back({prompt,
                   {.tokens = dice.between(0, 12),
                    .temperature = dice.pick({0.0, 1.0}),
                    .top_k = dice.pick({0, 5}),
                    .seed = static_cast<uint64_t>(i),
                    .stop_tokens = {dice.between(0, 39)}}});
  }
  return all;
}

// Checks a generation against passes over its whole text, with no cache.
void check_log_probabilities(const LanguageModel& model, Ids text, const Generation& found,
                             double tolerance) {
  Ids drawn = found.ids;
  if (found.stop_token) drawn.push_back(*found.stop_token);
  REQUIRE(found.log_probabilities.size() == drawn.size());
  for (size_t i = 0; i < drawn.size(); text.push_back(drawn[i++])) {
    const int64_t seen = std::min<int64_t>(model.context(), std::ssize(text));
    const Var logits = model.logits(Tensor::from<int32_t>({text.end() - seen, text.end()}, {1, seen}), true);
    CHECK(std::abs(log_softmax(logits, -1).value().to_vector()[drawn[i]] - found.log_probabilities[i]) <
          tolerance);
  }
}

std::vector<Generation> run_to_end(Generator& generator) {
  std::vector<Generation> all;
  while (generator.pending() > 0) {
    for (const Generation& generation : generator.step()) all.push_back(generation);
  }
  std::ranges::sort(all, {}, &Generation::request);
  return all;
}

}  // namespace

DEVICE_TEST("a request gets what it would get alone, whatever else comes, goes or waits") {
  Dice dice(5);
  for (int trial = 0; trial < 9; ++trial) {
    CAPTURE(trial);
    const std::string name = std::array{"modern", "speedrun", "tiny"}[trial % 3];
    GptConfig config = small_config(name, dice.pick({70, 200}));
    if (trial == 3) config.windows = {9, 0};
    const auto model = lively(name, config, device);
    const std::vector<Asked> asked = random_requests(dice, 24, 90);
    Generator generator(
        *model, {.batch = dice.pick({0, 2, 9}), .cache_bytes = dice.pick<size_t>({1, 80'000, SIZE_MAX})});
    std::map<int64_t, Generation> found;
    for (int64_t added = 0; added < std::ssize(asked) || generator.pending() > 0;) {
      for (int more = dice.pick({0, 1, 10}); more > 0 && added < std::ssize(asked); --more, ++added)
        REQUIRE(generator.add(asked[added].prompt, asked[added].options) == added);
      if (const int request = dice.between(0, added); dice.one_in(4)) {
        const std::optional<Generation> cancelled = generator.cancel(request);
        CHECK(cancelled.has_value() == (request < added && !found.contains(request)));
        if (cancelled) found[request] = *cancelled;
      }
      for (const Generation& generation : generator.step())
        CHECK(found.emplace(generation.request, generation).second);
    }
    REQUIRE(found.size() == asked.size());
    for (const auto& [request, generation] : found) {
      const auto& [prompt, options] = asked[request];
      Ids alone = generate(*model, prompt, options);
      if (generation.finish == Generation::Finish::cancelled)
        alone.resize(std::min(alone.size(), generation.ids.size()));
      CHECK(generation.ids == alone);
      CHECK((generation.finish == Generation::Finish::length) ==
            (std::ssize(alone) == options.tokens && generation.finish != Generation::Finish::cancelled));
      check_log_probabilities(*model, prompt, generation, 1e-3);
    }
  }
}

DEVICE_TEST("prompts share passes, and a prompt's samples share its pages") {
  const auto model = lively("modern", small_config("modern", 2048), device);
  const auto passes_and_cache = [&](const std::vector<Ids>& prompts) {
    memory::reset_peak(device);
    Generator generator(*model);
    for (int i = 0; i < std::ssize(prompts); ++i) generator.add(prompts[i], {.tokens = 3}, i);
    int passes = 0;
    for (; generator.pending() > 0; ++passes) generator.step();
    return std::pair(passes, memory::peak_in_scope(device, "kv_cache"));
  };
  std::vector<Ids> different(30);
  for (int i = 0; i < 30; ++i) different[i] = Ids(20 + i, i);
  CHECK(passes_and_cache(different).first == 3);
  const Ids long_one(1500, 3);
  CHECK(passes_and_cache(std::vector(16, long_one)).second < 2 * passes_and_cache({long_one}).second);
}

TEST_CASE("generation takes smaller passes when memory is short, and loses no request to an error") {
  const auto model = lively("modern", small_config("modern", 256), Device::cpu);
  Dice dice(6);
  const std::vector<Asked> asked = random_requests(dice, 60, 200);
  const auto ids_within = [&](size_t room, bool fails_once) {
    Generator generator(*model);
    for (Asked request : asked) {
      request.options.on_token = [&](int, int32_t) {
        require(!std::exchange(fails_once, false), "no room on the screen");
      };
      generator.add(request.prompt, request.options);
    }
    if (fails_once) CHECK_ERROR(run_to_end(generator), "no room on the screen");
    const size_t limit = memory::limit(Device::cpu);
    memory::release_cache(Device::cpu);
    memory::reset_peak(Device::cpu);
    const size_t before = memory::usage(Device::cpu).live;
    memory::set_limit(Device::cpu, std::min(limit, before + room));
    const std::shared_ptr<void> restore(nullptr, [&](void*) { memory::set_limit(Device::cpu, limit); });
    std::vector<Ids> ids;
    for (const Generation& generation : run_to_end(generator)) ids.push_back(generation.ids);
    return std::pair(ids, memory::usage(Device::cpu).peak - before);
  };
  const auto [expected, peak] = ids_within(1 << 30, false);
  for (const size_t share : {2, 5, 8}) CHECK(ids_within(peak / share, false).first == expected);
  CHECK(ids_within(1 << 30, true).first == expected);
  CHECK_THROWS_AS(ids_within(1000, false), OutOfMemory);
  CHECK_ERROR(generate(*model, {1, 40}), "the prompt has the token 40, but the model has only 40");
}

GPU_TEST("a decoding step's fused norms, activations and RoPE give the CPU's log-probabilities") {
  Dice dice(9);
  for (int trial = 0; trial < 10; ++trial) {
    CAPTURE(trial);
    const GptConfig config{.layers = 2,
                           .heads = 4,
                           .width = dice.pick({64, 576, 2112}),
                           .context = 128,
                           .vocab = 40,
                           .bias = trial % 4 == 1,
                           .form = Form::llama,
                           .hidden = dice.pick({72, 136}),
                           .kv_heads = 2,
                           .head_size = dice.pick({16, 24, 64}),
                           .activation = static_cast<ActivationKind>(trial % 5),
                           .qk_norm = trial % 3 == 2};
    const auto model = lively("tiny", config, Device::cuda, DType::bf16),
               exact = lively("tiny", config, Device::cpu);
    const std::vector<Asked> asked = random_requests(dice, dice.pick({1, 5, 30}), 20);
    Generator generator(*model);
    for (const Asked& request : asked) generator.add(request.prompt, {.tokens = 5});
    int fused = 0;
    std::optional<Observer> watch;
    if (trial % 2 == 0)
      watch.emplace([&](const OpEvent& event) { fused += std::string(event.op) == "normed_linear" ? 1 : 0; });
    for (const Generation& generation : run_to_end(generator))
      check_log_probabilities(*exact, asked[generation.request].prompt, generation, 0.15);
    CHECK((!watch || fused >= 4 * 4));
  }
}

DEVICE_TEST("examples that share their starts get the log-probabilities and gradients that each gets alone") {
  Dice dice(10);
  for (int trial = 0; trial < 8; ++trial) {
    CAPTURE(trial);
    const std::string name = std::array{"modern", "tiny", "modern", "speedrun"}[trial % 4];
    GptConfig config = small_config(name, dice.pick({300, 1000}));
    config.windows = {trial % 4 == 2 ? 100 : 0};
    const DType dtype = device == Device::cuda && trial >= 4 ? DType::bf16 : DType::f32;
    const auto model = lively(name, config, device, dtype);
    std::vector<TokenExample> examples;
    for (int prompts = 0; prompts < 4; ++prompts) {
      TokenExample prompt;
      for (int left = prompts == 0 ? 30 : dice.pick({1, 2, 140}); left > 0; --left)
        prompt.append(dice.between(0, 39), false);
      for (int replies = dice.between(2, 4); replies > 0; --replies) {
        TokenExample& example = examples.emplace_back(prompt);
        for (int left = dice.pick({1, 7, 130}); left > 0; --left)
          example.append(dice.between(0, 39), left == 1 || !dice.one_in(9));
      }
    }
    const Tensor weights = random::normal({std::ssize(examples)}, 1, DType::f32, device);
    const auto results = [&](size_t at_once, int shareable) {
      model->parameters().flat();
      model->parameters().zero_grad();
      std::vector<double> totals;
      for (size_t first = 0; first < examples.size(); first += at_once) {
        Tape tape;
        const Var found =
            ExampleBatch(*model, std::span(examples).subspan(first, at_once), shareable).totals(*model);
        for (const double total : found.value().to_vector<double>()) totals.push_back(total);
        tape.backward(found,
                      weights.slice(0, static_cast<int64_t>(first), static_cast<int64_t>(first + at_once)));
      }
      return std::pair(totals, model->parameters().flat().grad.to_vector<double>());
    };
    const int shareable = ExampleBatch::shareable_length(*model);
    CHECK(shareable == (name == "speedrun" ? 0 : trial % 4 == 2 ? 100 : config.context));
    if (shareable == config.context)
      CHECK(ExampleBatch(*model, std::span(examples).first(2), shareable).tokens() <
            ExampleBatch(*model, std::span(examples).first(2), 0).tokens());
    const auto [totals, gradients] = results(1, 0);
    const double share = dtype == DType::bf16 ? 0.05 : 1e-4;
    for (const int length : {0, shareable}) {
      const auto found = results(examples.size(), length);
      CHECK(largest_difference(found.first, totals) < share / 10 * scale_of(totals));
      CHECK(largest_difference(found.second, gradients) < share * scale_of(gradients));
    }
  }
}
