// ft::map. If the build has CUDA, nvcc compiles this file.
#include "support.h"

using namespace test;

namespace {

using Inputs = const std::vector<Var>&;

// Each of these works on terms and on Vars alike, so the separate ops are the reference.
constexpr auto kModulate = [](auto x, auto scale, auto shift) { return x * (1 + scale) + shift; };
constexpr auto kSmooth = [](auto a, auto b, auto c) {
  const auto gate = sigmoid(1.7 * a);
  return gate * gate * tanh(b) - log(1 + c * c) / exp(-abs(a)) + sin(a) * cos(c) + sqrt(pow(b, 2) + 1) +
         2 / (3 + gelu(b)) + silu(a) * gelu_erf(c) - log_sigmoid(b) + pow(c * c + 1, 0.3);
};
constexpr auto kPiecewise = [](auto a, auto b, auto c) {
  return where(a > b, relu(c), 0.1 * b) + maximum(a, c) * minimum(b, 0.5) + clamp(a, -1, 1) - relu_squared(c);
};

constexpr auto kReusing = [](auto a, auto b, auto c) {
  const auto first = tanh(a) * b;
  const auto second = first * sigmoid(2 * first);
  return second * tanh(second) + second + c;
};

// The result and the gradients.
std::vector<Tensor> both_passes(const std::function<Var(Inputs)>& f, const std::vector<Tensor>& values,
                                Device device, DType dtype) {
  std::vector<Var> inputs;
  inputs.reserve(values.size());
  for (const Tensor& x : values) inputs.push_back(Var::parameter(x.to(dtype).to(device)));
  Tape tape;
  const Var y = f(inputs);
  tape.backward(y, Tensor::full(y.shape(), 1, dtype, device));
  std::vector<Tensor> results{y.value()};
  for (const Var& x : inputs) results.push_back(x.grad());
  return results;
}

template <class Formula>
void check_formula(const Formula& formula, Device device) {
  const auto fused = [&](Inputs x) { return map(formula, x[0], x[1], x[2]); };
  const auto apart = [&](Inputs x) { return formula(x[0], x[1], x[2]); };
  const auto draw = [](const std::vector<Shape>& shapes, DType dtype) {
    std::vector<Tensor> values;
    values.reserve(shapes.size());
    for (const Shape& shape : shapes) values.push_back(random::normal(shape, 1, dtype));
    return values;
  };
  random::seed(5);
  CHECK_NOTHROW(check_gradients(fused, draw({{2, 3, 4}, {2, 1, 4}, {3, 1}}, DType::f32)));
  for (const std::vector<Shape>& shapes :
       std::vector<std::vector<Shape>>{{{1001}, {1001}, {1001}},
                                       {{5, 300, 64}, {5, 1, 64}, {5, 1, 64}},
                                       {{700, 131}, {700, 1}, {131}},
                                       {{9, 1}, {1, 2000}, {}},
                                       {{3, 5003}, {3, 1}, {3, 5003}},
                                       {{300, 7, 9}, {300, 1, 9}, {7, 1}},
                                       {{40, 30, 29}, {40, 1, 1}, {40, 30, 1}},
                                       {{0, 3}, {3}, {0, 1}}}) {
    for (const DType dtype : {DType::f32, DType::bf16}) {
      INFO(name_of(dtype), " ", detail::join(shapes[0]));
      const std::vector<Tensor> values = draw(shapes, dtype);
      const std::vector<Tensor> found = both_passes(fused, values, device, dtype),
                                exact = both_passes(apart, values, Device::cpu, DType::f64);
      for (size_t i = 0; i < found.size(); ++i) {
        CHECK(largest_difference(found[i], exact[i]) <=
              (dtype == DType::f32 ? 32 : 1) * epsilon_of(dtype) * scale_of(exact[i].to_vector<double>()));
      }
    }
  }
}

}  // namespace

DEVICE_TEST("map gives the values and gradients of the separate ops") {
  check_formula(kModulate, device);
  check_formula(kSmooth, device);
  check_formula(kPiecewise, device);
  check_formula(kReusing, device);
}

DEVICE_TEST("map gives no NaN gradient from a branch that is not taken") {
  const auto root = [](Inputs x) {
    return map([](auto a) { return where(a > 0, sqrt(a), 0) + sqrt(relu(a)); }, x[0]);
  };
  const auto results = both_passes(root, {floats({-1, 0, 4}, {3})}, device, DType::f32);
  CHECK(results[0].to_vector() == std::vector<float>{0, 0, 4});
  CHECK(results[1].to_vector() == std::vector<float>{0, 0, 0.5});
}

