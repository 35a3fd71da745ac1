// Models of the user's own in the trainer, in runs, in generation and in the measurements.
#include <numeric>

#include "train/program.h"

using namespace test;

namespace {

struct Regression : Model {
  using Model::Model;

  Var loss(const NamedTensors& batch, const Pass& pass) const override {
    const Var x = dropout(batch["x"], pass.dropout(dropout_rate));
    return mean_squared_error(layer(x), batch["y"]) + offset;
  }
  std::string description() const override { return name; }

  Linear layer{parameters(), "layer", 4, 1};
  double dropout_rate = 0, offset = 0;
  std::string name = "a line";
};

NamedTensors draw_points(int64_t rows) {
  const Tensor x = random::normal({rows, 4});
  return {{"x", x}, {"y", (sum(x, 1, true) + 1).value()}};
}

Task regression_task(const std::function<void(Regression&)>& change = {}) {
  random::seed(9);
  const auto make = [change](const ModelSetup& setup) {
    auto model = std::make_shared<Regression>(setup.device, setup.dtype);
    if (change) change(*model);
    return model;
  };
  return {"regression",
          make,
          BatchSource::of_examples(draw_points(50)),
          BatchSource::of_examples(draw_points(10)),
          {.steps = 60,
           .batch = 8,
           .optimizer = {.learning_rate = 0.1, .parameter_groups = {{"*.bias", SgdRule{0.5}}}},
           .warmup_steps = 5}};
}

// Each token predicts the next by itself.
struct Bigram : LanguageModel {
  Bigram() : LanguageModel(5, 8) {}
  Var hidden(const Tensor& ids, const Pass&) const override { return table(ids); }
  Var logits_of(const Var& hidden) const override { return hidden; }

  Embedding table{parameters(), "table", 5, 5};
};

}  // namespace

TEST_CASE("examples come once in each epoch, in an order that depends only on the seed and the step") {
  const BatchSource source = BatchSource::of_examples({{"id", Tensor::range(10)}});
  const auto ids = [&](int64_t rows, int step, uint64_t seed = 0) {
    return source.draw({rows, 0, step, seed})["id"].to_vector<int>();
  };
  const std::vector<int> second = ids(10, 2), first = ids(10, 1),
                         in_order = Tensor::range(10).to_vector<int>();
  CHECK((std::ranges::is_permutation(first, in_order) && std::ranges::is_permutation(second, in_order)));
  CHECK((first != second && first != in_order && first != ids(10, 1, 5)));
  CHECK(ids(4, 3) == std::vector{first[8], first[9], second[0], second[1]});
  CHECK(source.read(0, 1, 3, 4)["id"].to_vector<int>() == std::vector{1, 5, 9});
  CHECK_ERROR(BatchSource::of_examples({{"a", Tensor::range(2)}, {"b", Tensor::range(3)}}),
              "'a' is [2] and 'b' is [3]");
  CHECK_ERROR(source.draw({1, 0})["ids"], "the batch has no 'ids'; it has 'id'");
}

TEST_CASE("a generated batch depends only on the request, and leaves the caller's random numbers alone") {
  const BatchSource source =
      BatchSource::generated([](const BatchRequest& request) { return draw_points(request.rows); }, 3);
  const auto x = [&](int step) { return source.draw({3, 0, step})["x"].to_vector(); };
  random::seed(1);
  const std::vector<float> first = x(1);
  CHECK((random::state().seed == 1 && random::state().op == 0));
  random::seed(2);
  CHECK((x(1) == first && x(2) != first && source.size(0) == 3 &&
         source.read(0, 0, 3)["x"].to_vector() != first));
  CHECK_ERROR(BatchSource::generated([](const BatchRequest&) { return draw_points(2); }).draw({3, 0}),
              "asked for 3 rows, but gave 2");
}

DEVICE_TEST("any model learns, to the same weights however a step is divided") {
  const Task task = regression_task();
  const auto weights = [&](int batch, int accumulate) {
    const std::shared_ptr<Model> model = task.make_model({device, DType::f32, 0}, 0);
    TrainOptions options = task.recipe;
    options.batch = batch;
    options.accumulate = accumulate;
    CHECK(train(*model, task.training, task.held_out, options).val_loss.value_or(1) < 0.01);
    return model->parameters().flat().master;
  };
  CHECK(largest_difference(weights(8, 1), weights(2, 4)) < 1e-5);
}

