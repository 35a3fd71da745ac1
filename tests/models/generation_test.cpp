// Drawing tokens, stopping, and conversations that keep their KV cache.
#include <set>

#include "flashtape/models/sampling.h"
#include "support.h"

using namespace test;

namespace {

// The ids that can come, over evenly spread random numbers, with how often each does.
std::map<int32_t, int> count_draws(Device device, const std::vector<float>& probabilities,
                                   const SamplingOptions& options, const std::vector<int32_t>& text) {
  const Tensor logits = log(Tensor::from(probabilities)).value().to(device);
  std::vector<detail::Draw> draws;
  draws.reserve(100);
  for (int i = 0; i < 100; ++i) draws.push_back({options, text, (i + 0.5) / 100});
  std::map<int32_t, int> counts;
  for (const detail::Drawn drawn : detail::draw_tokens(logits.broadcast_to({100, logits.dim(0)}), draws))
    ++counts[drawn.id];
  return counts;
}

// Counts the forward passes that the host runs, which a replayed step is not.
struct CountedModel : LanguageModel {
  explicit CountedModel(const LanguageModel& inner)
      : LanguageModel(inner.vocab(), inner.context(), inner.parameters()), inner(inner) {}

  Var hidden(const Tensor& ids, const Pass& pass) const override { return ++passes, inner.hidden(ids, pass); }
  Var logits_of(const Var& x) const override { return inner.logits_of(x); }
  std::optional<KvCacheOptions> cache_layout() const override { return inner.cache_layout(); }

  const LanguageModel& inner;
  mutable int passes = 0;
};

// Bytes, and then ChatML's two markers.
Tokenizer chatml_tokenizer() {
  std::string json = Tokenizer::bytes().json();
  const std::string empty = R"("added_tokens":[])";
  return Tokenizer::from_json(
      json.replace(json.find(empty), empty.size(),
                   R"("added_tokens":[{"id":256,"content":"<|im_start|>","special":true},
                                                              {"id":257,"content":"<|im_end|>","special":true}])"));
}

// It writes lower-case letters only, so its replies are encoded again as it wrote them.
std::shared_ptr<Gpt> babbler(Device device, int context) {
  random::seed(5);
  auto model = std::make_shared<Gpt>(GptConfig{.layers = 2,
                                               .heads = 2,
                                               .width = 32,
                                               .context = context,
                                               .vocab = 258,
                                               .form = Form::llama,
                                               .tied = false},
                                     device);
  const Tensor head = model->parameters().entry("head.weight").master;
  head.slice(0, 0, 'a').fill(0);
  head.slice(0, 'z' + 1, 258).fill(0);
  return model;
}

}  // namespace

DEVICE_TEST("top-k, top-p, min-p and the repetition penalty keep what they should") {
  using Counts = std::map<int32_t, int>;
  const auto draws = [&](const std::vector<float>& probabilities, const SamplingOptions& options,
                         const std::vector<int32_t>& text = {}) {
    return count_draws(device, probabilities, options, text);
  };
  const std::vector<float> p{0.1F, 0.4F, 0.2F, 0.3F};
  CHECK(draws(p, {.temperature = 1}) == Counts{{0, 10}, {1, 40}, {2, 20}, {3, 30}});
  CHECK(draws(p, {.temperature = 1, .top_k = 2}) == Counts{{1, 57}, {3, 43}});
  CHECK(draws(p, {.temperature = 1, .top_p = 0.75}) == Counts{{1, 44}, {2, 22}, {3, 34}});
  CHECK(draws(p, {.temperature = 1, .top_p = 1e-9}) == Counts{{1, 100}});
  CHECK(draws(p, {.temperature = 1, .min_p = 0.6}) == Counts{{1, 57}, {3, 43}});
  CHECK(draws({1, 1, 1}, {.temperature = 1, .top_p = 1e-20}) == Counts{{0, 100}});
  CHECK(draws({1, 1, 1, 1}, {.temperature = 1, .top_p = 0.5}) == Counts{{0, 50}, {1, 50}});
  CHECK(draws({1, 2, 2}, {.temperature = 1e-300}) == Counts{{1, 50}, {2, 50}});
  CHECK(draws({1}, {.temperature = 1, .top_k = 5}) == Counts{{0, 100}});
  CHECK_ERROR(draws({1, 0}, {.temperature = 0}), "the model's logits are not finite");
  CHECK_ERROR(draws({-1, 1}, {.top_k = 1}), "the model's logits are not finite");
  // A negative logit is multiplied, and a positive one divided, once however often the token has come.
  CHECK(draws(p, {.temperature = 0, .repetition_penalty = 1.5}, {1}) == Counts{{3, 100}});
  CHECK(draws(p, {.temperature = 0, .repetition_penalty = 1.25}, {1, 1}) == Counts{{1, 100}});
  CHECK(draws({3, 4}, {.temperature = 0, .repetition_penalty = 1.5}, {1}) == Counts{{0, 100}});
  CHECK_ERROR(detail::check_sampling({.min_p = 2}), "min-p");
  CHECK_ERROR(detail::check_sampling({.repetition_penalty = 0}), "repetition penalty");
}

