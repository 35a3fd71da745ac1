// The CPU's product of 16-bit matrices, with whichever instructions the build has.
#include "flashtape/ops/matmul/gemm.h"
#include "support.h"

using namespace test;

namespace {

// Random operands and extras, which a seed repeats.
struct RandomProduct {
  explicit RandomProduct(int seed) : dice(seed) {
    random::seed(seed);
    const DType in = dice.one_in(3) ? DType::f16 : DType::bf16, out = dice.one_in(3) ? DType::f32 : in;
    // Some sizes are larger than one of the kernel's blocks.
    const auto size = [&](int large) { return dice.one_in(4) ? large : dice.between(1, 70); };
    const int64_t m = size(531), n = size(m > 70 ? 97 : 401), k = size(1061);
    const bool batched = m * n < 5000 && dice.one_in(3);
    a = operand(batched ? Shape{3, m, k} : Shape{m, k}, in);
    b = operand(batched && dice.one_in(2) ? Shape{3, k, n} : Shape{k, n}, in);
    start = normal(a.shape().with(-1, n), out);
    extras.scale = dice.pick({1.0, -0.3});
    accumulate = dice.one_in(3);
    if (dice.one_in(2)) extras.bias = normal({n}, out);
    if (!accumulate && dice.one_in(2)) extras.residual = normal(start.shape(), out);
    if (!accumulate && !batched && dice.one_in(2)) extras.gelu = Tensor::like(start);
  }

  static Tensor normal(const Shape& shape, DType dtype) { return random::normal(shape, 1, dtype); }

  // Row-major or column-major, with NaN between the rows or columns.
  Tensor operand(const Shape& shape, DType dtype) {
    const bool transposed = dice.one_in(2);
    const Shape stored = transposed ? shape.with(-1, shape[-2]).with(-2, shape[-1]) : shape;
    const int gap = dice.pick({0, 3});
    const Tensor padded = Tensor::full(stored.with(-1, gap + stored[-1]), NAN, dtype);
    const Tensor x = padded.slice(-1, gap, gap + stored[-1]);
    x.copy_from(normal(stored, dtype));
    return transposed ? detail::transposed(x) : x;
  }

  Tensor compute() const {
    Tensor c = start.clone();
    detail::gemm(a, b, {c, accumulate}, extras);
    return c;
  }

  Tensor compute_in_f64() const {
    const auto wide = [](const Tensor& x) { return x.defined() ? x.to(DType::f64) : x; };
    Tensor c = wide(start);
    detail::gemm(wide(a), wide(b), {c, accumulate}, {extras.scale, wide(extras.bias), wide(extras.residual)});
    return c;
  }

  Dice dice;
  Tensor a, b, start;
  bool accumulate;
  detail::GemmExtras extras;
};

// The largest error beyond what one rounding of `exact` to x's dtype explains.
double error_beyond_rounding(const Tensor& x, const Tensor& exact) {
  const Var error = abs(Var(x.to(DType::f64)) - Var(exact));
  const Var excess = relu(error - abs(Var(exact)) * (epsilon_of(x.dtype()) / 2));
  return scale_of(excess.value().to_vector<double>());
}

}  // namespace

TEST_CASE("a 16-bit product on the CPU is the f64 product, rounded once") {
  for (int seed = 0; seed < 120; ++seed) {
    CAPTURE(seed);
    const RandomProduct product(seed);
    const Tensor c = product.compute();
    // A sum in f32 takes k roundings, each of a value of about sqrt(k), and their errors mostly cancel.
    const double sum_error = 4 * epsilon_of(DType::f32) * static_cast<double>(product.a.dim(-1) + 4);
    CHECK(error_beyond_rounding(c, product.compute_in_f64()) <= sum_error);
    if (product.extras.gelu.defined())
      CHECK(error_beyond_rounding(product.extras.gelu, gelu(Var(c.to(DType::f64))).value()) <= 2e-6);
  }
}

TEST_CASE("a 16-bit product on the CPU has the same bits on any number of threads") {
  const int threads_before = thread_count();
  for (int seed = 0; seed < 24; ++seed) {
    CAPTURE(seed);
    const RandomProduct product(seed);
    const auto results_on = [&](int threads) {
      set_thread_count(threads);
      const std::vector<float> c = product.compute().to_vector<float>();
      const Tensor& activated = product.extras.gelu;
      return std::pair(c, activated.defined() ? activated.to_vector<float>() : c);
    };
    CHECK((results_on(1) == results_on(2 + seed % 5)));
  }
  set_thread_count(threads_before);
}

TEST_CASE("a 16-bit product on the CPU needs less memory than an operand, and a dry run books the same") {
  const auto workspace_bytes = [] {
    const Tensor a = Tensor::zeros({64, 40000}, DType::bf16), c = Tensor::empty({64, 64}, DType::bf16);
    memory::reset_peak(Device::cpu);
    detail::gemm(a, detail::transposed(a), {c});
    return memory::usage(Device::cpu).peak - memory::usage(Device::cpu).live;
  };
  const size_t real = workspace_bytes();
  CHECK(real > 0);
  CHECK(real < 64 * 40000 * 2);
  const memory::DryRun dry;
  CHECK(workspace_bytes() == real);
}
