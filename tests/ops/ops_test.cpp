// The values, errors and limits of single ops. every_op_test.cpp checks their gradients and parity.
#include <numeric>

#include "support.h"

using namespace test;

namespace {

void check_values(const Var& y, const std::vector<double>& expected) {
  CHECK(largest_difference(y.value().to_vector<double>(), expected) < 1e-5);
}

}  // namespace

// The f64 results that other tests trust come from the same kernel.
TEST_CASE("the CPU's matrix product equals three loops, on random sizes, orders and thread counts") {
  const int threads = thread_count();
  Dice dice(8);
  for (int trial = 0; trial < 60; ++trial) {
    std::array sizes{dice.between(1, 40), dice.between(1, 70), dice.between(1, 70)};
    for (int more = 0; more < 2; ++more)
      sizes[dice.between(0, 2)] = dice.between(1, trial % 4 == 0 ? 900 : 200);
    const int64_t m = sizes[0], n = sizes[1], k = sizes[2];
    const DType dtype = dice.pick({DType::f32, DType::f64});
    const auto draw = [&](int64_t rows, int64_t columns) {  // small integers, whose sums are exact
      if (dice.one_in(2))
        return random::integers({columns, rows + 1}, 7).to(dtype).transpose(0, 1).slice(0, 1, rows + 1);
      return random::integers({rows, columns + 1}, 7).to(dtype).slice(1, 1, columns + 1);
    };
    const Tensor x = draw(m, k), w = draw(n, k), bias = draw(1, n).select(0, 0), residual = draw(m, n);
    set_thread_count(dice.between(1, 6));
    INFO(m, " x ", k, " x ", n, " on ", thread_count());
    const auto xs = x.to_vector<double>(), ws = w.to_vector<double>();
    auto expected = (Var(residual) + bias).value().to_vector<double>();
    for (int64_t at = 0; at < m * n; ++at)
      expected[at] = std::inner_product(&xs[at / n * k], &xs[at / n * k] + k, &ws[at % n * k], expected[at]);
    CHECK(largest_difference(linear(x, w, bias, residual).value().to_vector<double>(), expected) == 0);
    const Var small = (Var(x) - 3) / 16;
    const Tensor down = draw(3, n);
    CHECK(largest_difference(gelu_mlp(small, w, {}, down, {}).value().to_vector<double>(),
                             linear(gelu(linear(small, w)), down).value().to_vector<double>()) <
          1e-6 * double(n * k));
  }
  set_thread_count(threads);
}

DEVICE_TEST("ops give values worked by hand") {
  const Var x = floats({1, 2, 3, -1, 0, 4}, {2, 3}, device);
  const Var w = floats({1, 0, 2}, {3}, device);
  check_values(x * w - x / 2, {0.5, -1, 4.5, -0.5, 0, 6});
  check_values(sum(x, 0), {0, 2, 7});
  check_values(mean(x, 1), {2, 1});
  check_values(matmul(x, transpose(x, 0, 1)), {14, 11, 11, 17});
  check_values(linear(w, x, slice(w, 0, 1, 3)), {7, 9});
  check_values(relu(x), {1, 2, 3, 0, 0, 4});
  check_values(gelu(w), {0.841192, 0, 1.954598});
  check_values(gelu_erf(w), {0.841345, 0, 1.954500});
  check_values(swiglu(reshape(x, {6})), {-0.731059, 0, 11.430890});
  check_values(rotate(reshape(x, {1, 1, 3, 2}),
                      rotary_table(Tensor::full({1}, 1, DType::i32, device), 2, 1e4, DType::f32), 1),
               {-1.142640, 1.922076, 3, -1, 0, 4});
  check_values(silu(w), {0.731059, 0, 1.761594});
  check_values(tanh(w), {0.761594, 0, 0.964028});
  check_values(sqrt(log(exp(w))), {1, 0, 1.414214});
  check_values(softmax(x, {.upper = 0}), {1, 0, 0, 0.268941, 0.731059, 0});
  check_values(softmax(x * 1e30, {.lower = 2}), {0, 0, 1, 0, 0, 0});
  check_values(stack({Tensor::range(2, device), Tensor::range(2, device)}, 1), {0, 0, 1, 1});
  check_values(softmax(x, -1), softmax(x).value().to_vector<double>());
  check_values(softmax(x, {1}),
               {0, 0.268941, 0.731059, 0, 0, 1});  // Braces make a Band, as they always have.
  check_values(layer_norm(w, w + 1, w, 0), {1, -1.224745, 5.674235});
  check_values(rms_norm(w, w, 0), {0.774597, 0, 3.098387});
  check_values(embedding(x, Tensor::from<int32_t>({1, 1, 0}, {3})), {-1, 0, 4, -1, 0, 4, 1, 2, 3});
  check_values(mean_squared_error(w, w * 2), {5.0 / 3});
  check_values(cross_entropy(x, Tensor::from<int32_t>({2, 0}, {2})), {(0.407606 + 5.024745) / 2});
  check_values(cross_entropy(x, Tensor::from<int32_t>({-1, 0}, {2}), 2), {1.313262});
  check_values(cross_entropy(x, Tensor::from<int32_t>({-1, -1}, {2})), {0});
}

