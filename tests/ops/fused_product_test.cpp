// The ops that Hopper's product fuses, against the ops that they are made of; and FP8.
#include "flashtape/ops/matmul/fp8_kernels.h"
#include "flashtape/ops/matmul/mlp_kernels.h"
#include "support.h"

using namespace test;

namespace {

using Inputs = const std::vector<Var>&;
using Function = std::function<Var(Inputs)>;

struct Place {
  Device device;
  DType dtype;
};

constexpr Place kExact{Device::cpu, DType::f64}, kOnGpu{Device::cuda, DType::bf16};

Tensor draw_bf16(const Shape& shape, double deviation = 1) {
  return random::normal(shape, deviation, DType::bf16);
}

// The result, and then each input's gradient.
std::vector<Tensor> results_of(const Function& function, const std::vector<Tensor>& values, Place place) {
  std::vector<Var> inputs;
  inputs.reserve(values.size());
  for (const Tensor& x : values) inputs.push_back(Var::parameter(x.to(place.dtype).to(place.device)));
  Tape tape;
  const Var y = function(inputs);
  random::seed(17);
  tape.backward(y, draw_bf16(y.shape()).to(y.dtype()).to(place.device));
  std::vector<Tensor> results{y.value()};
  for (const Var& input : inputs) results.push_back(input.grad());
  return results;
}

// The accuracy rule of attention_check.h.
void check_against_unfused(const Function& fused, const Function& unfused,
                           const std::vector<Tensor>& values) {
  const auto exact = results_of(unfused, values, kExact), plain = results_of(unfused, values, kOnGpu),
             found = results_of(fused, values, kOnGpu);
  for (size_t i = 0; i < found.size(); ++i) {
    const double floor =
        epsilon_of(found[i].numel() == 1 ? DType::f16 : DType::bf16) * scale_of(exact[i].to_vector<double>());
    CAPTURE(i);
    CHECK(largest_difference(found[i], exact[i]) <=
          (i == 0 ? 2 : 3) * largest_difference(plain[i], exact[i]) + floor);
  }
  std::vector<Var> constants;
  constants.reserve(values.size());
  for (const Tensor& x : values) constants.emplace_back(x.to(Device::cuda));
  set_deterministic(true);
  CHECK(largest_difference(fused(constants).value(), results_of(fused, values, kOnGpu)[0]) == 0);
  set_deterministic(false);
}

struct MlpForm {
  decltype(&gelu_mlp) fused;
  Var (*activation)(const Var&);
  int parts;
};

const std::array kMlpForms{MlpForm{gelu_mlp, gelu, 1}, MlpForm{relu_squared_mlp, relu_squared, 1},
                           MlpForm{swiglu_mlp, swiglu, 2}, MlpForm{geglu_mlp, geglu, 2}};

std::vector<Tensor> mlp_inputs(const MlpForm& form, int64_t rows, int64_t width, int64_t hidden) {
  return {draw_bf16({rows, width}), draw_bf16({form.parts * hidden, width}, 1 / std::sqrt(width)),
          draw_bf16({form.parts * hidden}), draw_bf16({width, hidden}, 1 / std::sqrt(hidden)),
          draw_bf16({width})};
}

Function fused_form(const MlpForm& form) {
  return [&form](Inputs x) { return form.fused(x[0], x[1], x[2], x[3], x[4], x[0]); };
}

Tensor table_for(const Var& x, int64_t head_size) {
  return rotary_table(Tensor::range(x.dim(1), x.device()), head_size, 1e4, x.dtype());
}

Tensor targets_with_gaps(int64_t rows, int classes) {
  std::vector<int32_t> targets = random::integers({rows}, classes).to_vector<int32_t>();
  for (size_t i = 3; i < targets.size(); i += 11) targets[i] = -1;
  return Tensor::from(targets);
}

Function in_fp8(const Function& function) {
  return [function](Inputs x) {
    const Fp8Products fp8(0);
    return function(x);
  };
}

double relative_error(const Tensor& found, const Tensor& expected) {
  const auto norm = [](const Var& x) { return std::sqrt(sum(x * x).item()); };
  const Var wanted = expected.to(Device::cpu).to(DType::f64);
  return norm(Var(found.to(Device::cpu).to(DType::f64)) - wanted) / norm(wanted);
}

}  // namespace

