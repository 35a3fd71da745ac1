#include <iostream>

#include "support.h"

using namespace test;

namespace {

// One step in which every element's gradient is 1.
void step_with_unit_gradients(Optimizer& optimizer) {
  for (const Parameters::Entry& entry : optimizer.parameters().entries()) {
    Tape tape;
    tape.backward(sum(entry.var));
  }
  optimizer.step();
}

}  // namespace

DEVICE_TEST("SGD follows its definition, with and without momentum") {
  const auto after_three_steps = [&](SgdRule rule) {
    Parameters all(device);
    const Var w = all.add("w", Tensor::zeros({3}));
    Optimizer optimizer(all, {.learning_rate = 1, .clip = 0, .parameter_groups = {{"*", rule}}});
    for (int step = 0; step < 3; ++step) step_with_unit_gradients(optimizer);
    CHECK(optimizer.state().contains("velocity/w") == (rule.momentum > 0));
    return w.value().to_vector()[2];
  };
  CHECK(after_three_steps({}) == -3);
  CHECK(after_three_steps({.momentum = 0.5}) == -(1 + 1.5 + 1.75));
  CHECK(after_three_steps({.momentum = 0.5, .nesterov = true}) == -(1.5 + 1.75 + 1.875));
}

DEVICE_TEST("each group has its own rule, rate and decay, under one clipping norm") {
  Parameters all(device);
  for (const char* name : {"a", "b", "c", "d"}) all.add(name, Tensor::full({1, 1}, 1));
  const OptimizerOptions options{
      .learning_rate = 0.1,
      .weight_decay = 0.5,
      .parameter_groups = {{.parameters = "a", .rule = SgdRule(), .weight_decay = 0},
                           {.parameters = {"a", "c"}, .rule = SgdRule(), .rate_scale = 2},
                           {.parameters = "d", .rate_scale = 3, .weight_decay = 0}}};
  Optimizer optimizer(all, options);
  step_with_unit_gradients(optimizer);  // The norm is 2, so clipping halves them.
  CHECK(largest_difference({all["a"].item(), all["b"].item(), all["c"].item(), all["d"].item()},
                           {1 - 0.05, 0.95 - 0.1, 0.9 - 0.1, 1 - 0.3}) < 1e-6);

  const Parameters copy = all.clone();
  Optimizer resumed(copy, options);
  resumed.load_state([state = optimizer.state()](const std::string& name, const Tensor& into) {
    into.copy_from(state.at(name));
  });
  step_with_unit_gradients(optimizer);
  step_with_unit_gradients(resumed);
  CHECK(copy.flat().master.to_vector() == all.flat().master.to_vector());
}

TEST_CASE("groups choose a GPT's parameters by their names") {
  const Gpt model({.layers = 1, .width = 16});
  const OptimizerOptions options{
      .learning_rate = 1e-3,
      .parameter_groups = {{.parameters = {"tokens.*", "positions.*"}, .rate_scale = 10, .weight_decay = 0},
                           {.parameters = "*norm.*", .rule = SgdRule{.momentum = 0.9}},
                           {.parameters = "block*", .rule = MuonRule()}}};
  const std::map<std::string, Tensor> state = Optimizer(model.parameters(), options).state();
  CHECK((state.contains("variance/tokens.weight") && state.contains("velocity/block0.mlp_norm.weight")));
  CHECK((state.contains("mean/block0.qkv.weight") && !state.contains("variance/block0.qkv.weight")));
}

TEST_CASE("groups that cannot work are refused") {
  Parameters all;
  all.add("bias", Tensor::zeros({3}));
  CHECK_ERROR(Optimizer(all, {.parameter_groups = {{"weight"}}}), "no parameter matches 'weight'");
  CHECK_ERROR(Optimizer(all, {.parameter_groups = {{"*", MuonRule()}}}),
              "Muon takes only matrices, and 'bias' is [3]");
  CHECK_ERROR(Optimizer(all, {.parameter_groups = {{"*", SgdRule{1.5}}}}), "momentum must be in [0, 1)");
}

