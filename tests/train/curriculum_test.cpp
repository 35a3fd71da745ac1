// Shortened rows and sampled softmax, which make the first part of a run cheaper.
#include "flashtape/train/curriculum.h"

#include <numeric>
#include <set>

#include "train/ranks.h"

using namespace test;

namespace {

// Few of its thousand tokens are common, as in a real text.
Dataset skewed_tokens() {
  Dice dice(5);
  std::vector<int32_t> tokens(6000);
  for (int32_t& token : tokens) token = dice.between(0, dice.one_in(4) ? 999 : 9);
  return Dataset(tokens);
}

}  // namespace

TEST_CASE("a sample has every target, and steps take turns at the other classes") {
  Dice dice(7);
  for (int attempt = 0; attempt < 20; ++attempt) {
    const int classes = dice.between(40, 400), size = dice.between(classes / 4 + 5, classes);
    const std::vector targets{dice.between(0, classes - 1), -1, dice.between(0, classes - 1), classes - 1};
    std::set<int32_t> seen;
    for (int step = 1; step <= 24; ++step) {
      const ClassSample sample = ClassSample::choose(Tensor::from(targets), classes, size, step);
      const std::vector<int32_t> ids = sample.ids.to_vector<int32_t>(),
                                 places = sample.places.to_vector<int32_t>();
      CHECK(std::ssize(std::set(ids.begin(), ids.end())) == size);
      CHECK(std::ranges::count(places, size) == classes - size);
      for (const int target : targets) CHECK((target < 0 || ids.at(places[target]) == target));
      seen.insert(ids.begin(), ids.end());
    }
    CHECK(std::ssize(seen) == classes);
  }
  CHECK_ERROR(ClassSample::choose(Tensor::range(4), 9, 4, 1), "cannot hold 4 distinct targets");
}

DEVICE_TEST("the sampled loss is the cross-entropy among the sample's classes") {
  const Var x = random::normal({4, 8}, 1, DType::f32, device),
            weight = random::normal({20, 8}, 1, DType::f32, device);
  const Tensor targets = Tensor::from<int>({17, -1, 3, 17});
  const ClassSample sample = ClassSample::choose(targets, 20, 6, 2);
  const Var expected =
      cross_entropy(index_select(linear(x, weight), 1, sample.ids), Tensor::from<int>({0, -1, 1, 0}));
  CHECK(sampled_cross_entropy(x, weight, targets, sample).item() == doctest::Approx(expected.item()));
  CHECK(sampled_cross_entropy(x, weight, targets, ClassSample::choose(targets, 20, 20, 2)).item() ==
        doctest::Approx(linear_cross_entropy(x, weight, targets).item()));
  CHECK_ERROR(sampled_cross_entropy(x, weight, Tensor::range(20).slice(0, 4, 8), sample).item(),
              "is outside");
}

TEST_CASE(
    "shortened rows cover the same tokens as whole ones, and a run ends on whole rows and the whole "
    "vocabulary") {
  std::vector<int32_t> tokens(4000);
  std::iota(tokens.begin(), tokens.end(), 0);
  const BatchSource text = BatchSource::shuffled(Dataset(tokens));
  const Gpt model({.layers = 1, .heads = 1, .width = 8, .context = 64, .vocab = 4000});
  const TrainOptions options{
      .steps = 26, .batch = 2, .context = 64, .short_context = 0.6, .sampled_softmax = 1};
  const detail::Curriculum curriculum(model, text, options);
  std::multiset<int32_t> cut, whole;
  std::vector<int64_t> lengths;
  for (int step = 1; step <= options.steps; ++step) {
    const detail::Curriculum::Material material = curriculum.draw(step, options);
    CHECK(material.sample.has_value() == (step < options.steps));
    const Tensor& inputs = material.rows["inputs"];
    CHECK(largest_difference(inputs, material.rows["targets"]) == 1);
    if (step % 8 == 1) lengths.push_back(inputs.dim(1));
    for (const int32_t id : inputs.to_vector<int32_t>()) cut.insert(id);
    for (const int32_t id : text.draw({2, 64, step})["inputs"].to_vector<int32_t>()) whole.insert(id);
  }
  CHECK(lengths == std::vector<int64_t>{16, 32, 64, 64});
  CHECK(cut == whole);
}

DEVICE_TEST(
    "the scaled recipes resume on the same bits from any part of a run, and evaluate on the whole "
    "vocabulary") {
  set_deterministic(true);
  const Dataset text = skewed_tokens();
  for (const char* name : {"modern", "speedrun"}) {
    const Preset preset(name, 3);
    GptConfig config = preset.config();
    config.layers = 2, config.width = 32, config.heads = 1, config.context = 64, config.vocab = 1000;
    TrainOptions options = preset.recipe(config);
    options.steps = 22, options.context = 64, options.batch = 2, options.warmup_steps = 2;
    const auto make_model = [&] {
      random::seed(1);
      return preset.make_model(config, device, device == Device::cuda ? DType::bf16 : DType::f32);
    };
    const auto whole = make_model(), parts = make_model();
    CHECK(detail::Curriculum(*whole, text, options).draw(1, options).sample.has_value());
    const TrainReport last = train(*whole, text, text, options);
    CHECK(last.val_loss == evaluate(*whole, text, {.batch = 2}).loss);

    options.graph = false;
    std::optional<Trainer> trainer(std::in_place, parts, text, text, options);
    for (const int stop : {3, 9, 15, 21, 22}) {
      while (trainer->steps_done() < stop) trainer->step();
      const std::map<std::string, Tensor> state = trainer->optimizer().state();
      trainer.emplace(parts, text, text, options).skip_to(stop);
      trainer->optimizer().load_state(
          [&](const std::string& key, const Tensor& into) { into.copy_from(state.at(key)); });
    }
    CHECK(sum(abs(Var(parts->parameters().flat().master) - whole->parameters().flat().master)).item() == 0);
  }
  set_deterministic(false);
}

TEST_CASE("ranks: the scaled recipes give one process's losses" * doctest::skip(!has_mpi())) {
  for (const auto& [preset, layout] : {std::pair("speedrun", "--shard"), {"modern", "--tensor 2"}}) {
    Job job;
    job.flags = detail::join(
        "train --data a.txt --preset ", preset,
        " --depth 3 --layers 2 --width 32 --heads 2 --tokenizer char --vocab 600 ",
        "--context 64 --batch 2 --steps 16 --dropout 0.1 --eval-every 0 --log-every 1 --json --device cpu ");
    job.check_follows(job.losses(1, "--out one"), 2, layout);
  }
}
