// Any language model gets what the GPT gets, and the GPT takes an objective of the user's.
#include "train/small_run.h"

using namespace test;

namespace {

// It has no Block, and a linear layer of its own.
struct Decoder : LanguageModel {
  static constexpr int kWidth = 32;

  explicit Decoder(const ModelSetup& setup) : LanguageModel(257, setup.context, setup.device, setup.dtype) {}

  Var hidden(const Tensor& ids, const Pass& given) const override {
    Pass pass = given;
    Var x = positions(tokens(ids), pass);
    x = attention.add_to(x, norm(x), pass);
    return x + mix(silu(x));
  }
  Var logits_of(const Var& hidden) const override { return tokens.logits(hidden); }
  std::optional<KvCacheOptions> cache_layout() const override { return attention.cache_layout(1, context()); }
  std::vector<LayerRef> list_layers() override { return {&tokens, &attention, &mix}; }

  Embedding tokens{parameters(), "tokens", vocab(), kWidth, 0.5};
  Positions positions{parameters(), "positions", {.kind = PositionKind::rotary, .head_size = 16}};
  Norm norm{parameters(), "norm", kWidth};
  Attention attention{parameters(), "layer", 0, {.width = kWidth, .heads = 2}};
  Linear mix{parameters(), "layer.mix", kWidth, kWidth};
};

Task decoder_task() {
  return {.name = "a decoder",
          .model = [](const ModelSetup& setup) { return std::make_shared<Decoder>(setup); },
          .recipe = {.steps = 30, .batch = 4, .context = 64, .warmup_steps = 2},
          .tokenizer = Tokenizer::bytes(/*end_of_text=*/true)};
}

// A folder with a text, and with chats whose reply repeats the first letter of the question.
struct Echoes : Workplace {
  Echoes() {
    std::string rows;
    for (int i = 0; i < 40; ++i) {
      const Json user{{"role", "user"}, {"content", i % 3 == 0 ? "even" : "odd"}};
      const Json reply{{"role", "assistant"}, {"content", i % 3 == 0 ? "e" : "o"}};
      rows += Json{{"messages", {user, reply}}}.dump() + "\n";
    }
    write("chats.jsonl", rows);
  }

  Settings on(const std::string& data, const std::string& out, Device device = Device::cpu) const {
    return {.data = {{*this / data}},
            .out = *this / out,
            .device = std::string(name_of(device)),
            .dtype = "f32",
            .deterministic = true};
  }
};

std::string reply_of(const SavedLanguageModel& saved, const std::string& question) {
  Conversation conversation(saved.model, saved.tokenizer.value_or(Tokenizer::bytes()),
                            ChatFormat::named("chatml"));
  return conversation.say(question, {.tokens = 8, .temperature = 0}).text;
}

// Cross-entropy, and a penalty on large logits.
Var with_z_loss(const Model& model, const NamedTensors& batch, const Pass& pass) {
  const auto& language_model = dynamic_cast<const LanguageModel&>(model);
  const Var logits = language_model.logits_of(language_model.hidden(batch["inputs"], pass));
  return cross_entropy(logits, batch["targets"]) + 0.01 * mean(pow(logsumexp(logits, -1), 2));
}

}  // namespace

DEVICE_TEST(
    "a language model of one's own learns chats with LoRA, resumes from a small checkpoint, and replies") {
  const Echoes place;
  const Task task = decoder_task();
  Run(task, place.on("a.txt", "base", device)).train();

  const auto tuning = [&](const char* out) {
    return Settings{.init = place / "base", .lora = 4, .steps = 300, .batch = 2, .learning_rate = 2e-2}.over(
        place.on("chats.jsonl", out, device));
  };
  std::string notes;
  Run whole(task, tuning("whole"), Start::fresh,
            {.on_note = [&](const std::string& note) { notes += note; }});
  CHECK(whole.train().last.val_loss.value_or(1) < 0.1);
  CHECK(notes.find("on q, k, v, o, mix") != std::string::npos);
  Run(task, tuning("cut"), Start::fresh, {.should_stop = [](int step) { return step == 100; }}).train();
  Run resumed(task, {.out = place / "cut"}, Start::resume);
  resumed.train();
  CHECK(resumed.model().parameters().flat().master.to_vector() ==
        whole.model().parameters().flat().master.to_vector());

  const SafetensorsFile best(place / "whole/best/model.safetensors");
  for (const auto& [name, entry] : best.entries())
    CHECK((name.find(".lora_") != std::string::npos || name == "tokens.rows"));
  std::filesystem::remove_all(place / "base");  // The run has kept a copy.
  const SavedLanguageModel tuned =
      load_language_model(place / "whole", {.device = device, .make = task.model});
  CHECK(tuned.model->vocab() == 259);
  CHECK((reply_of(tuned, "even") == "e" && reply_of(tuned, "odd") == "o"));
  CHECK(place.run("sample --model whole").failed(1, "defined by the program that trained it"));
}