DEVICE_TEST("map takes captured numbers, masks and integers, and is one op") {
  const Var x = Var::parameter(floats({1, 2, 3}, {3}, device));
  const double slope = x.value().select(0, 1).item();
  Tape tape;
  const Var y = map([&](auto mask, auto a, auto n) { return where(mask, slope * a, n); }, x < 3, x,
                    Tensor::range(3, device));
  CHECK(y.value().to_vector() == std::vector<float>{2, 4, 2});
  int ops = 0;
  const Observer counter([&](const auto&) { ++ops; });
  tape.backward(y, x.value());
  CHECK(ops == 1);
  CHECK(x.grad().to_vector() == std::vector<float>{2, 4, 0});
}

DEVICE_TEST("map combines conditions, and takes a formula that ignores or just returns an input") {
  const Tensor x = floats({-1, 0.5, 2}, {3}, device);
  const bool flag = x.numel() == 3;
  const auto of = [&](auto formula) { return map(formula, x).value().to_vector(); };
  CHECK(of([](auto a) { return where(a > 0 && a < 1, a, 0); }) == std::vector<float>{0, 0.5, 0});
  CHECK(of([](auto a) { return a < 0 || !(a < 1); }) == std::vector<float>{1, 0, 1});
  CHECK(of([=](auto a) { return where(flag, a, 0) * (flag && a); }) == x.to_vector());
  const auto second = [](Inputs in) { return map([](auto, auto b) { return b; }, in[0], in[1]); };
  const auto results = both_passes(second, {Tensor::zeros({200, 3}), x}, device, DType::f32);
  CHECK(results[0].select(0, 199).to_vector() == x.to_vector());
  CHECK(results[1].to_vector() == std::vector<float>(600, 0));
  CHECK(results[2].to_vector() == std::vector<float>(3, 200));
}

TEST_CASE("map on the CPU computes what small inputs alone decide at their own size") {
  random::seed(6);
  const Tensor large = random::normal({300, 200}), small = random::normal({300, 1});
  const auto sizes_of = [](const std::function<Var()>& run) {
    std::vector<int64_t> sizes;
    const Observer noting([&](const auto& event) { sizes.push_back(event.written[0].numel()); });
    run();
    return sizes;
  };
  const auto gated = [](auto x, auto s) { return x * (1 + tanh(s)) + s; };
  CHECK(sizes_of([&] { return map(gated, large, small); }) == std::vector<int64_t>{300, 60000});
  CHECK(sizes_of([&] { return map(gated, large, large); }) == std::vector<int64_t>{60000});

  const auto check = [&](auto formula, const std::vector<Tensor>& values, auto fused) {
    const auto found = both_passes(fused, values, Device::cpu, DType::f64),
               exact = both_passes(formula, values, Device::cpu, DType::f64);
    for (size_t i = 0; i < found.size(); ++i) CHECK(largest_difference(found[i], exact[i]) < 1e-9);
  };
  check([](Inputs x) { return 0 * x[0] + exp(x[1]); }, {large, small},
        [](Inputs x) { return map([](auto, auto s) { return exp(s); }, x[0], x[1]); });
  // No input can make way for exp(b), so it stays within the formula.
  const auto crowded = [](auto a, auto b, auto c, auto d, auto e, auto f) {
    return a * b * c * d * e * f * exp(b);
  };
  check([&](Inputs x) { return crowded(x[0], x[1], x[2], x[3], x[4], x[5]); },
        {large, small, small, small, small, small},
        [&](Inputs x) { return map(crowded, x[0], x[1], x[2], x[3], x[4], x[5]); });
}

TEST_CASE("map takes tensors, as the API reference shows") {
  const auto modulate = [](auto x, auto scale, auto shift) { return x * (1 + scale) + shift; };
  const ft::Tensor x = ft::random::normal({8, 256, 64}), scale = ft::random::normal({8, 1, 64});
  const ft::Var y = ft::map(modulate, x, scale, ft::Tensor::zeros({64}));
  CHECK(largest_difference(y.value(), (x * (1 + scale)).value()) < 1e-5);
}

TEST_CASE("map names what is wrong with its inputs") {
  const auto add = [](auto a, auto b) { return a + b; };
  const Tensor x = Tensor::zeros({2, 3});
  CHECK_ERROR(map(add, x, Tensor::zeros({2})), "map: shapes [2, 3] and [2] do not broadcast");
  CHECK_ERROR(map(add, x, x.to(DType::bf16)), "got f32 [2, 3] on cpu and bf16 [2, 3] on cpu");
  CHECK_ERROR(map(add, x, Var()), "an undefined tensor");
  CHECK_ERROR(map(add, Tensor::range(2), Tensor::range(2)), "at least one floating input");
}