GPU_TEST("the GPU draws the CPU's token, for a random number that differs by no more than rounding") {
  Dice dice(3);
  random::seed(3);
  for (int trial = 0; trial < 40; ++trial) {
    CAPTURE(trial);
    // The last trial has more logits than the GPU takes at once. In bf16, many logits are equal.
    const int vocab = trial == 39 ? 262144 : dice.pick({2, 33, 1025, 50257}),
              rows = trial == 39 ? 34 : dice.between(1, 5);
    const Tensor logits = random::normal({rows, vocab}, 4, dice.pick({DType::f32, DType::bf16}));
    const bool is_plain = trial % 3 == 1;  // The GPU then reads the logits as they are.
    std::vector<SamplingOptions> options(rows);
    std::vector<std::vector<int32_t>> texts(rows);
    std::vector<detail::Draw> draws;
    for (int row = 0; row < rows; ++row) {
      options[row] = {.temperature = dice.pick({0.0, 0.7, 1.0, 1.5}),
                      .top_k = dice.pick({0, 0, 1, 50, 3000}),
                      .top_p = dice.pick({1.0, 1.0, 0.5, 0.9}),
                      .vocab = is_plain ? vocab - trial % 2 : dice.pick({vocab, vocab / 2 + 1}),
                      .min_p = dice.pick({0.0, 0.0, 0.05}),
                      .repetition_penalty = is_plain ? 1 : dice.pick({1.0, 0.5, 2.0}),
                      .suppressed_tokens = std::vector<int32_t>(is_plain ? 0 : dice.between(0, 1), 1)};
      texts[row] = random::integers({dice.between(1, 2 * vocab)}, vocab + 5).to_vector<int32_t>();
      draws.push_back({options[row], texts[row], dice.between(1, 9999) * 1e-4});
    }
    const std::vector<detail::Drawn> found = detail::draw_tokens(logits.to(Device::cuda), draws);
    const Tensor expected = log_softmax(logits.to(DType::f64), -1).value();
    for (int row = 0; row < rows; ++row) {
      const auto on_cpu = [&](double change) {
        const detail::Draw draw{options[row], texts[row], draws[row].uniform + change};
        return detail::draw_tokens(logits.slice(0, row, row + 1), {&draw, 1})[0].id == found[row].id;
      };
      CHECK((on_cpu(0) || on_cpu(-1e-6) || on_cpu(1e-6)));
      CHECK(std::abs(found[row].log_probability - expected.select(0, row).select(0, found[row].id).item()) <
            1e-4);
    }
  }
}

// The first text passes 512 tokens and then the context, and the second stops early.
GPU_TEST("generation is replayed as a graph, which gives the tokens that launches give") {
  for (const std::string kind : {"modern", "speedrun", "unfused", "isolated"}) {
    CAPTURE(kind);
    memory::set_debug({.poison = true, .isolate = kind == "isolated"});
    random::seed(4);
    const Preset preset(kind == "speedrun" ? "speedrun" : "modern", 2);
    GptConfig config = preset.config();
    config.vocab = 300, config.context = 560, config.kv_heads = 1, config.windows = {40, 0};
    if (kind == "unfused") config.attention = Backend::unfused;
    const std::shared_ptr<LanguageModel> model = preset.make_model(config, Device::cuda, DType::bf16);
    for (const Parameters::Entry& entry : model->parameters().entries())
      entry.var.value().copy_from(random::normal(entry.var.shape(), 0.3, DType::bf16, Device::cuda));

    const CountedModel counted(*model);
    const auto run = [&](bool graph) {
      int second_length = 0;
      SamplingOptions options{.tokens = 100, .temperature = 1, .top_k = 20, .graph = graph};
      options.should_stop = [&](int sequence) { return sequence == 1 && ++second_length == 20; };
      counted.passes = 0;
      return generate_batch(counted, {std::vector<int32_t>(465, 7), {1, 2}, {1, 2}}, options);
    };
    const auto launched = run(false);
    const int all_passes = counted.passes;
    CHECK(run(true) == launched);
    CHECK(std::set(launched[2].begin(), launched[2].end()).size() > 10);
    const bool is_replayed = kind != "unfused" && kind != "isolated";
    CHECK((is_replayed ? counted.passes < 20 : counted.passes == all_passes));
  }
  memory::set_debug(debug_options());
}