GPU_TEST("a language model of one's own trains on packed chats and documents as a CUDA graph") {
  const Echoes place;
  for (const Settings& settings : {place.on("chats.jsonl", "", Device::cuda),
                                   Settings{.pack = true}.over(place.on("a.txt", "", Device::cuda))}) {
    const Task task = resolve(decoder_task(), settings).task;
    REQUIRE(task.training.facts().is_packed);
    CHECK(measure_step(StepSetup::of(task, Device::cuda)).replayed == !debug_options().isolate);
  }
}

TEST_CASE("a language model of one's own keeps the tokens that a chat format gave it") {
  const Echoes place;
  const Task task = decoder_task();
  Run(task, Settings{.steps = 150, .learning_rate = 1e-2}.over(place.on("chats.jsonl", "run"))).train();
  CHECK(reply_of(load_language_model(place / "run", {.make = task.model}), "even") == "e");

  struct Unlisted : Decoder {
    using Decoder::Decoder;
    std::vector<LayerRef> list_layers() override { return {}; }
  };
  Task unlisted = task;
  unlisted.model = [](const ModelSetup& setup) { return std::make_shared<Unlisted>(setup); };
  CHECK_ERROR(Run(unlisted, place.on("chats.jsonl", "other")), "Embeddings that list_layers() names");
  Run(unlisted, place.on("a.txt", "text")).train();
  CHECK_ERROR(Run(unlisted, Settings{.init = place / "text", .lora = 2}.over(place.on("a.txt", "other"))),
              "list_layers() names no linear layer");
  CHECK_FALSE(place.has("other"));
}

TEST_CASE("a GPT that a task trains with its own objective can chat, and be exported") {
  const Echoes place;
  REQUIRE(
      place.run("train --data a.txt --preset modern --depth 1 --tokenizer byte --steps 20 --out base").code ==
      0);
  const auto make_gpt = [](const ModelSetup& setup) {
    return std::make_shared<Gpt>(
        GptConfig{.layers = 1, .width = 32, .context = setup.context, .vocab = 256, .form = Form::llama});
  };
  Task task{.objective = {with_z_loss}};
  Settings settings = Settings{.steps = 120, .learning_rate = 1e-2}.over(place.on("chats.jsonl", "run"));
  SUBCASE("from --init") { settings.init = place / "base"; }
  SUBCASE("from --init, with LoRA") { settings.init = place / "base", settings.lora = 4; }
  SUBCASE("that the task makes") {
    task = {.model = make_gpt,
            .recipe = {.context = 64, .warmup_steps = 5},
            .objective = {with_z_loss},
            .tokenizer = Tokenizer::bytes()};
  }
  Run(task, settings, Start::fresh, {.should_stop = [](int step) { return step == 50; }}).train();
  CHECK(place.run("train --resume --out run")
            .failed(1, task.model ? "defined by the program" : "another objective"));
  Run run(task, {.out = place / "run"}, Start::resume);
  const double objective = run.train().last.val_loss.value_or(0);
  CHECK(objective >
        evaluate(run.model(), run.task().held_out, {.context = run.task().recipe.context}).loss + 1e-4);

  CHECK(place.run("export --model run --out exported").code == 0);
  for (const char* model : {"run", "exported"})
    CHECK(place.run(detail::join("chat --json --prompt even --model ", model)).rows().at(0)["text"] == "e");
}