DEVICE_TEST("arithmetic on i32 is exact, rounds quotients down and wraps around") {
  const Tensor a = Tensor::from<int>({7, -7, 16777217, INT32_MAX}, {4}, device),
               b = Tensor::from<int>({2, 2, -1, 1}, {4}, device);
  const auto values = [](const Var& x) {
    return x.dtype() == DType::i32 ? x.value().to_vector<int>() : std::vector<int>();
  };
  CHECK(values(a + b) == std::vector{9, -5, 16777216, INT32_MIN});
  CHECK(values(a * b - 1) == std::vector{13, -15, -16777218, INT32_MAX - 1});
  CHECK(values(1 - a) == std::vector{-6, 8, -16777216, 1 - INT32_MAX});
  CHECK(values(a / b) == std::vector{3, -4, -16777217, INT32_MAX});
  CHECK(values(a % 4) == std::vector{3, 1, 1, 3});
  CHECK(values(maximum(a, 0)) == std::vector{7, 0, 16777217, INT32_MAX});
  CHECK(values(sum(a > 0)) == std::vector{3});
  CHECK_ERROR(values(a / (b - 1)), "an i32 tensor was divided by 0");
  CHECK(values(b - INT32_MIN) == std::vector{INT32_MIN + 2, INT32_MIN + 2, INT32_MAX, INT32_MIN + 1});
  CHECK(values(Tensor::full({1}, INT32_MIN, DType::i32, device) / -1) == std::vector{INT32_MIN});
  CHECK((a + 0).value().raw() != a.raw());
  CHECK_ERROR(a / 64.0, "is rounded down, but the number is floating");
  CHECK_ERROR(a.windows(0, 2).copy_from(Tensor::zeros({}, DType::i32, device)), "cannot write to windows");
  CHECK_ERROR(a * 0.5, "multiply: 0.5 is no value of dtype i32");
  CHECK_ERROR(a + a.to(DType::f32), "expected one dtype and device");
  CHECK_ERROR(a.to(DType::f32) % 2, "remainder: expected i32 tensors");
}

// nvcc does not compile this file.
GPU_TEST("map says when a formula was not compiled for the GPU") {
  CHECK_ERROR(ft::map([](auto x) { return x * x; }, Tensor::zeros({2}, DType::f32, Device::cuda)),
              "nvcc did not compile this formula");
}