HOPPER_TEST("fused products: each MLP meets the accuracy rule") {
  Dice dice(1);
  for (int trial = 0; trial < 24; ++trial) {
    const MlpForm& form = kMlpForms[trial % 4];
    // In the first trials, each block takes several tiles.
    const int64_t rows = trial < 4 ? 9000 : dice.between(128, 700), width = 8 * dice.between(1, 40),
                  hidden = trial < 4 ? 1032 : 8 * dice.between(1, 80);
    INFO("form ", trial % 4, " on ", rows, " x ", width, " x ", hidden);
    random::seed(trial);
    const auto unfused = [&](Inputs x) {
      return linear(form.activation(linear(x[0], x[1], x[2])), x[3], x[4], x[0]);
    };
    check_against_unfused(fused_form(form), unfused, mlp_inputs(form, rows, width, hidden));
  }
}

// With no call to cuBLASLt, so that racecheck can follow it. Each block takes several tiles.
HOPPER_TEST("the Hopper product stores GELU's slopes, and applies them") {
  using namespace detail;
  random::seed(3);
  const Tensor x = draw_bf16({9000, 136}), weight = draw_bf16({1032, 136}, 0.25),
               down = draw_bf16({136, 1032});
  const auto on_gpu = [](const Tensor& values) { return make_factor(values.to(Device::cuda), {}); };
  const auto result = [] { return Tensor::empty({9000, 1032}, DType::bf16, Device::cuda); };
  const Tensor slopes = result(), h = result(), dz = result();
  run_fused_product(HiddenProduct{{on_gpu(x), on_gpu(weight).t()}, MlpKind::gelu, {}, slopes, h, {}});
  run_fused_product(HiddenGradientProduct{{on_gpu(x), on_gpu(down)}, MlpKind::gelu, slopes, dz, {}, {}});

  const Var z = Var::parameter(linear(x.to(DType::f32), weight.to(DType::f32)).value());
  Tape tape;
  const Var expected_h = gelu(z);
  tape.backward(expected_h, matmul(x.to(DType::f32), down.to(DType::f32)).value());
  CHECK(relative_error(h, expected_h.value()) < epsilon_of(DType::bf16) / 2);
  CHECK(relative_error(dz, z.grad()) < epsilon_of(DType::bf16) / 2);
}

HOPPER_TEST("fused products: QK-norm and RoPE meet the accuracy rule") {
  Dice dice(2);
  for (int trial = 0; trial < 20; ++trial) {
    const int64_t size = 16 << trial % 5, kv_heads = dice.between(1, 2),
                  heads = kv_heads * dice.between(3, 6);
    const int64_t length = dice.between(64, 300), width = 8 * dice.between(1, 30);
    const bool has_norms = trial % 2 == 0;
    INFO(heads, " heads of ", size, " on ", length, " x ", width);
    random::seed(trial);
    std::vector values{draw_bf16({2, length, width}), draw_bf16({heads * size, width}, 0.1),
                       draw_bf16({heads * size})};
    if (has_norms) values.insert(values.end(), {draw_bf16({size}), draw_bf16({size})});
    const auto fused = [&](Inputs x) {
      return linear_and_rotate(x[0], x[1], x[2], kv_heads, table_for(x[0], size),
                               has_norms ? QkNorm{x[3], x[4]} : QkNorm());
    };
    const auto unfused = [&](Inputs x) {
      const Var qkv = reshape(linear(x[0], x[1], x[2]), {2, length, heads, size});
      return has_norms ? rms_norm_and_rotate(qkv, kv_heads, x[3], x[4], table_for(x[0], size))
                       : rotate(qkv, table_for(x[0], size), heads - kv_heads);
    };
    check_against_unfused(fused, unfused, values);
  }
}