DEVICE_TEST("speedrun learns chats with LoRA, and no example looks back into another") {
  const Echoes place;
  const std::string common = detail::join(" --json --dtype f32 --device ", device);
  // An adapter cannot change the head, so the base must have learned each of its characters.
  Dice dice(1);
  std::string text;
  for (int i = 0; i < 2000; ++i)
    text += dice.pick({"user ", "assistant\n", "even ", "odd ", "tape ", "flash\n"});
  place.write("b.txt", text);
  place.run("train --data b.txt --preset speedrun --depth 2 --tokenizer char --steps 150 --out base" + common)
      .rows();
  const std::string tune = "train --init base --data chats.jsonl --steps 200 --out ";
  for (const std::string flags : {"adapted --lora 4 --lr 1e-2", "whole"}) {
    const std::string model = flags.substr(0, flags.find(' '));
    const double at_first =
        place.run(detail::join(tune, flags, " --stop-at 50", common)).rows().at(0)["val_loss"];
    CHECK(place.run(detail::join("train --resume --out ", model, common)).rows().back()["val_loss"] <
          at_first / 10);
    CHECK(place.run(detail::join("chat --prompt even --model ", model, common)).rows().at(0)["text"] == "e");
  }
  CHECK(4 * place.bytes("adapted/model.safetensors").size() < place.bytes("whole/model.safetensors").size());

  // Examples repeat, so one that looked back would find its whole reply, and would get other logits.
  const SavedLanguageModel saved =
      load_language_model(place / "adapted", {.device = device, .keep_adapter = true});
  const ChatFormat format = ChatFormat::named("chatml");
  std::vector<TokenExample> examples;
  read_chats(place / "chats.jsonl", {}, [&](const Chat& chat, const RowPlace&) {
    examples.push_back(format.example(chat.messages, saved.tokenizer.value_or(Tokenizer::bytes())));
  });
  const NamedTensors row = PackedExamples(examples, 64).read(0, 1);
  const std::vector<int32_t> offsets = detail::sequence_offsets(row);
  REQUIRE(offsets.size() >= 4);
  const Pass packed = detail::pass_for_batch({}, *saved.model, row);
  const auto worst_difference = [&](const Pass& pass) {
    const Tensor all = saved.model->hidden(row["inputs"], pass).value();
    double worst = 0;
    for (size_t i = 1; i < offsets.size(); ++i) {
      const Tensor alone =
          saved.model->hidden(row["inputs"].slice(1, offsets[i - 1], offsets[i]), {}).value();
      worst = std::max(worst, largest_difference(all.slice(1, offsets[i - 1], offsets[i]), alone));
    }
    return worst;
  };
  CHECK(worst_difference(packed) < 1e-4);
  Pass only_attention_is_confined = packed;
  only_attention_is_confined.positions = Tensor::range(64, device);
  CHECK(worst_difference(only_attention_is_confined) > 1e-2);
}

TEST_CASE("a run with its own objective keeps its checkpoint from divergence, and from another task") {
  const Echoes place;
  const Task task{.name = "z-loss", .objective = {with_z_loss}};
  Run(task, Settings{.layers = 1, .width = 16, .steps = 20}.over(place.on("a.txt", "run"))).train();
  const std::string saved = place.bytes("run/model.safetensors");
  CHECK_ERROR(Run(task, {.out = place / "run", .steps = 40, .learning_rate = 100}, Start::resume).train(),
              "diverged");
  CHECK_ERROR(Run({.name = "other", .objective = {with_z_loss}}, {.out = place / "run"}, Start::resume),
              "the objective of the task 'z-loss'");
  CHECK(place.bytes("run/model.safetensors") == saved);
}

TEST_CASE("a task that lacks something, or does not suit the model to start from, is told what") {
  const Echoes place;
  const auto changed = [](const std::function<void(Task&)>& change) {
    Task task = decoder_task();
    change(task);
    return task;
  };
  const Settings text = place.on("a.txt", "run");
  CHECK_ERROR(Run(changed([](Task& task) { task.tokenizer.reset(); }), text), "set Task::tokenizer");
  CHECK_ERROR(Run(changed([](Task& task) { task.recipe.context = 0; }), text), "recipe has no context");
  const Dataset ids(std::vector<int32_t>(200, 100));
  CHECK_ERROR(Run({.training = ids, .held_out = ids}, {.out = place / "run"}), "needs a vocabulary");

  place.train_run("gpt", "--tokenizer byte");
  const Settings from_gpt{.out = place / "run", .init = place / "gpt"};
  CHECK_ERROR(Run(decoder_task(), from_gpt.over(text)), "which another program has made");
  CHECK_ERROR(Run({.training = ids, .held_out = ids, .tokenizer = Tokenizer::characters("abc")}, from_gpt),
              "the task's tokenizer is not that of the model");
  CHECK_NOTHROW(resolve({.training = ids, .held_out = ids, .tokenizer = Tokenizer::bytes()}, from_gpt));

  const Task learned = changed([](Task& task) {
    task.model = [](const ModelSetup& setup) {
      return std::make_shared<Gpt>(GptConfig{.layers = 1, .context = setup.context, .vocab = 257});
    };
  });
  Run(learned, Settings{.steps = 1}.over(place.on("a.txt", "learned"))).train();
  CHECK_ERROR(Run(learned, Settings{.init = place / "learned", .context = 128}.over(text)),
              "reads at most the 64 tokens");
}
