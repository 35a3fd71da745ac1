#include <numeric>

#include "support.h"

using namespace test;

namespace {

struct Learner {
  explicit Learner(Device device, DType dtype = DType::f32, Backend attention = Backend::fused,
                   double dropout = 0)
      : model((random::seed(1),
               Gpt({2, 2, 64, 32, tokenizer.size(), true, dropout, attention}, device, dtype))) {}

  // The loss of every step.
  std::vector<double> losses(int steps) const {
    AdamW optimizer(model.parameters());
    std::vector<double> result(steps);
    for (int step = 0; step < steps; ++step)
      result[step] = train_step(model, optimizer, named(data.random_batch(4, 32, 0, step))).item();
    return result;
  }

  Tokenizer tokenizer = Tokenizer::characters(wordy_text(2000));
  Dataset data{tokenizer.encode(wordy_text(2000))};
  Gpt model;
};

}  // namespace

DEVICE_TEST("AdamW follows its definition, with clipping, and decay on matrices only") {
  Parameters parameters(device);
  const Var vector = parameters.add("vector", floats({1}, {1}));
  const Var matrix = parameters.add("matrix", floats({2}, {1, 1}));
  AdamW optimizer(parameters, {.learning_rate = 0.1, .weight_decay = 0.5, .clip = 2});
  std::array<double, 2> w{1, 2}, m{}, v{};
  for (int t = 1; t <= 5; ++t) {
    Tape tape;
    tape.backward(sum(vector * matrix));
    optimizer.step();
    const double norm = std::hypot(w[0], w[1]);
    const std::array g{w[1] * std::min(1.0, 2 / norm), w[0] * std::min(1.0, 2 / norm)};
    w[1] *= 1 - 0.1 * 0.5;
    for (int i = 0; i < 2; ++i) {
      m[i] = 0.9 * m[i] + 0.1 * g[i];
      v[i] = 0.99 * v[i] + 0.01 * g[i] * g[i];
      w[i] -= 0.1 * m[i] / (1 - std::pow(0.9, t)) / std::sqrt(v[i] / (1 - std::pow(0.99, t)));
    }
    CHECK(optimizer.gradient_norm() == doctest::Approx(norm));
    CHECK(largest_difference({vector.item(), matrix.item()}, {w[0], w[1]}) < 1e-5);
  }
  Tape tape;
  tape.backward(sum(vector * INFINITY));
  optimizer.step();
  CHECK(largest_difference({vector.item(), matrix.item()}, {w[0], w[1]}) < 1e-5);
}

DEVICE_TEST("Muon steps a linear layer along an orthogonal matrix, and leaves the rest to AdamW") {
  for (const Shape& shape : {Shape{24, 8}, Shape{8, 24}}) {
    Parameters parameters(device);
    const Var table = parameters.add("table", Tensor::zeros({1, 1}));
    const Var weight = parameters.add("weight", Tensor::zeros(shape), Parameters::Kind::linear);
    Optimizer optimizer(parameters,
                        {.learning_rate = 1, .muon = true, .muon_rule = {.scale = 1 / std::sqrt(24)}});
    // Singular values from 1 to 50, along known vectors.
    const Tensor grad = Tensor::zeros(shape, DType::f32, device);
    for (int i = 0; i < 8; ++i) grad.select(0, i).select(0, 7 - i).fill(1 + 7 * i);
    Tape tape;
    tape.backward(sum(weight * grad) + sum(table));
    optimizer.step();
    const std::vector<float> step = weight.value().to_vector(), signs = grad.to_vector();
    for (size_t i = 0; i < step.size(); ++i)
      CHECK(std::abs(step[i] + (signs[i] > 0 ? 0.92 : 0)) <= (signs[i] > 0 ? 0.3 : 0));
    CHECK(table.item() == doctest::Approx(-1).epsilon(1e-4));
    CHECK(optimizer.state().size() == 4);
  }
}

DEVICE_TEST("each recompute mode gives the same gradients, bit for bit, in less memory") {
  set_deterministic(true);
  for (const Form form : {Form::gpt2, Form::llama}) {
    for (const Backend attention : {Backend::fused, Backend::unfused}) {
      std::vector<StepMeasurement> steps;
      for (const Recompute mode : {Recompute::none, Recompute::qkv, Recompute::block}) {
        const GptConfig config{.layers = 3,
                               .heads = 2,
                               .width = 64,
                               .context = 150,
                               .bias = true,
                               .dropout = form == Form::gpt2 ? 0.1 : 0,
                               .attention = attention,
                               .recompute = mode,
                               .form = form};
        steps.push_back(measure_step({.model = config,
                                      .training = {.batch = 2},
                                      .device = device,
                                      .dtype = DType::bf16,
                                      .repeats = 0,
                                      .keep_gradients = true}));
      }
      CHECK((steps[1].gradients == steps[0].gradients && steps[2].gradients == steps[0].gradients));
      CHECK(steps[0].saved_bytes - steps[1].saved_bytes == 3 * 4 * 2 * 150 * 64 * 2);
      CHECK(steps[2].saved_bytes < steps[0].saved_bytes / 5);
    }
  }
  set_deterministic(false);
}