DEVICE_TEST("library: steps that are skipped for gradients that are not finite are reported") {
  Parameters all(device);
  const Var x = all.add("x", floats({0, 200}, {2}));
  Optimizer optimizer(all);
  std::ostringstream errors;
  std::streambuf* const usual = std::cerr.rdbuf(errors.rdbuf());
  for (int step = 0; step < 5; ++step) {
    Tape tape;
    tape.backward(sum(log(softmax(x))));
    optimizer.step();
    synchronize(device);
  }
  std::cerr.rdbuf(usual);
  CHECK((optimizer.skipped_steps() == 5 && optimizer.steps() == 0));
  CHECK(errors.str().find("the gradients were not finite") != std::string::npos);
  CHECK(std::ranges::count(errors.str(), '\n') == 1);

  Tape tape;
  tape.backward(sum(log_softmax(x, 0)));
  optimizer.step();
  CHECK(optimizer.steps() == 1);
}

TEST_CASE("schedules warm up, and then have their shapes") {
  const auto rates = [](const Schedule& shape) {
    const TrainOptions options{
        .steps = 110, .optimizer = {.learning_rate = 10}, .warmup_steps = 10, .schedule = shape};
    return std::vector{options.learning_rate(5), options.learning_rate(35), options.learning_rate(100),
                       options.learning_rate(110)};
  };
  CHECK(largest_difference(rates(schedule::constant), {5, 10, 10, 10}) < 1e-9);
  CHECK(largest_difference(rates(schedule::linear), {5, 7.75, 1.9, 1}) < 1e-9);
  CHECK(largest_difference(rates(schedule::wsd(0.2)), {5, 10, 5.5, 1}) < 1e-9);
  CHECK(rates([](int step, const ScheduleOptions&) { return step; })[1] == 35);
}

DEVICE_TEST("Muon's step is near to orthogonal, and the same in a batch of matrices as alone") {
  Dice dice(6);
  for (int attempt = 0; attempt < 12; ++attempt) {
    const int64_t narrow = dice.between(2, 12), wide = 4 * narrow + dice.between(0, 5);
    const bool tall = dice.one_in(2);
    const Shape shape = tall ? Shape{wide, narrow} : Shape{narrow, wide};
    const MuonRule rule{.scale = 1 / std::sqrt(wide), .iterations = 3 + attempt % 3};
    random::seed(attempt);
    const std::vector<Var> gradients{random::normal(shape, 1e3, DType::f32, device),
                                     random::normal(shape, 1e-3, DType::f32, device)};
    const auto step_of_last = [&](size_t first, const MuonRule& used) {
      Parameters all(device);
      Tape tape;
      Var loss = Tensor::zeros({}, DType::f32, device);
      for (size_t i = first; i < 2; ++i)
        loss = loss + sum(all.add(std::to_string(i), Tensor::zeros(shape)) * gradients[i]);
      Optimizer optimizer(all, {.learning_rate = 1, .clip = 0, .parameter_groups = {{"*", used}}});
      tape.backward(loss);
      optimizer.step();
      return all["1"].value().clone();
    };
    const Tensor step = step_of_last(0, rule), upright = tall ? step.transpose(0, 1) : step;
    CHECK(largest_difference(step, step_of_last(1, rule)) < 1e-4);
    const std::vector<double> gram = matmul(upright, upright.transpose(0, 1)).value().to_vector<double>();
    for (int64_t i = 0; i < narrow * narrow; ++i)
      CHECK(std::abs(gram[i] - (i % (narrow + 1) == 0 ? 1 : 0)) < 0.55);

    const Var even = step_of_last(0, {.scale = 2, .even_rows = true});
    const std::vector<double> squares = sum(even * even, 1).value().to_vector<double>();
    CHECK(largest_difference(squares, std::vector(shape[0], 4.0 * static_cast<double>(shape[1]))) < 1e-2);
  }
}

DEVICE_TEST("the sparse rule is RMSProp on the elements that have a gradient") {
  Parameters all(device);
  const Var w = all.add("w", floats({1, 1}, {2, 1}));
  Optimizer optimizer(
      all,
      {.learning_rate = 0.1, .weight_decay = 1, .clip = 0, .parameter_groups = {{"*", SparseRmsRule{0.5}}}});
  for (const float gradient : {2.0F, -4.0F}) {
    Tape tape;
    tape.backward(sum(w * floats({gradient, 0}, {2, 1}, device)));
    optimizer.step();
  }
  // The averages of the squares are 2 and then 9, and their corrections 2 and then 4 / 3.
  CHECK(largest_difference(w.value().to_vector<double>(), {(0.9 - 0.1) * 0.9 + 0.4 / std::sqrt(12), 1}) <
        1e-6);
}

