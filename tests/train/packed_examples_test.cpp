#include <numeric>

#include "support.h"

using namespace test;

namespace {

// Each starts with its own number, and has its second half scored.
std::vector<TokenExample> numbered_examples(int count, int shortest, int longest, unsigned seed = 1) {
  Dice dice(seed);
  std::vector<TokenExample> examples(count);
  for (int number = 0; number < count; ++number) {
    const int length = dice.between(shortest, longest);
    for (int at = 0; at <= length; ++at)
      examples[number].append(at == 0 ? number : dice.between(0, 63), 2 * at >= length);
  }
  return examples;
}

// The numbers of a batch's examples, in order. It checks that each is there whole.
std::vector<int> numbers_in(const NamedTensors& batch, const std::vector<TokenExample>& examples) {
  const std::vector<int> inputs = batch["inputs"].to_vector<int>(),
                         targets = batch["targets"].to_vector<int>();
  const std::vector<int32_t> offsets = detail::sequence_offsets(batch);
  std::vector<int> numbers;
  bool all_are_whole = true;
  for (size_t s = 0; s + 1 < offsets.size(); ++s) {
    if (targets[offsets[s + 1] - 1] < 0) continue;  // padding
    const TokenExample& example = examples.at(numbers.emplace_back(inputs[offsets[s]]));
    all_are_whole = all_are_whole && offsets[s + 1] - offsets[s] == example.length();
    for (int at = 0; all_are_whole && at < example.length(); ++at)
      all_are_whole =
          inputs[offsets[s] + at] == example.ids[at] && targets[offsets[s] + at] == example.target(at);
  }
  CHECK(all_are_whole);
  return numbers;
}

Gpt packing_model(Device device, DType dtype = DType::f32, Backend attention = Backend::fused) {
  random::seed(2);
  return Gpt({.layers = 2,
              .heads = 2,
              .width = 128,
              .context = 256,
              .vocab = 64,
              .attention = attention,
              .form = Form::llama},
             device, dtype);
}

}  // namespace

TEST_CASE("packing: each epoch has every example once and whole, in an order of its own") {
  Dice dice(7);
  for (unsigned round = 0; round < 12; ++round) {
    const int count = dice.between(1, 60), context = dice.between(2, 40);
    const std::vector<TokenExample> examples = numbered_examples(count, 1, dice.between(1, context), round);
    const PackedExamples packed(examples, context);
    std::vector<int> all(count), last_order;
    std::iota(all.begin(), all.end(), 0);
    CHECK(std::ranges::is_permutation(numbers_in(packed.read(0, packed.rows()), examples), all));
    for (const int epoch : {2, 0, 1}) {  // in any order, as after a resume
      const auto first = static_cast<int64_t>(packed.rows_of_epochs(round, epoch));
      const auto end = static_cast<int64_t>(packed.rows_of_epochs(round, epoch + 1));
      const std::vector<int> order = numbers_in(packed.draw(round, first, end - first), examples);
      CHECK(std::ranges::is_permutation(order, all));
      CHECK(order == numbers_in(PackedExamples(examples, context).draw(round, first, end - first), examples));
      if (count >= 10) CHECK(order != std::exchange(last_order, order));
    }
  }
}

TEST_CASE("packing: mixed lengths leave little padding, and nothing is cut") {
  CHECK(PackedExamples(numbered_examples(600, 20, 200), 512).padding() < 0.02);
  CHECK(PackedExamples(numbered_examples(600, 5, 400), 512).padding() < 0.03);
  CHECK_ERROR(PackedExamples(numbered_examples(3, 9, 9), 8),
              "example 1 has 9 tokens, which do not fit a context of 8");
  CHECK_ERROR(PackedExamples({{{1, 2}, {false, false}}}, 8), "a scored token");
}