GPU_TEST("training: the graph gives the eager step's bits, also when the caller allocates between steps") {
  set_deterministic(true);
  memory::set_debug({});
  const auto weights = [](bool graph, bool muon) {
    const Learner run(Device::cuda, DType::bf16, Backend::fused, 0.1);
    std::vector<Tensor> kept;
    const TrainOptions options{.steps = 12,
                               .accumulate = 2,
                               .optimizer = {.muon = muon},
                               .eval_every = 6,
                               .log_every = 3,
                               .graph = graph};
    train(run.model, run.data, run.data.split(0.05).second, options, [&](const TrainReport&) {
      kept.push_back(Tensor::full({5000}, 7, DType::f32, Device::cuda));
      return true;
    });
    for (const Tensor& x : kept) CHECK(x.to_vector() == std::vector<float>(5000, 7));
    return run.model.parameters().flat().master.to_vector();
  };
  for (const bool muon : {false, true}) CHECK(weights(true, muon) == weights(false, muon));
  memory::set_debug(debug_options());
  set_deterministic(false);
}

TEST_CASE("the learning rate rises in a line and falls along a cosine") {
  const TrainOptions options{.steps = 300};
  CHECK(options.learning_rate(50) * 1e4 == doctest::Approx(5));
  CHECK(options.learning_rate(100) * 1e4 == doctest::Approx(10));
  CHECK(options.learning_rate(200) * 1e4 == doctest::Approx(5.5));
  CHECK(options.learning_rate(300) * 1e4 == doctest::Approx(1));
}

TEST_CASE("batches pair each token with the next, and windows cover the text once") {
  std::vector<int32_t> tokens(100);
  std::iota(tokens.begin(), tokens.end(), 0);
  const Dataset first = Dataset(tokens).split(0.1).first, last = Dataset(tokens).split(0.1).second;
  const Batch batch = first.random_batch(500, 4, 1, 2);
  const std::vector<float> targets = batch.targets.to_vector();
  CHECK((Var(batch.inputs.to(DType::f32)) + 1).value().to_vector() == targets);
  CHECK(*std::max_element(targets.begin(), targets.end()) == 89);
  CHECK(last.windows(4, 0, last.window_count(4)).targets.to_vector() ==
        std::vector<float>{91, 92, 93, 94, 95, 96, 97, 98, 99, -1, -1, -1});
  CHECK_ERROR(last.random_batch(1, 10, 0, 0), "needs at least 11 tokens");
}

DEVICE_TEST("training: fused and unfused runs from one seed stay within 1e-3 for 100 steps") {
  for (const double dropout : {0.0, 0.1}) {
    const auto fused = Learner(device, DType::f32, Backend::fused, dropout).losses(100);
    CHECK(largest_difference(fused, Learner(device, DType::f32, Backend::unfused, dropout).losses(100)) <
          1e-3);
    CHECK(fused.back() < fused.front() / 2);
  }
}

GPU_TEST("training: the GPU follows the CPU, in f32 and in bf16") {
  const auto expected = Learner(Device::cpu, DType::f32, Backend::fused, 0.1).losses(30);
  CHECK(largest_difference(expected, Learner(Device::cuda, DType::f32, Backend::fused, 0.1).losses(30)) <
        1e-3);
  CHECK(largest_difference(expected, Learner(Device::cuda, DType::bf16, Backend::fused, 0.1).losses(30)) <
        0.03);
}

DEVICE_TEST("training: a deterministic run repeats bit for bit") {
  set_deterministic(true);
  const auto weights = [&] {
    random::seed(1);
    const Gpt model({.layers = 2, .heads = 2, .context = 400, .dropout = 0.1}, device, DType::bf16);
    AdamW optimizer(model.parameters());
    for (int step = 0; step < 3; ++step)
      train_step(model, optimizer, named({random::integers({2, 400}, 65), random::integers({2, 400}, 65)}));
    return model.parameters().flat().master.to_vector();
  };
  CHECK(weights() == weights());
  set_deterministic(false);
}

// The blocks of attention's backward take turns at dQ. A fault in that shows only in a full-sized step, about
// once in fifty calls.
GPU_TEST("training: a hundred full-sized deterministic steps repeat bit for bit") {
  memory::set_debug({});
  set_deterministic(true);
  const auto weights = [&] {
    random::seed(1);
    const Preset preset("modern", 6);
    GptConfig config = preset.config();
    config.vocab = 16384;
    const auto model = preset.make_model(config, Device::cuda, DType::bf16);
    const Dataset data(random::integers({1 << 20}, 500).to_vector<int32_t>());
    Trainer trainer(model, data, data, preset.recipe(config));
    for (int step = 0; step < 100; ++step) trainer.step();
    return model->parameters().flat().master.clone();
  };
  CHECK(sum(abs(Var(weights()) - weights())).item() == 0);
  set_deterministic(false);
  memory::set_debug(debug_options());
}

