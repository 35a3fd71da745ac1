#include "support.h"

using namespace test;

namespace {

size_t saved_bytes() { return memory::usage(Device::cpu).live_by_role[Role::saved]; }
Var scalar(double value) { return Var::parameter(Tensor::full({}, value)); }

}  // namespace

TEST_CASE("gradients add up over uses and over tapes, until zero_grad") {
  const Var w = scalar(3);
  for (const double expected : {7, 14}) {
    Tape tape;
    tape.backward(w * w + w);
    CHECK(w.grad().item() == expected);
  }
  w.zero_grad();
  CHECK(w.grad().item() == 0);
}

TEST_CASE("random programs with shared values pass the gradient check") {
  for (unsigned seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    const auto program = [seed](std::vector<Var> values) {
      Dice dice(seed);
      for (int step = 0; step < 12; ++step) {
        const Var a = values[dice.between(0, std::ssize(values) - 1)];
        const Var b = values[dice.between(std::ssize(values) - 2, std::ssize(values) - 1)];
        switch (dice.between(0, 8)) {
          case 0: values.push_back(tanh(a) * b); break;
          case 1: values.push_back(transpose(b, 0, 1)); break;
          case 2: values.push_back(matmul(a, b, 0.2)); break;
          case 3: values.push_back(concat({slice(a, 0, 1, 3), slice(b, 0, 0, 1)}, 0)); break;
          case 4: values.push_back(b + rms_norm(a, sum(b, 0), 0.1)); break;
          case 5:
            values.push_back(checkpoint([a](const Var& x) { return checkpoint(sigmoid, x * a); }, b));
            break;
          case 6:
            values.push_back(rebuildable([](const Var& x, const Var& y) { return x - y; }, a, b));
            break;
          default: values.push_back(a + b);
        }
      }
      return values.back() + values[5];
    };
    random::seed(seed);
    CHECK_NOTHROW(check_gradients(program, {random::normal({3, 3}), random::normal({3, 3})}, 1e-5));
  }
}

TEST_CASE("the gradient check catches a wrong derivative") {
  const auto wrong = [](const std::vector<Var>& x) {
    return record("twice", {x[0]}, (Var(x[0].value()) * 2).value(), {},
                  [](Backward& pass) { pass.add_grad(0, pass.output_grad()); });
  };
  CHECK_ERROR(check_gradients(wrong, {floats({1, 2}, {2})}), "element 0 of input 0");
}

TEST_CASE("the gradient check catches a derivative that takes its gradient to be dense") {
  const auto copy = [](bool careful) {
    return [careful](const std::vector<Var>& x) {
      return record("copy", {x[0]}, x[0].value().clone(), {}, [careful](Backward& pass) {
        const Tensor dy = careful ? pass.output_grad().contiguous() : pass.output_grad();
        const Tensor dx = Tensor::like(dy);
        std::copy_n(dy.data<double>(), dy.numel(), dx.mutable_data<double>());
        pass.add_grad(0, dx);
      });
    };
  };
  for (const Shape& shape : {Shape{3}, Shape{2, 3, 2}}) {
    CHECK_NOTHROW(check_gradients(copy(true), {random::normal(shape)}));
    CHECK_ERROR(check_gradients(copy(false), {random::normal(shape)}), "gradient is strided");
  }
}

TEST_CASE("a storage saved twice counts once, and is freed as soon as its node has run") {
  const Var w = Var::parameter(Tensor::zeros({1000}));
  size_t while_running = 1;
  Tape tape;
  const Var first =
      record("probe", {w}, Tensor::zeros({1000}), {}, [&](Backward&) { while_running = saved_bytes(); });
  const Var loss = sum(first * first);
  CHECK(saved_bytes() == 4000);
  tape.backward(loss);
  CHECK(while_running == 0);
}

TEST_CASE("with no tape, or no parameter, nothing is saved") {
  const Var w = scalar(1);
  CHECK_FALSE(exp(w).requires_grad());
  const Tape tape;
  CHECK_FALSE(exp(w.value()).requires_grad());
  CHECK(saved_bytes() == 0);
}

TEST_CASE("an output that nothing used gets a gradient of zeros") {
  const Var w = scalar(1);
  Tape tape;
  const auto outputs = record_many("twins", {w}, {w.value(), w.value()}, {}, [](Backward& pass) {
    pass.add_grad(0, pass.output_grad(0));
    pass.add_grad(0, pass.output_grad(1));
  });
  tape.backward(outputs[1] * 5);
  CHECK(w.grad().item() == 5);
}