DEVICE_TEST(
    "batches whose shapes and counted targets change from step to step give the losses of a plain loop") {
  const BatchSource source = BatchSource::generated([](const BatchRequest& request) {
    const Tensor ids = random::integers({request.rows, 4 + request.step / 4}, 11), targets = ids.clone();
    targets.select(0, 0).slice(0, 0, request.step % 4).fill(-1);
    return NamedTensors{{"inputs", ids}, {"targets", targets}};
  });
  const Gpt model({.layers = 1, .width = 16, .vocab = 11}, device), twin = model.clone();
  const TrainOptions options{.batch = 1, .accumulate = 2, .warmup_steps = 0, .schedule = schedule::constant};
  Trainer trainer(shared(model), source, source, options);
  AdamW optimizer(twin.parameters());
  for (int step = 1; step < 12; ++step) {
    trainer.step();
    CHECK(trainer.report().train_loss ==
          doctest::Approx(train_step(twin, optimizer, source.draw({2, 0, step})).item()).epsilon(1e-4));
  }
  CHECK(trainer.replayed() == (device == Device::cuda && !debug_options().isolate));
}

GPU_TEST("a loss that reads on the host is refused under the graph, with the way out") {
  struct Peeking : Regression {
    using Regression::Regression;
    Var loss(const NamedTensors& batch, const Pass& pass) const override {
      return Regression::loss(batch, pass) + mean(batch["y"]).item();
    }
  };
  memory::set_debug({.poison = true});
  const Task task = regression_task();
  CHECK_ERROR(train(Peeking(Device::cuda), task.training, task.held_out, {.steps = 3}), "turn the graph off");
  CHECK(train(Peeking(Device::cuda), task.training, task.held_out, {.steps = 3, .graph = false}).step == 3);
  memory::set_debug(debug_options());
}

TEST_CASE("library: a trainer's step that runs out of memory in a later batch can be tried again") {
  struct Failing : Regression {
    Var loss(const NamedTensors& batch, const Pass& pass) const override {
      if (++calls == failing_call) Tensor::empty({int64_t{1} << 50});
      return Regression::loss(batch, pass);
    }
    mutable int calls = 0;
    int failing_call = 0;
  };
  const Task task = regression_task();
  const auto weights = [&](int failing_call) {
    random::seed(1);
    const auto model = std::make_shared<Failing>();
    model->failing_call = failing_call;
    Trainer trainer(model, task.training, task.held_out, {.accumulate = 2});
    trainer.step();
    if (failing_call > 0) CHECK_THROWS_AS(trainer.step(), OutOfMemory);
    trainer.step();
    CHECK(trainer.steps_done() == 2);
    return model->parameters().flat().master.to_vector();
  };
  CHECK(weights(4) == weights(0));
}

DEVICE_TEST("a task's run resumes bit for bit, even with a negative loss, and only as the same task") {
  const TempFolder folder;
  const auto with_dropout = [](Regression& model) { model.dropout_rate = 0.2, model.offset = -50; };
  const Task task = regression_task(with_dropout);
  const auto in = [&](const char* out) {
    return Settings{.out = folder / out, .device = std::string(name_of(device)), .dtype = "f32"};
  };
  Run whole(task, in("whole"));
  CHECK(whole.train().finished);
  CHECK_FALSE(Run(task, in("cut"), Start::fresh, {.should_stop = [](int step) { return step == 25; }})
                  .train()
                  .finished);

  Task other_data = task;
  other_data.training = BatchSource::of_examples(draw_points(50));
  CHECK_ERROR(Run(other_data, in("cut"), Start::resume), "the data is not what the run was trained on");
  CHECK_ERROR(
      Run(regression_task([](Regression& model) { model.name = "a curve"; }), in("cut"), Start::resume),
      "its model is \"a line\", but this program makes \"a curve\"");
  CHECK_ERROR(Run(in("cut"), Start::resume), "defined by the program that trained it");
  CHECK_ERROR(load_model(folder / "cut"), "call parameters().load");

  Run resumed(task, in("cut"), Start::resume);
  CHECK((resumed.steps_done() == 25 && resumed.train().finished));
  const std::vector<float> weights = whole.model().parameters().flat().master.to_vector();
  CHECK(resumed.model().parameters().flat().master.to_vector() == weights);

  Settings from_the_run = in("next");
  from_the_run.init = folder / "whole";
  from_the_run.layers = 3;
  std::string notes;
  const Run next(task, from_the_run, Start::fresh,
                 {.on_note = [&](const std::string& note) { notes += note; }});
  CHECK(next.model().parameters().flat().master.to_vector() == weights);
  CHECK(notes.find("layers has no effect") != std::string::npos);
}