DEVICE_TEST("packing: the loss is that of the examples one at a time") {
  const std::vector<TokenExample> examples = numbered_examples(20, 2, 40);
  for (const Backend attention : {Backend::fused, Backend::unfused}) {
    const Gpt model = packing_model(device, DType::f32, attention);
    std::vector<double> all;
    for (const TokenExample& example : examples)
      std::ranges::copy(log_probabilities(model, example), std::back_inserter(all));
    const Evaluation packed = evaluate(model, PackedExamples(examples, 64), {.batch = 3, .context = 64});
    CHECK(packed.tokens == std::ssize(all));
    CHECK(std::abs(packed.loss + std::accumulate(all.begin(), all.end(), 0.0) / packed.tokens) < 1e-5);
  }
}

DEVICE_TEST("packing: a step's loss is the mean over its scored tokens, however it is divided") {
  const PackedExamples data(numbered_examples(30, 2, 32), 32);
  const auto weights = [&](int batch, int accumulate) {
    const Gpt model = packing_model(device);
    Trainer trainer(shared(model), data, data,
                    {.steps = 3, .batch = batch, .accumulate = accumulate, .context = 32});
    trainer.step();
    return model.parameters().flat().grad;
  };
  const Gpt model = packing_model(device);
  AdamW optimizer(model.parameters());
  train_step(model, optimizer, data.draw(0, 0, 4));
  const Tensor expected = model.parameters().flat().grad;
  for (const int batch : {4, 1})
    CHECK(largest_difference(weights(batch, 4 / batch), expected) <
          1e-5 * scale_of(expected.to_vector<double>()));
}

DEVICE_TEST("packing: spare room for sequences changes no result") {
  const DType dtype = device == Device::cuda ? DType::bf16 : DType::f32;
  const Tensor q = random::normal({300, 2, 64}, 1, dtype, device);
  const auto attend = [&](const Sequences& sequences) {
    return attention(q, q, q,
                     {.causal = Causal::top_left, .query_sequences = sequences, .key_sequences = sequences})
        .value();
  };
  Sequences room = Sequences::with_room(6, 300, device);
  for (const std::vector<int32_t>& offsets : {std::vector{0, 7, 8, 150, 300}, std::vector{0, 300}}) {
    room.assign(offsets);
    CHECK(largest_difference(attend(room), attend(Sequences(offsets, device))) == 0);
  }
  CHECK_ERROR(room.assign({0, 1, 2, 3, 4, 5, 6, 300}), "7 sequences of up to 294 rows do not fit");
}

GPU_TEST(
    "packing: LoRA's steps are replayed as a graph, and end on the same bits without one and after a "
    "resume") {
  memory::set_debug({.poison = true});
  set_deterministic(true);
  std::vector<TokenExample> examples = numbered_examples(30, 100, 250);
  for (const TokenExample& example : numbered_examples(60, 2, 9)) examples.push_back(example);
  const PackedExamples data(examples, 256);
  const auto weights = [&](bool graph, int resumed_at) {
    Gpt model = packing_model(Device::cuda, DType::bf16);
    attach_adapter(model, {{.rank = 8}});
    const TrainOptions options{.steps = 40, .batch = 2, .accumulate = 2, .warmup_steps = 0, .graph = graph};
    Trainer first(shared(model), data, data, options);
    int replayed = 0;
    while (first.steps_done() < resumed_at) first.step();
    Trainer second(shared(model), data, data, options);
    second.skip_to(resumed_at);
    second.optimizer().load_state(
        [state = first.optimizer().state()](const std::string& name, const Tensor& into) {
          into.copy_from(state.at(name));
        });
    for (; !second.finished(); replayed += second.replayed() ? 1 : 0) second.step();
    CHECK(graph == (2 * replayed > options.steps - resumed_at));
    return model.parameters().flat().master;
  };
  const Tensor expected = weights(false, 0);
  CHECK(largest_difference(weights(true, 0), expected) == 0);
  CHECK(largest_difference(weights(true, 13), expected) == 0);

  Trainer unfused(shared(packing_model(Device::cuda, DType::bf16, Backend::unfused)), data, data,
                  {.batch = 1});
  CHECK_ERROR(
      [&] {
        while (!unfused.finished()) unfused.step();
      }(),
      "cannot be replayed as a CUDA graph");
  set_deterministic(false);
  memory::set_debug(debug_options());
}
