// Programs that once got a wrong gradient with no word. Each now gets the right one, or an error.
#include <thread>

#include "flashtape/ops/attention/problem.h"
#include "support.h"

using namespace test;

TEST_CASE("library: NoGrad records and saves nothing, and a Tape within it does") {
  const Var w = Var::parameter(Tensor::full({100}, 2));
  Tape tape;
  Var constant;
  {
    const NoGrad no_grad;
    constant = exp(w * 0) * 3;
    CHECK((!constant.requires_grad() && memory::usage(Device::cpu).live_by_role[Role::saved] == 0));
    const Tape inner;
    CHECK((w * w).requires_grad());
  }
  tape.backward(sum(w * constant));
  CHECK(w.grad().to_vector() == std::vector<float>(100, 3));
}

TEST_CASE("library: after a backward that runs out of memory, the step can be tried again") {
  const Var early = Var::parameter(Tensor::full({}, 2)), late = Var::parameter(Tensor::full({}, 3));
  const auto step = [&](int64_t workspace) {
    Tape tape;
    const Var x = record("hungry", {early}, early.value(), {}, [workspace](Backward& pass) {
      Tensor::empty({workspace});
      pass.add_grad(0, pass.output_grad());
    });
    tape.backward(x * late);
  };
  CHECK_THROWS_AS(step(int64_t{1} << 50), OutOfMemory);
  step(1);
  CHECK((early.grad().item() == 3 && late.grad().item() == 2));
}

DEVICE_TEST("library: a new random step between dropout and backward changes no gradient") {
  const auto gradients = [&](bool moves_on) {
    random::seed(1);
    const Var x = Var::parameter(random::normal({1, 32, 2, 8}, 1, DType::f32, device));
    const AttentionOptions options{.dropout = 0.5};
    const AttentionState state = attention_forward(x.value(), x.value(), x.value(), options);
    Tape tape;
    const Var dropped = checkpoint([](const Var& in) { return dropout(in, 0.5); }, dropout(x, 0.5));
    const Var loss = sum(attention(dropped, x, x, options) * x);
    if (moves_on) random::start_step(7);
    tape.backward(loss);
    const Tensor dv = attention_backward(x.value(), x.value(), x.value(), state, x.value(), options).dv;
    CHECK(random::state().step == (moves_on ? 7 : 0));
    return concat({x.grad(), dv}, 0).value().to_vector();
  };
  CHECK(gradients(true) == gradients(false));
}

TEST_CASE("library: a captured tensor that changes before a recomputation is an error") {
  const Var x = Var::parameter(Tensor::full({4}, 1));
  for (const Var& captured : {Var::parameter(Tensor::full({4}, 2)), Var(Tensor::full({4}, 2))}) {
    for (const bool as_checkpoint : {true, false}) {
      const auto shift = [&](const Var& in) { return in + captured; };
      Tape tape;
      const Var loss = sum(exp(as_checkpoint ? checkpoint(shift, x) : rebuildable(shift, x)));
      captured.value().fill(5);
      CHECK_ERROR(tape.backward(loss), "changed in place between forward and backward");
    }
  }
}

TEST_CASE("library: a second result that leaves a checkpoint is an error on the tape, but can be read") {
  const Var w = Var::parameter(Tensor::full({}, 3));
  Var second;
  Tape tape;
  const Var first = checkpoint([&](const Var& x) { return second = x * x, x * 2; }, w);
  CHECK_ERROR(first + second, "left a checkpoint by another way than as its result");
  CHECK(second.item() == 9);
  tape.backward(first + second.value());
  CHECK(w.grad().item() == 2);
}

TEST_CASE("library: a tape or an observer can end on another thread") {
  const Var w = Var::parameter(Tensor::full({}, 3));
  int events = 0;
  Tape outer;
  auto inner = std::make_unique<Tape>();
  auto observer = std::make_unique<Observer>([&](const OpEvent&) { ++events; });
  exp(w * w);
  std::thread([&] { inner.reset(), observer.reset(); }).join();
  CHECK(memory::usage(Device::cpu).live_by_role[Role::saved] == 0);
  outer.backward(w * w);
  CHECK((w.grad().item() == 6 && events == 2));
}

TEST_CASE("library: a dry run changes no real tensor") {
  const TempFolder folder;
  random::seed(1);
  const Gpt model({.layers = 1, .width = 16, .context = 8}, Device::cpu, DType::bf16);
  Gpt(model.config()).parameters().save(folder / "other.safetensors");
  const Batch batch{random::integers({2, 8}, 65), random::integers({2, 8}, 65)};
  const Gpt twin = model.clone();
  Tape tape;
  const Var loss = model.loss(batch.inputs, batch.targets);
  {
    const memory::DryRun dry_run;
    model.parameters().load(folder / "other.safetensors");
    model.parameters().freeze("tokens.*");
    AdamW optimizer(model.parameters());
    train_step(model, optimizer, named(batch));
  }
  tape.backward(loss);
  AdamW optimizer(model.parameters()), twins(twin.parameters());
  optimizer.step();
  train_step(twin, twins, named(batch));
  CHECK(model.parameters().flat().master.to_vector() == twin.parameters().flat().master.to_vector());
}

// A dry run stands in for a Hopper GPU where there is none.
TEST_CASE("library: attention's backend follows whether a bias's gradient will be asked for" *
          doctest::skip(cuda_available() && detail::gpu::properties().capability != 90)) {
  const memory::DryRun dry_run;
  const Tensor q = Tensor::empty({1, 64, 2, 64}, DType::bf16, Device::cuda);
  const Var bias = Var::parameter(Tensor::empty({64, 64}, DType::bf16, Device::cuda));
  const auto backend_of_a_call = [&](const AttentionOptions& options) {
    return detail::make_problem(q, q, q, options).backend;
  };
  CHECK(backend_of_a_call({.bias = bias}) == Backend::flash3);
  CHECK(choose_backend(q, q, q, {.bias = bias}) ==
        Backend::flash2);  // Programs ask this before they make their tape.
  CHECK_NOTHROW(attention(q, q, q, {.bias = bias, .backend = Backend::flash3}));

  std::vector<Backend> chosen;
  const auto attend = [&](const Var& x) {
    const AttentionOptions options{.bias = bias * 2};
    chosen.push_back(backend_of_a_call(options));
    return attention(x, x, x, options);
  };
  Tape tape;
  tape.backward(sum(exp(rebuildable(attend, checkpoint(attend, q)))));
  CHECK(chosen == std::vector(4, Backend::flash2));
}