DEVICE_TEST("steps return to the same live bytes, and take no more from the system") {
  memory::set_debug({.poison = true});
  const Learner run(device);
  AdamW optimizer(run.model.parameters());
  const auto usage_after = [&](int steps) {
    for (int step = 0; step < steps; ++step)
      train_step(run.model, optimizer, named(run.data.random_batch(16, 32, 0, step)));
    return std::pair(memory::usage(device).live, memory::usage(device).reserved);
  };
  const auto steady = usage_after(1);
  CHECK(usage_after(3) == steady);
  memory::set_debug(debug_options());
}

DEVICE_TEST("accumulation takes the mean over all counted tokens") {
  const auto after_a_step = [&](bool divided) {
    const Learner run(device);
    const Batch all = run.data.random_batch(8, 32, 0, 1);
    all.targets.reshape({-1}).slice(0, 11, 256 - 101).fill(-1);
    const BatchSource source = BatchSource::generated([&](const BatchRequest&) { return named(all); });
    Trainer trainer(shared(run.model), source, source,
                    {.batch = divided ? 4 : 8, .accumulate = divided ? 2 : 1});
    trainer.step();
    return std::pair(trainer.report().train_loss, trainer.optimizer().state().at("mean/block0.qkv.weight"));
  };
  const auto whole = after_a_step(false), divided = after_a_step(true);
  CHECK(divided.first == doctest::Approx(whole.first));
  CHECK(largest_difference(divided.second, whole.second) < 1e-7);
}

TEST_CASE("evaluation is the mean over every predicted token, whatever the batch") {
  const Learner run(Device::cpu);
  const Dataset data = run.data.split(0.01).second;
  const Evaluation one = evaluate(run.model, data, {.batch = 1});
  CHECK(one.tokens == data.size() - 1);
  CHECK(one.tokens % 32 != 0);
  CHECK(evaluate(run.model, data, {.batch = 100}).loss == doctest::Approx(one.loss).epsilon(1e-6));
}

TEST_CASE("train reports, can be stopped, and refuses what cannot work") {
  const Learner run(Device::cpu);
  std::vector<int> evaluated;
  const auto note = [&](const TrainReport& report) {
    if (report.val_loss) evaluated.push_back(report.step);
    return true;
  };
  CHECK(train(run.model, run.data, run.data, {.steps = 25, .batch = 2, .eval_every = 12}, note).step == 25);
  CHECK(evaluated == std::vector{12, 24, 25});
  CHECK(train(run.model, run.data, run.data, {}, [](const TrainReport& report) {
          return report.step < 10;
        }).step == 10);
  CHECK_ERROR(train(run.model, Dataset({1, 2}), run.data, {}), "needs at least 33 tokens");
  CHECK_ERROR(train(run.model, run.data, run.data, {.steps = 20, .optimizer = {.learning_rate = 1e30}}),
              "diverged");
}

DEVICE_TEST("a saved model comes back with its master weights and tokenizer") {
  const TempFolder folder;
  const Learner run(device, DType::bf16);
  run.losses(2);
  save_model(folder / "run", {run.model, run.tokenizer});
  const SavedModel loaded = load_model(folder / "run", {device, DType::bf16});
  CHECK(largest_difference(loaded.model.parameters().flat().master, run.model.parameters().flat().master) ==
        0);
  CHECK(largest_difference(loaded.model.parameters().flat().value, run.model.parameters().flat().value) == 0);
  CHECK(loaded.tokenizer.value_or(Tokenizer::bytes()).json() == run.tokenizer.json());

  const Safetensors good = read_safetensors(folder / "run/model.safetensors");
  const auto load_changed = [&](const auto& change) {
    Safetensors file = good;
    change(file);
    write_safetensors(folder / "run/model.safetensors", file);
    return load_model(folder / "run");
  };
  CHECK_ERROR(load_changed([](auto& file) { file.metadata["flashtape.version"] = "3"; }),
              "its format is version 3");
  CHECK_ERROR(load_changed([](auto& file) { file.tensors.erase("block0.qkv.bias"); }),
              "no 'block0.qkv.bias'");
  CHECK_ERROR(load_changed([](auto& file) { file.metadata.clear(); }), "not saved by Flashtape");
  CHECK_ERROR(load_model(folder / "nothing"), "there is no model in");
}

TEST_CASE("a short run on Shakespeare learns" * doctest::skip(data_file("tinyshakespeare.txt").empty())) {
  const std::string text = read_text(data_file("tinyshakespeare.txt"));
  const auto [training, held_out] = Dataset(Tokenizer::characters(text).encode(text)).split(0.01);
  random::seed(0);
  const Gpt model({.layers = 1, .width = 64});
  const TrainOptions options{.steps = 400, .optimizer = {.learning_rate = 3e-3}, .warmup_steps = 10};
  CHECK(train(model, training, held_out, options).val_loss.value_or(9) < 2.7);
}