DEVICE_TEST("dropout drops its share, keeps the mean, and differs from call to call") {
  random::seed(4);
  const Var ones = Tensor::full({100'000}, 1, DType::f32, device);
  const std::vector<float> y = dropout(ones, 0.2).value().to_vector();
  CHECK(std::abs(std::count(y.begin(), y.end(), 0.F) - 20'000) < 500);
  CHECK(*std::max_element(y.begin(), y.end()) == doctest::Approx(1.25));
  CHECK(y != dropout(ones, 0.2).value().to_vector());
}

DEVICE_TEST("an index out of range is an error that names it") {
  const Var table = Tensor::zeros({4, 3}, DType::f32, device);
  CHECK_ERROR(embedding(table, Tensor::from<int32_t>({0, 4}, {2})).value().to_vector(),
              "embedding: id 4 is outside [0, 4)");
  CHECK_ERROR(cross_entropy(table, Tensor::from<int32_t>({0, 1, 9, 2}, {4})).item(),
              "target 9 is outside [0, 3)");
  const Tensor index = Tensor::from<int32_t>({0, -1}, {2});
  CHECK_ERROR(gather(table, 0, index.reshape({2, 1})).value().to_vector(),
              "gather: index -1 is outside [0, 4)");
  CHECK_ERROR(index_select(table, 1, index).value().to_vector(), "index_select: index -1 is outside [0, 3)");
  CHECK_ERROR(index_add(table, 0, index, slice(table, 0, 0, 2)).value().to_vector(),
              "index_add: index -1 is outside [0, 4)");
  CHECK(sum(table).item() == 0);
}

TEST_CASE("ops name what they expected and what they got") {
  const Var x = Tensor::zeros({2, 3});
  CHECK_ERROR(x + Tensor::zeros({4}), "add: shapes [2, 3] and [4] do not broadcast");
  CHECK_ERROR(x * x.value().to(DType::f64), "got f32 [2, 3] on cpu and f64 [2, 3] on cpu");
  CHECK_ERROR(gelu(Tensor::zeros({1}, DType::i32)), "gelu: expected a floating tensor");
  CHECK_ERROR(matmul(x, x), "got [2, 3] and [2, 3]");
  CHECK_ERROR(linear(x, x, x), "the bias is [2, 3]");
  CHECK_ERROR(layer_norm(x, Tensor::zeros({2})), "the weight is [2]");
  CHECK_ERROR(dropout(x, 1), "must be in [0, 1)");
  CHECK_ERROR(concat({x, Tensor::zeros({3, 2})}, 0), "differ outside dimension 0");
  CHECK_ERROR(cross_entropy(x, x.value()), "i32 targets");
  CHECK_ERROR(gather(x, 0, random::integers({1, 4}, 2)), "is larger than x, [2, 3], in dimension 1");
  CHECK_ERROR(index_select(x, 0, x.value()), "i32 indices of rank 1");
  CHECK_ERROR(index_add(x, 0, random::integers({3}, 2), x), "the source is [2, 3], but must be [3, 3]");
  CHECK_ERROR(topk(x, 4, 1), "cannot take 4 from dimension 1 of [2, 3]");
  CHECK_ERROR(argmax(Tensor::zeros({2, 0}), 1), "argmax: dimension 1 of [2, 0] is empty");
  CHECK_ERROR(random::integers({2}, 2) < 0.5, "0.5 is no value of dtype i32");
  CHECK_ERROR(x < random::integers({3}, 2), "expected one dtype and device");
  CHECK_ERROR(where(x.value(), x, x), "expected a bool condition");
  CHECK_ERROR(squeeze(x, 0), "does not have size 1");
  CHECK_ERROR(split(x, {1, 1}, 1), "the sizes add up to 2");
  CHECK_ERROR(stack({x, Tensor::zeros({3, 2})}, 0), "stack: shapes");
  CHECK_ERROR(pad(x, 0, -1, 0), "pad: the amounts cannot be negative");
  CHECK_ERROR(sort(x > 0, 0), "sort: expected a floating or i32 tensor");
  CHECK_ERROR(causal_conv(x, x), "expected x [B, T, C] and a weight [C, K], got [2, 3] and [2, 3]");
  CHECK_ERROR(clamp(x, 1, 0), "low <= high");
}

DEVICE_TEST("the head and the loss in chunks give what they give whole, without the whole logits") {
  const int64_t rows = device == Device::cuda ? 6000 : 700, classes = 50304;
  random::seed(1);
  const Var x = Var::parameter(random::normal({rows, 8}, 1, DType::f32, device));
  const Var weight = Var::parameter(random::normal({classes, 8}, 0.5, DType::f32, device));
  const Tensor targets = random::integers({rows}, 50257);
  targets.slice(0, 5, 300).fill(-1);
  const auto results = [&](bool chunked) {
    x.zero_grad(), weight.zero_grad();
    memory::reset_peak(device);
    Tape tape;
    const Var loss = chunked ? linear_cross_entropy(x, weight, targets, 50257)
                             : cross_entropy(linear(x, weight), targets, 50257);
    tape.backward(loss * 3);
    CHECK((memory::usage(device).peak < rows * classes * sizeof(float)) == chunked);
    return std::array{loss.value(), x.grad().clone(), weight.grad().clone()};
  };
  const auto whole = results(false), chunked = results(true);
  for (int i = 0; i < 3; ++i) CHECK(largest_difference(whole[i], chunked[i]) < (i == 0 ? 1e-5 : 1e-7));
  memory::release_cache(device);
}

GPU_TEST("large: logits past 2^31 elements") {
  const int64_t rows = 42 * 1024, classes = 50304;
  const Var x = Var::parameter(Tensor::full({rows, 8}, 1, DType::bf16, Device::cuda));
  const Tensor weight = Tensor::zeros({classes, 8}, DType::bf16, Device::cuda);
  weight.select(0, 7).fill(0.25);
  Tape tape;
  const Var loss = cross_entropy(linear(x, weight), Tensor::full({rows}, 7, DType::i32));
  tape.backward(loss);
  CHECK(loss.item() == doctest::Approx(std::log(classes - 1 + std::exp(2)) - 2));
  CHECK(x.grad().select(0, rows - 1).select(0, 0).item() * rows == doctest::Approx(-0.25).epsilon(0.01));
}

DEVICE_TEST("the product of a few rows agrees with f64, for any sizes and any dtype") {
  Dice dice(2);
  for (int round = 0; round < 120; ++round) {
    const DType dtype = std::array{DType::f32, DType::bf16, DType::f16}[round % 3];
    // The GPU's kernel takes only weights whose rows are dense and start on 16 bytes.
    const int64_t offset = round % 4 == 0 ? 1 : 0, m = dice.between(1, 33), n = dice.between(1, 150);
    const int64_t k = offset == 1 ? dice.between(1, 300) : 8 * dice.between(1, 300);
    const auto values = [&](const Shape& shape) { return random::normal(shape, 1, dtype, device); };
    const Tensor x = values({m, k}), weight = values({n, k + 3 * offset}).slice(1, offset, k + offset),
                 bias = values({n}), residual = values({m, n});
    const auto wide = [](const Tensor& t) { return t.to(Device::cpu).to(DType::f64); };
    const Tensor exact = linear(wide(x), wide(weight), wide(bias), wide(residual)).value();
    const double allowed = (dtype == DType::f32 ? 8 : 1) * epsilon_of(dtype) * 6 * std::sqrt(k + 2);
    CHECK(largest_difference(linear(x, weight, bias, residual).value(), exact) < allowed);
  }
}