DEVICE_TEST("the sparse rule skips a table's unused rows, and gives what reading all of them would") {
  for (const int64_t width : {6, 64}) {
    // A zero that is added to the whole table makes every row count as used.
    const auto train_tables = [&](bool uses_all) {
      random::seed(2);
      Dice dice(2);
      Parameters all(device, DType::bf16);
      const std::vector<Var> tables{all.add("a", random::normal({64, width})),
                                    all.add("b", random::normal({40000, width}))};
      const Var scale = all.add("scale", random::normal({width}));
      Optimizer optimizer(
          all, {.learning_rate = 0.1, .clip = 0.5, .parameter_groups = {{{"a", "b"}, SparseRmsRule()}}});
      std::vector<double> results;
      for (int step = 0; step < 8; ++step) {
        for (int use = 0; use < 3; ++use) {
          const Var& table = tables[dice.between(0, 1)];
          const Var rows =
              embedding(table, Tensor::from<int>({dice.between(0, 63), dice.between(0, table.dim(0) - 1)}));
          Tape tape;
          const Var loss = sum(
              embedding(table, Tensor::from<int>({dice.between(0, 9), dice.between(10, table.dim(0) - 1)})) *
              scale * rows);
          tape.backward(uses_all ? loss + sum(table) * 0 : loss);
          if (dice.one_in(8)) all.zero_grad();
        }
        optimizer.step();
        results.push_back(optimizer.gradient_norm());
      }
      return std::pair(results, all.flat().master.clone());
    };
    const auto sparse = train_tables(false), dense = train_tables(true);
    CHECK(sparse.first == dense.first);
    CHECK(sum(abs(Var(sparse.second) - dense.second)).item() == 0);
  }
}

DEVICE_TEST("Muon treats blocks of rows as matrices of their own") {
  random::seed(4);
  const Tensor gradient = random::normal({12, 16}, 1, DType::f32, device);
  const auto step_of = [&](const Tensor& part, int64_t rows) {
    Parameters all(device);
    const Var w = all.add("w", Tensor::zeros(part.shape()), Parameters::Kind::linear);
    Optimizer optimizer(all, {.learning_rate = 1,
                              .clip = 0,
                              .muon = true,
                              .parameter_groups = {{.parameters = "w", .muon_rows = rows}}});
    Tape tape;
    tape.backward(sum(w * part));
    optimizer.step();
    return w.value().clone();
  };
  CHECK(largest_difference(step_of(gradient, 4).slice(0, 4, 8), step_of(gradient.slice(0, 4, 8), 0)) < 1e-4);
  CHECK(largest_difference(step_of(gradient, 4), step_of(gradient, 0)) > 0.1);
  CHECK_ERROR(step_of(gradient, 5), "blocks of 5 rows do not divide 'w'");
}

DEVICE_TEST("the weights' average follows them, is a part of the state, and is forgotten once it is used") {
  const auto make = [&] {
    Parameters all(device, DType::bf16);
    all.add("w", Tensor::zeros({3}));
    return Optimizer(
        all, {.learning_rate = 1, .clip = 0, .parameter_groups = {{"*", SgdRule()}}, .keeps_average = true});
  };
  Optimizer first = make(), second = make();
  for (int step = 0; step < 2; ++step) {
    step_with_unit_gradients(first);
    first.update_average(0.25);
  }
  const std::map<std::string, Tensor> state = first.state();
  CHECK(state.at("average/w").to_vector() == std::vector<float>(3, -1.25));
  second.load_state([&](const std::string& name, const Tensor& into) { into.copy_from(state.at(name)); });
  for (int call = 0; call < 2; ++call) second.move_to_average(0.5);
  CHECK(second.parameters()["w"].value().to_vector() == std::vector<float>(3, -0.625));
  CHECK(!second.state().contains("average/w"));
  CHECK_ERROR(Optimizer(first.parameters()).update_average(1), "keeps_average");
}