TEST_CASE(
    "a task's run checks its held-out data first, saves though a batch has nothing to score, and notes a "
    "changed recipe") {
  struct Sparse : Regression {
    using Regression::Regression;
    double count(const NamedTensors& batch) const override { return sum(batch["scored"]).item(); }
  };
  NamedTensors points = draw_points(64);
  points.set("scored",
             where(Tensor::range(64) > 60, 1, 0).value());  // The rows of a short evaluation miss these.
  Task task = regression_task();
  task.model = [](const ModelSetup& setup) { return std::make_shared<Sparse>(setup.device, setup.dtype); };
  task.training = BatchSource::of_examples(points);
  const TempFolder folder;
  const Settings settings{.out = folder / "run", .device = "cpu"};
  CHECK_ERROR(Run(task, settings), "cannot be evaluated on the held-out data: the batch has no 'scored'");

  task.held_out = task.training;
  std::string notes;
  const auto train_until = [&](int last, Start start) {
    const RunHooks hooks{.on_note = [&](const std::string& note) { notes += note; },
                         .should_stop = [last](int step) { return step == last; }};
    return Run(task, settings, start, hooks).train();
  };
  train_until(5, Start::fresh);
  CHECK(holds_model(folder / "run"));
  const auto notes_a_change = [&] {
    return std::exchange(notes, "").find("schedule, parameter groups") != std::string::npos;
  };
  train_until(10, Start::resume);
  CHECK_FALSE(notes_a_change());
  task.recipe.schedule = schedule::linear;
  train_until(15, Start::resume);
  CHECK(notes_a_change());
  task.recipe.optimizer.parameter_groups[0].rate_scale = 2;
  CHECK(train_until(60, Start::resume).finished);
  CHECK(notes_a_change());
}

TEST_CASE("library: a run leaves the process's seed, memory limit, threads and determinism as they were") {
  const TempFolder folder;
  const Settings settings{.data = {{folder.write("a.txt", wordy_text(500))}},
                          .out = folder / "run",
                          .layers = 1,
                          .width = 16,
                          .steps = 2,
                          .device = "cpu",
                          .memory_limit = "1GiB",
                          .threads = thread_count() + 1,
                          .seed = 7,
                          .deterministic = true};
  const auto process = [] {
    return std::tuple(random::state().seed, random::state().step, memory::limit(Device::cpu), thread_count(),
                      deterministic());
  };
  random::seed(42);
  const auto before = process();
  size_t limit_within = 0;
  Run run(settings, Start::fresh,
          {.on_report = [&](const TrainReport&) { limit_within = memory::limit(Device::cpu); }});
  CHECK(process() == before);
  run.train();
  CHECK((process() == before && limit_within == 1 << 30));
}

TEST_CASE("a language model of one's own trains on text and generates, with no KV cache") {
  std::vector<int32_t> tokens(200);
  for (int i = 0; i < 200; ++i) tokens[i] = i % 5;
  const Bigram model;
  train(model, Dataset(tokens), Dataset(tokens),
        {.steps = 30, .optimizer = {.learning_rate = 0.3}, .warmup_steps = 0});
  CHECK(generate(model, {3}, {.tokens = 11, .temperature = 0}) ==
        std::vector<int32_t>(tokens.begin() + 4, tokens.begin() + 15));
}

TEST_CASE("a model that attends without its pass is not measured under a pattern that it would ignore") {
  struct Attending : Bigram {
    Var hidden(const Tensor& ids, const Pass& /*pass*/) const override {
      const Var x = unsqueeze(table(ids), 2);
      return squeeze(attention(x, x, x, {.causal = Causal::bottom_right}), 2);
    }
  };
  const Dataset tokens(std::vector<int32_t>(100, 1));
  StepSetup setup = StepSetup::of({"attending",
                                   [](const ModelSetup&) { return std::make_shared<Attending>(); },
                                   tokens,
                                   tokens,
                                   {.batch = 1, .context = 8}});
  CHECK(measure_step(setup).saved_bytes > 0);
  setup.pattern = "window";
  CHECK_ERROR(measure_step(setup), "the model attends without it");
}