TEST_CASE("a stream ends before its first stop string, however the text comes in") {
  Dice dice(1);
  const Tokenizer bytes = Tokenizer::bytes();
  const auto letters = [&](int count) {
    std::string text;
    while (count-- > 0) text += std::array{"a", "b", "é"}[dice.between(0, 2)];
    return text;
  };
  for (int round = 0; round < 300; ++round) {
    const std::string text = letters(12), stop = letters(dice.between(1, 4));
    StreamDecoder decoder(bytes, {stop, "never"});
    std::string found;
    for (const int32_t id : bytes.encode(text)) found += decoder.add(id);
    CHECK(found + decoder.finish() == text.substr(0, text.find(stop)));
    CHECK(decoder.stopped() == (text.find(stop) != std::string::npos));
  }
  CHECK_ERROR(StreamDecoder(bytes, {""}), "a stop string is empty");
}

DEVICE_TEST("suppressed tokens are never drawn, and the first token has a list of its own") {
  random::seed(3);
  const Gpt model({.layers = 1, .heads = 2, .width = 16, .context = 16, .vocab = 6}, device,
                  device == Device::cuda ? DType::bf16 : DType::f32);
  SamplingOptions options{
      .tokens = 10, .temperature = 10, .suppressed_tokens = {0, 1, 2, 99}, .suppressed_first_tokens = {3}};
  std::set<int32_t> first, later;
  for (const std::vector<int32_t>& ids :
       generate_batch(model, std::vector<std::vector<int32_t>>(20, {1}), options)) {
    first.insert(ids[0]);
    later.insert(ids.begin() + 1, ids.end());
  }
  CHECK(first == std::set{4, 5});
  CHECK(later == std::set{3, 4, 5});
  options.temperature = 0;
  CHECK(std::ranges::min(generate(model, {1}, options)) >= 3);
}

TEST_CASE("a fault in a generation config is traced to its file") {
  const auto with = [](const char* text) { return CompanionFiles{{{"generation_config.json", text}}}; };
  CHECK_ERROR(with(R"({"min_p": 5})").sampling(), "generation_config.json is unusable: generate: min-p");
  CHECK_ERROR(with(R"({"eos_token_id": "2"})").end_tokens(Tokenizer::bytes()),
              "is unusable: eos_token_id: expected");
  CHECK_ERROR(with("[]").sampling(), "expected a JSON object, got []");
}

DEVICE_TEST("a conversation reads only what is new, and replies as if it had read everything") {
  const auto model = babbler(device, 256);
  const Tokenizer tokenizer = chatml_tokenizer();
  const ChatFormat format = ChatFormat::named("chatml");
  const SamplingOptions greedy{.tokens = 10, .temperature = 0};
  Conversation conversation(model, tokenizer, format, {.system = "Be odd."});
  int read_before = 0;
  for (int turn = 0; turn < 9; ++turn) {
    std::string streamed;
    const Conversation::Reply reply = conversation.say(wordy_text(3 + turn % 2), greedy,
                                                       [&](const std::string& piece) { streamed += piece; });
    std::vector<Message> asked = conversation.messages();
    asked.pop_back();
    CHECK(reply.ids == generate(*model, format.prompt(asked, tokenizer), greedy));
    CHECK((reply.text == streamed && reply.text.size() == 10 && reply.is_cut_short &&
           asked[0].content == "Be odd."));
    CHECK((reply.forgotten_turns == 0 ? reply.cached_tokens == read_before
                                      : reply.cached_tokens < read_before));
    read_before = reply.prompt_tokens + 9;
  }
  const size_t remembered = conversation.messages().size();
  CHECK(remembered < 19);
  CHECK_ERROR(conversation.say(std::string(300, 'a'), greedy),
              "leaves no room for a reply in a context of 256");
  CHECK(conversation.messages().size() == remembered);
  conversation.clear();
  CHECK(conversation.say("Hi", greedy).ids ==
        generate(*model, format.prompt({{"system", "Be odd."}, {"user", "Hi"}}, tokenizer), greedy));
}

DEVICE_TEST("a model that is loaded frozen has its weights in 16 bits only, and gives the same logits") {
  const TempFolder folder;
  const auto model = babbler(Device::cpu, 16);
  save_model(folder / "own", {*model});
  export_model(folder / "hf", {*model});
  const Tensor ids = Tensor::range(5).reshape({1, 5});
  for (const char* name : {"own", "hf"}) {
    const Gpt frozen =
        load_model(folder / name, {.device = device, .dtype = DType::bf16, .frozen = true}).model;
    for (const Parameters::Entry& entry : frozen.parameters().entries())
      CHECK((entry.frozen() && entry.master.raw() == entry.var.value().raw()));
    const Gpt whole = load_model(folder / name, {.device = device, .dtype = DType::bf16}).model;
    CHECK(largest_difference(frozen.logits(ids).value(), whole.logits(ids).value()) == 0);
  }
}
