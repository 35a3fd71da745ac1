#include "support.h"

using namespace test;

namespace {

// Many of the first weights are zero, which would hide the paths that they lie on.
Speedrun busy_speedrun(int context, Device device = Device::cpu, DType dtype = DType::f32) {
  GptConfig config = Preset("speedrun", 4).config();
  config.width = 32, config.heads = 2, config.vocab = 11, config.context = context;
  random::seed(5);
  Speedrun model(config, device, dtype);
  for (const Parameters::Entry& entry : model.parameters().entries()) {
    const Tensor weights = entry.unpadded();
    weights.add_from(random::normal(weights.shape(), 0.3, weights.dtype()).to(device));
  }
  model.parameters().refresh();
  return model;
}

NamedTensors random_batch(int rows, int context) {
  return {{"inputs", random::integers({rows, context}, 11)},
          {"targets", random::integers({rows, context}, 11)}};
}

Tensor gradients_of(const Model& model, const NamedTensors& batch, const Pass& pass) {
  model.parameters().zero_grad();
  Tape tape;
  tape.backward(model.loss(batch.to(model.device()), pass));
  return model.parameters().flat().grad.clone().to(Device::cpu);
}

}  // namespace

TEST_CASE("speedrun's gradients match finite differences") {
  const Speedrun model = busy_speedrun(7, Device::cpu, DType::f64);
  const NamedTensors batch = random_batch(2, 7);
  gradients_of(model, batch, {});
  for (const Parameters::Entry& entry : model.parameters().entries()) {  // along one random direction each
    INFO(entry.name);
    const Var step = random::normal(entry.master.shape(), 1e-7, DType::f64);
    const double expected = sum(step * entry.var.grad()).item();
    entry.master.add_from(step.value());
    const double above = model.loss(batch, {}).item();
    entry.master.add_from((step * -2).value());
    CHECK(expected != 0);
    CHECK(std::abs((above - model.loss(batch, {}).item()) / 2 - expected) < 1e-13);
    entry.master.add_from(step.value());
  }
}

DEVICE_TEST("speedrun's gradients are the CPU's, with any attention and any recomputation") {
  const Speedrun model = busy_speedrun(9, device);
  const NamedTensors batch = random_batch(2, 9);
  const Tensor expected = gradients_of(busy_speedrun(9), batch, {});
  const double tolerance = 1e-4 * scale_of(expected.to_vector<double>());
  for (const Pass& pass : {Pass(), Pass{.attention = Backend::unfused}, Pass{.recompute = Recompute::qkv},
                           Pass{.recompute = Recompute::block}})
    CHECK(largest_difference(gradients_of(model, batch, pass), expected) < tolerance);
}

DEVICE_TEST("speedrun is causal, and a packed document sees no token of the one before it") {
  const Speedrun model = busy_speedrun(8, device);
  const Tensor ids = Tensor::from(std::vector{1, 2, 3, 10, 4, 5, 6, 7}, {1, 8});
  const Tensor alone = model.hidden(ids.slice(1, 3, 8), {}).value();
  const Tensor joined = model.hidden(ids, {}).value();
  const Tensor packed =
      model
          .hidden(ids, detail::pass_for_batch({}, model,
                                              {{"inputs", ids}, {"positions", document_positions(ids, 10)}}))
          .value();
  CHECK(largest_difference(joined.slice(1, 0, 3), model.hidden(ids.slice(1, 0, 3), {}).value()) < 1e-4);
  CHECK(largest_difference(packed.slice(1, 3, 8), alone) < 1e-4);
  CHECK(largest_difference(joined.slice(1, 3, 8), alone) > 0.1);
}

DEVICE_TEST("speedrun generates with its cache what it gives without one") {
  const Speedrun model = busy_speedrun(40, device);
  const std::vector<std::vector<int32_t>> prompts{{1}, {4, 9, 2, 2, 7, 3, 8, 1, 5, 6, 3}, {3, 5}};
  const auto found = generate_batch(model, prompts, {.tokens = 20, .temperature = 0});
  for (size_t s = 0; s < prompts.size(); ++s) {
    std::vector<int32_t> text = prompts[s];
    for (const int32_t token : found[s]) {
      const Var logits = model.logits_of(model.hidden(Tensor::from(text, {1, std::ssize(text)}), {}));
      CHECK(token == argmax(logits, -1).to_vector<int32_t>().back());
      text.push_back(token);
    }
  }
}

TEST_CASE("a speedrun model is saved and loaded whole, and is never taken for a Gpt") {
  const TempFolder folder;
  const auto model = std::make_shared<Speedrun>(busy_speedrun(8));
  save_language_model(folder / "m", {model});
  const SavedLanguageModel loaded = load_language_model(folder / "m");
  const NamedTensors batch = random_batch(2, 8);
  CHECK(loaded.model->loss(batch, {}).item() == model->loss(batch, {}).item());
  CHECK_ERROR(load_model(folder / "m"), "holds a model that is no Gpt");
  CHECK_ERROR(Speedrun(Preset("tiny").config()), "speedrun always has RMS norms");
}