TEST_CASE("a task whose rows have one length is planned and compared at that length alone") {
  StepSetup setup = StepSetup::of(regression_task());
  CHECK_ERROR(plan_step(setup), "its recipe needs a context");
  setup.set_context(4);
  CHECK(plan_step(setup).value_or(StepMeasurement()).saved_bytes == measure_step(setup).saved_bytes);
  CHECK((max_context(setup, 16 << 20) == 4 && max_batch(setup, 16 << 20) > 1000));
  CHECK_ERROR((Comparison{.setup = setup}.run()), "cannot take a context of 256 instead of its own, 4");
}

TEST_CASE("a task's longest context is one that its model and its source take") {
  const Dataset text(std::vector<int32_t>(100));
  const BatchSource source = BatchSource::generated([text](const BatchRequest& request) {
    const Batch batch =
        text.random_batch(static_cast<int>(request.rows), request.context, request.seed, request.step);
    return NamedTensors{{"inputs", batch.inputs}, {"targets", batch.targets}};
  });
  const auto longest = [&](int model_context) {
    const auto make = [=](const ModelSetup&) {
      return std::make_shared<Gpt>(GptConfig{.layers = 1, .width = 16, .context = model_context});
    };
    return max_context(StepSetup::of({"gpt", make, source, source, {.context = 16}}), 1 << 30);
  };
  CHECK(longest(40) == 32);
  CHECK(longest(1000) == 96);
}

TEST_CASE("program: the config's independent fields are flags, which a run keeps") {
  const TempFolder folder;
  folder.write("a.txt", wordy_text(500));
  const std::string flags =
      "--layers 2 --width 16 --norm rms --positions none --activation relu_squared --qk-norm --qkv-bias "
      "--windows 4 0";
  CHECK(run_in(folder, "train --data a.txt --out run --steps 4 --stop-at 2 " + flags).code == 0);
  CHECK(run_in(folder, "train --out run --resume --norm layer")
            .failed(1, "has norm rms, which cannot change to layer"));
  CHECK(run_in(folder, "train --out run --resume").code == 0);
  const GptConfig config = load_model(folder / "run").model.config();
  CHECK((config.norm == NormKind::rms && config.positions == PositionKind::none &&
         config.activation == ActivationKind::relu_squared));
  CHECK((config.qk_norm && config.qkv_bias == true && config.windows == std::vector{4, 0}));
  CHECK(run_in(folder, "train --config run/resolved-config.json --out again").code == 0);
  CHECK(load_model(folder / "again").model.config() == config);
  CHECK(run_in(folder, "plan --activation tanh").failed(2, "expected gelu|gelu_erf|relu_squared|swiglu"));
}

GPU_TEST("a number that changes on the host is not replayed with its old value") {
  struct Weighted : Model {
    Weighted() : Model(Device::cuda), layer(parameters(), "layer", 4, 4) {}
    Var loss(const NamedTensors& batch, const Pass&) const override {
      return mean(pow(layer(batch["x"]), 2)) * weight;
    }

    Linear layer;
    double weight = 1;
  };
  const BatchSource source = BatchSource::of_examples({{"x", Tensor::full({2, 4}, 1)}});
  const auto last_loss = [&](bool graph, const std::function<double(int)>& weight_at) {
    random::seed(1);
    const auto model = std::make_shared<Weighted>();
    Trainer trainer(model, source, source, {.steps = 12, .batch = 2, .graph = graph});
    while (!trainer.finished()) {
      model->weight = weight_at(trainer.steps_done() + 1);
      trainer.step();
    }
    return std::pair(trainer.report().train_loss, trainer.replayed());
  };
  const auto growing = [](int step) { return 1.0 * step; };
  CHECK(last_loss(true, growing) == last_loss(false, growing));
  if (debug_options().isolate) return;  // which turns graphs off
  const auto only_at_first = [](int step) { return step == 1 ? 2.0 : 1.0; };
  CHECK(last_loss(true, only_at_first) == std::pair(last_loss(false, only_at_first).first, true));
  CHECK_ERROR(last_loss(true, [](int step) { return step < 8 ? 1.0 : 2.0; }),
              "have changed since they were recorded");
}