HOPPER_TEST("fused products: the loss meets the accuracy rule, with huge logits, a cap and ignored targets") {
  Dice dice(3);
  for (const double deviation : {1.0, 6.0, 30.0, 300.0, 1e4}) {  // of the logits
    for (const double cap : {0.0, 0.0, 15.0}) {
      const int64_t rows = dice.between(128, 600), width = 8 * dice.between(1, 30),
                    padded = 8 * dice.between(2, 400);
      const int classes = static_cast<int>(padded) - dice.between(0, std::min<int64_t>(padded - 2, 300));
      INFO("logits of ", deviation, " under a cap of ", cap, ", for ", rows, " rows and ", classes, " of ",
           padded, " classes");
      const Tensor targets = targets_with_gaps(rows, classes);
      const auto fused = [&](Inputs x) { return linear_cross_entropy(x[0], x[1], targets, classes, cap); };
      const auto unfused = [&](Inputs x) {
        const Var logits = linear(x[0], x[1]);
        return cross_entropy(cap == 0 ? logits : cap * tanh(logits / cap), targets, classes);
      };
      check_against_unfused(
          fused, unfused,
          {draw_bf16({rows, width}), draw_bf16({padded, width}, deviation / std::sqrt(width))});
    }
  }
}

HOPPER_TEST("fused products: the loss in several chunks, on logits that are all far from 0 and nearly sure") {
  constexpr int64_t kRows = 6000, kClasses = 50304;
  random::seed(4);
  const Tensor targets = random::integers({kRows}, kClasses), weight = draw_bf16({kClasses, 64}, 0.5);
  const Tensor x = index_select(weight, 0, targets).value();
  x.select(1, 0).fill(-10);
  weight.select(1, 0).fill(10);
  const auto fused = [&](Inputs in) { return linear_cross_entropy(in[0], in[1], targets); };
  const auto unfused = [&](Inputs in) { return cross_entropy(linear(in[0], in[1]), targets); };
  const auto plain = results_of(unfused, {x, weight}, kOnGpu), found = results_of(fused, {x, weight}, kOnGpu);
  CHECK(relative_error(found[0], plain[0]) < 1e-4);
  CHECK(relative_error(found[1].slice(1, 1, 64), plain[1].slice(1, 1, 64)) < epsilon_of(DType::bf16));
  CHECK(relative_error(found[2], plain[2]) < epsilon_of(DType::bf16));
  const Tensor past_the_end = Tensor::full({kRows}, kClasses, DType::i32);
  CHECK_ERROR(linear_cross_entropy(x.to(Device::cuda), weight.to(Device::cuda), past_the_end).item(),
              "is outside [0, 50304)");
  memory::release_cache(Device::cuda);
}

HOPPER_TEST("fused products: each token's log-probability, with a head that trains and one that does not") {
  random::seed(5);
  for (const int rows : {300, 200, 6000}) {
    const int classes = rows == 6000 ? 50300 : 1001;
    const double cap = rows == 200 ? 15 : 0;
    const Tensor targets = targets_with_gaps(rows, classes), x = draw_bf16({rows, 64}),
                 weight = draw_bf16({(classes + 7) / 8 * 8, 64}, 0.3);
    for (const bool trains : {true, false}) {
      const auto head = [&](Inputs in) {
        return trains ? in[1] : Var(weight.to(in[0].dtype()).to(in[0].device()));
      };
      const auto fused = [&](Inputs in) {
        return linear_log_probabilities(in[0], head(in), targets, classes, cap);
      };
      const auto unfused = [&](Inputs in) {
        const Var logits = cast(linear(in[0], head(in)), DType::f32);
        return -cross_entropy_per_token(cap == 0 ? logits : cap * tanh(logits / cap), targets, classes);
      };
      const std::vector<Tensor> inputs = trains ? std::vector{x, weight} : std::vector{x};
      const auto plain = results_of(unfused, inputs, kOnGpu), found = results_of(fused, inputs, kOnGpu);
      for (size_t i = 0; i < plain.size(); ++i)
        CHECK(relative_error(found[i], plain[i]) < 2 * epsilon_of(DType::bf16));
    }
  }
  memory::release_cache(Device::cuda);
}