TEST_CASE("misuse of a tape throws") {
  const Var w = scalar(2);
  Var stale;
  {
    Tape tape;
    stale = w * w;
    tape.backward(stale);
    CHECK_ERROR(tape.backward(stale), "already run");
  }
  Tape tape;
  CHECK_ERROR(stale + w, "another tape");
  CHECK_ERROR(tape.backward(broadcast_to(w, {2})), "one element");
  CHECK_ERROR(tape.backward(w.value()), "depends on no parameter");
  const Var y = w * w;
  w.value().fill(5);
  CHECK_ERROR(tape.backward(y), "multiply: the saved tensor 'a' was changed in place");
}

TEST_CASE("a checkpoint saves its input, and a rebuildable result is made again only once") {
  const Var w = Var::parameter(Tensor::full({1000}, 0.5));
  int calls = 0;
  const auto f = [&](const Var& x) { return ++calls, exp(tanh(x)); };
  {
    Tape tape;
    const Var loss = sum(checkpoint(f, w + 1));
    CHECK(saved_bytes() == 4000);
    tape.backward(loss);
  }
  Tape tape;
  Var y = rebuildable(f, w + 1);
  const Var loss = sum(y * y) + sum(exp(slice(y, 0, 5, 9)));
  CHECK(saved_bytes() == 8000);  // what tanh and exp saved, and not y
  tape.backward(loss);
  CHECK((calls == 4 && saved_bytes() == 0));
}

TEST_CASE("the hook sees each parameter once, when its gradient is whole, also through a checkpoint") {
  const Var tied = scalar(2), inner = scalar(3);
  Tape tape;
  std::vector<double> seen;
  tape.on_gradient([&](const Var& parameter) { seen.push_back(parameter.grad().item()); });
  tape.backward(checkpoint([&](const Var& x) { return x * inner * tied; }, tied * 5) * inner);
  CHECK(seen == std::vector<double>{120, 180});
}

TEST_CASE("a tape prints its ops and what they keep, and a NaN check names the op") {
  Parameters parameters;
  const Var w = parameters.add("a \"w\"", Tensor::full({256}, -1));
  Tape tape;
  const Scope scope("layer");
  const Var y = w * 2;
  const Var root = sqrt(relu(y * y - 4));
  const std::string text = (std::ostringstream() << tape).str();
  CHECK(text.find("saves a [256] 1.0 KiB, b [256]\n") != std::string::npos);
  CHECK(text.ends_with("5 ops, which keep 3.0 KiB for backward\n"));
  CHECK(tape.graphviz().find(R"(label="a \"w\"")") != std::string::npos);
  const NanCheck check;
  CHECK_ERROR(log(w.value()),
              "from log in layer, in a result of f32 [256] on cpu; its inputs were all finite");
  CHECK_ERROR(tape.backward(root, Tensor::zeros({256})), "from the derivative of sqrt");
}

TEST_CASE("a chain of a million ops needs no stack") {
  const Var w = scalar(0);
  Tape tape;
  Var x = w;
  for (int i = 0; i < 1'000'000; ++i) x = x + 1;
  tape.backward(x);
  CHECK(x.item() == 1e6);
  CHECK(w.grad().item() == 1);
}

DEVICE_TEST("flattening parameters keeps their values and gradients, and puts matrices first") {
  Parameters parameters(device, DType::bf16);
  const Var bias = parameters.add("bias", floats({1.001F, 2}, {2}));
  const Var weight = parameters.add("weight", floats({3, 4}, {1, 2}));
  CHECK_ERROR(parameters.add("bias", bias.value()), "added twice");
  {
    Tape tape;
    tape.backward(sum(bias * weight));
  }
  const Parameters::Flat& flat = parameters.flat();
  CHECK(flat.master.select(0, 0).item() == 3);
  CHECK(flat.master.select(0, Parameters::kAlignment).item() == 1.001F);
  CHECK(bias.value().to_vector() == std::vector<float>{1, 2});
  CHECK(bias.grad().to_vector() == std::vector<float>{3, 4});
  CHECK((bias.grad().storage() == flat.grad.storage() && bias.grad().dtype() == DType::f32));
  CHECK_ERROR(parameters.add("late", bias.value()), "after the optimiser");
}
