#include "support.h"

using namespace test;

namespace {

Parameters two_layers(Device device = Device::cpu, DType dtype = DType::f32) {
  Parameters all(device, dtype);
  for (const char* name : {"first", "second"}) {
    all.add(detail::join(name, ".weight"), random::normal({4, 4}));
    all.add(detail::join(name, ".bias"), random::normal({4}));
  }
  return all;
}

std::vector<float> values_of(const Parameters& all) {
  std::vector<float> values;
  for (const Parameters::Entry& entry : all.entries())
    std::ranges::copy(entry.master.to_vector(), std::back_inserter(values));
  return values;
}

}  // namespace

TEST_CASE("parameters are found by name, and a name or pattern that finds none is an error") {
  const Parameters all = two_layers();
  CHECK((all["second.bias"].shape() == Shape{4} && all.contains("first.weight") && !all.contains("first")));
  CHECK_ERROR(all["third"], "no parameter 'third'; the names are first.weight, first.bias");
  CHECK_ERROR(all.freeze({"first.*", "secnod.*"}), "no parameter matches 'secnod.*'");
  CHECK(all["first.weight"].requires_grad());
  all.freeze({"*.bias", "first.weight"});
  all.unfreeze([](const Parameters::Entry& entry) { return entry.name.starts_with("first"); });
  for (const Parameters::Entry& entry : all.entries()) CHECK(entry.frozen() == (entry.name == "second.bias"));
  CHECK_ERROR(all["second.bias"].grad(), "'second.bias' is frozen");
}

DEVICE_TEST("freezing after training needs a new optimiser, and a frozen weight does not decay") {
  const Parameters all = two_layers(device, DType::bf16);
  const auto step = [&](Optimizer& optimizer) {
    Tape tape;
    tape.backward(sum(linear(all["first.weight"], all["second.weight"], all["second.bias"])));
    optimizer.step();
  };
  AdamW before(all, {.learning_rate = 0.1});
  step(before);
  all.freeze("first.*");
  CHECK_ERROR(before.step(), "make a new optimiser");
  const Tensor frozen = all["first.weight"].value().clone(), training = all["second.weight"].value().clone();
  AdamW after(all, {.learning_rate = 0.1});
  step(after);
  CHECK(largest_difference(all["first.weight"].value(), frozen) == 0);
  CHECK(largest_difference(all["second.weight"].value(), training) > 0.05);
  CHECK(after.state().size() == 5);
  all.freeze();
  CHECK_ERROR(AdamW(all), "every parameter is frozen");
}

TEST_CASE("ops save nothing for the sake of a frozen weight") {
  const Parameters all = two_layers();
  all.freeze();
  const Var &w = all["first.weight"], &b = all["first.bias"],
            source = Var::parameter(random::normal({64, 4}));
  const auto saved_by = [&](const auto& op) {
    const Tape tape;
    op(source + 1);
    return memory::usage(Device::cpu).live_by_role[Role::saved];
  };
  CHECK(saved_by([&](const Var& x) { return matmul(linear(x, w, b), w) * b / b; }) == 0);
  CHECK(saved_by([&](const Var& x) { return gelu_mlp(x, w, b, w, b); }) ==
        source.value().bytes());  // GELU's input

  // Each input in turn is the only one that needs a gradient.
  const std::vector inputs{random::normal({3, 4}), random::normal({4, 4}), random::normal({4}),
                           random::normal({4, 4})};
  for (size_t trains = 0; trains < inputs.size(); ++trains) {
    const auto layers = [&](const std::vector<Var>& given) {
      std::vector<Var> x;
      x.reserve(inputs.size());
      for (const Tensor& input : inputs) x.push_back(x.size() == trains ? given[0] : input.to(DType::f64));
      return gelu_mlp(x[0], x[1], x[2], x[3], {}) + linear(x[0], x[1], x[2]) + matmul(x[0], x[3]) +
             x[0] * x[2] / exp(x[2]);
    };
    CHECK_NOTHROW(check_gradients(layers, {inputs[trains]}));
  }
}

DEVICE_TEST("a clone has the same values in memory of its own") {
  const Parameters all = two_layers(device, DType::bf16);
  all.freeze("first.bias");
  const Parameters copy = all.clone();
  CHECK((values_of(copy) == values_of(all) && copy.entry("first.bias").frozen() &&
         !copy.entry("second.bias").frozen()));
  copy.assign("second.bias", Tensor::zeros({4}));
  CHECK(values_of(copy) != values_of(all));
  copy.copy_from(all);
  CHECK(largest_difference(copy["second.bias"].value(), all["second.bias"].value()) == 0);
}

DEVICE_TEST("library: a load is strict, names every difference, and then changes nothing") {
  const TempFolder folder;
  const std::string path = folder / "weights.safetensors";
  const Parameters saved = two_layers(device, DType::bf16), loaded = two_layers(device, DType::bf16);
  saved.save(path);
  Safetensors changed = read_safetensors(path);
  changed.tensors.erase("second.weight");
  changed.tensors.erase("second.bias");
  changed.tensors["first.bias"] = changed.tensors["third"] = Tensor::zeros({5});
  write_safetensors(folder / "changed.safetensors", changed);

  const std::vector<float> before = values_of(loaded);
  CHECK_ERROR(loaded.load(folder / "changed.safetensors"),
              "it has no 'second.weight', 'second.bias'; it has 'first.bias' as [5] instead of [4]; the "
              "model has no place for 'third'");
  CHECK(values_of(loaded) == before);
  loaded.load(path);
  CHECK(values_of(loaded) == values_of(saved));
  CHECK(largest_difference(loaded["first.weight"].value(), saved["first.weight"].value()) == 0);
}

TEST_CASE(
    "library: a Var follows its parameter into the optimiser's buffers, and a Tensor that was taken before "
    "does not") {
  const Parameters all = two_layers();
  const Var var = all["first.bias"];
  const Tensor taken = var.value().slice(0, 0, 4);
  const AdamW optimizer(all);
  all.assign("first.bias", Tensor::zeros({4}));
  CHECK((var.value().to_vector() == std::vector<float>(4) && taken.to_vector() != std::vector<float>(4)));
}