TEST_CASE("FP8 rounds to the nearest code, to even on a tie, and saturates") {
  const auto check_format = []<class Format>(Format, int largest_code) {
    CHECK(Format::decode(largest_code) == Format::kLargest);
    for (int code = 0; code < largest_code; ++code) {
      const float value = Format::decode(code), middle = (value + Format::decode(code + 1)) / 2;
      CHECK(Format::encode(value) == code);
      CHECK(Format::encode(-value) == code + 128);
      CHECK(Format::encode(middle) == code + code % 2);
      CHECK(Format::encode(std::nextafter(middle, INFINITY)) == code + 1);
    }
    CHECK(Format::encode(1e9F) == largest_code);
    CHECK(std::isnan(Format::decode(Format::encode(NAN))));
  };
  check_format(detail::Fp8<detail::Fp8Format::e4m3>(), 0x7E);
  check_format(detail::Fp8<detail::Fp8Format::e5m2>(), 0x7B);
}

// Rounding to FP8 has no derivative, so its gradients are checked against those of the exact op. Each factor
// of a product is off by 3% in the mean, or by 5% in e5m2.
DEVICE_TEST("ops in FP8 are near their exact results, and the GPU's are nearer to the CPU's") {
  if (device == Device::cuda && detail::gpu::properties().capability < 89) {
    const Var x = draw_bf16({16, 16}).to(device);
    CHECK_ERROR(in_fp8([](Inputs in) { return linear(in[0], in[0]); })({x}),
                "needs a GPU of compute capability 8.9");
    return;
  }
  const auto check = [&](const char* name, const Function& function, const std::vector<Tensor>& values) {
    const auto exact = results_of(function, values, kExact),
               found = results_of(in_fp8(function), values, {device, DType::bf16}),
               on_cpu = device == Device::cpu
                            ? found
                            : results_of(in_fp8(function), values, {Device::cpu, DType::bf16});
    for (size_t i = 0; i < found.size(); ++i) {
      INFO(std::string(name), ", result ", i);
      CHECK(relative_error(found[i], exact[i]) < 0.09);
      CHECK(relative_error(found[i], on_cpu[i]) < 0.025);
    }
    CHECK(relative_error(found[2], exact[2]) > 0.015);  // which bf16 would not reach
  };
  random::seed(5);
  const int64_t rows = device == Device::cpu ? 37 : 301, width = device == Device::cpu ? 32 : 272;
  check(
      "linear", [](Inputs x) { return linear(x[0], x[1], x[2], x[3]); },
      {draw_bf16({rows, width}, 1e-3), draw_bf16({48, width}, 100), draw_bf16({48}), draw_bf16({rows, 48})});
  for (const MlpForm& form : kMlpForms) check("mlp", fused_form(form), mlp_inputs(form, rows, width, 144));
  check("linear_and_rotate",
        [](Inputs x) {
          return linear_and_rotate(x[0], x[1], {}, 1, table_for(x[0], 32), {x[2], x[3]});
        },
        {draw_bf16({1, rows, width}), draw_bf16({128, width}), draw_bf16({32}), draw_bf16({32})});
  const Tensor targets = targets_with_gaps(rows, 390);
  for (const double cap : {0.0, 15.0}) {
    check("loss", [&](Inputs x) { return linear_cross_entropy(x[0], x[1], targets, 390, cap); },
          {draw_bf16({rows, width}), draw_bf16({400, width}, 1 / std::sqrt(width))});
  }
}

TEST_CASE("FP8 rounds a parameter once, and again after it has changed") {
  const Tensor x = Tensor::full({1, 16}, 1, DType::bf16), values = Tensor::full({16, 16}, 2, DType::bf16);
  const Var weight = Var::parameter(values);
  const Fp8Products fp8(0);
  const auto codes = [&] { return Fp8Products::rounded(weight, false).by_rows; };
  const Tensor first = codes();
  CHECK(sum(linear(x, weight)).item() == 16 * 32);
  CHECK(codes().raw() == first.raw());
  values.fill(3);
  CHECK(sum(linear(x, weight)).item() == 16 * 48);
  CHECK(Fp8Products::rounded(weight, true).by_columns.defined());
}
