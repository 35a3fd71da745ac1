#include "support.h"

using namespace test;

namespace {

// Makes the kernels take the GPU for an Ampere while it lives.
struct AsAmpere {
  int& capability = const_cast<detail::gpu::Properties&>(detail::gpu::properties()).capability;
  int real = std::exchange(capability, 80);
  ~AsAmpere() { capability = real; }
};

void check_grouped_products(Device device) {
  Dice dice(3);
  for (int trial = 0; trial < 24; ++trial) {
    const DType dtype = std::array{DType::bf16, DType::f16, DType::f32}[trial % 3];
    const int64_t unit = trial % 4 == 3 ? 1 : 8, in = unit * dice.between(1, 200 / unit),
                  out = unit * dice.between(1, 300 / unit);
    const int64_t count = dice.pick({1, 3, 40}), rows = trial == 0 ? 0 : dice.between(1, 600);
    const Tensor groups = sort(minimum(random::integers({rows}, count + 2), count - 1.0), 0).values.value();
    INFO(name_of(dtype), ", ", rows, " rows in ", count, " groups, from ", in, " to ", out);
    const auto draw = [&](const Shape& shape) {
      return (random::integers(shape, 3) - 1).value().to(dtype).to(device);
    };
    const Var x = Var::parameter(draw({rows, in})), weight = Var::parameter(draw({count, out, in}));
    const Tensor dy = draw({rows, out});
    // The sums are small integers, so they are exact. The second backward pass adds to the first's gradients.
    const auto results = [&](const std::function<Var()>& product) {
      x.zero_grad(), weight.zero_grad();
      Tensor y;
      for (int pass = 0; pass < 2; ++pass) {
        Tape tape;
        const Var result = product();
        tape.backward(result, dy);
        y = result.value();
      }
      return std::array{y, x.grad().clone(), weight.grad().clone()};
    };
    const auto found = results([&] { return grouped_linear(x, weight, groups); });
    const auto expected = results([&] {
      std::vector<Var> parts;
      for (int64_t g = 0, first = 0; g < count; ++g) {
        const auto end = first + int64_t(sum(equal(groups, double(g))).item());
        parts.push_back(
            linear(slice(x, 0, std::exchange(first, end), end), squeeze(slice(weight, 0, g, g + 1), 0)));
      }
      return concat(parts, 0);
    });
    for (int i = 0; i < 3; ++i) CHECK(largest_difference(found[i], expected[i]) == 0);
  }
}

}  // namespace

DEVICE_TEST("a grouped product equals one linear layer for each group") { check_grouped_products(device); }

GPU_TEST("a grouped product does so with Ampere's kernel too") {
  const AsAmpere older;
  check_grouped_products(Device::cuda);
}

DEVICE_TEST("an infinite row does not reach the gradient of another group's weight") {
  const Tensor x = Tensor::full({4, 64}, 1, DType::bf16, device);
  x.select(0, 3).fill(INFINITY);
  const Var weight = Var::parameter(Tensor::full({2, 64, 64}, 1, DType::bf16, device));
  Tape tape;
  const Var y = grouped_linear(x, weight, Tensor::from<int>({0, 0, 0, 1}, {4}, device));
  tape.backward(y, Tensor::full(y.shape(), 1, DType::bf16, device));
  CHECK(weight.grad().select(0, 0).to_vector() == std::vector<float>(size_t{64} * 64, 3));
}

DEVICE_TEST("a grouped product refuses groups that are out of range or of order") {
  const auto product = [&](const std::vector<int>& groups) {
    return sum(grouped_linear(Tensor::zeros({2, 8}, DType::f32, device),
                              Tensor::zeros({3, 8, 8}, DType::f32, device), Tensor::from(groups)))
        .item();
  };
  CHECK_ERROR(product({0, 3}), "grouped_linear: group 3 is outside [0, 3)");
  CHECK_ERROR(product({2, 1}), "the groups must be in ascending order");
  CHECK_ERROR(product({0}), "i32 groups [R]");
}

TEST_CASE("experts pass the gradient check, and so does their balancing loss") {
  for (const int chosen : {1, 2}) {
    random::seed(1);
    Parameters all(Device::cpu, DType::f64);
    const Experts layer(
        all, "e",
        {.width = 3, .hidden = 2, .experts = 4, .chosen = chosen, .activation = ActivationKind::swiglu});
    const auto both = [&](const std::vector<Var>& in) {
      Experts changed = layer;
      changed.router.weight = in[1], changed.up = in[2], changed.down = in[3];
      return changed.add_to(in[0], in[0], {}) + changed.route(in[0]).balancing_loss();
    };
    CHECK_NOTHROW(check_gradients(both, {random::normal({2, 3, 3}), random::normal({4, 3}),
                                         random::normal({4, 4, 3}), random::normal({4, 3, 2})}));
  }
}

DEVICE_TEST("in training, experts add their balancing loss with the loss's weight, also under a checkpoint") {
  random::seed(2);
  Parameters all(device);
  const std::vector layers{Experts(all, "e", {.width = 16, .experts = 4, .balance = 0.5, .deviation = 0.3})};
  const Tensor x = random::normal({3, 20, 16}, 1, DType::f32, device);
  const auto gradient = [&](const Pass& pass, double added_by_hand) {
    all.zero_grad();
    Tape tape;
    const Var loss = mean(run_blocks(layers, x, pass)) + added_by_hand * layers[0].route(x).balancing_loss();
    tape.backward(loss, Tensor::full({}, 0.25, DType::f32, device));
    return layers[0].router.weight.grad().to_vector<double>();
  };
  const std::vector<double> expected = gradient({}, 0.5), plain = gradient({.training = true}, 0);
  CHECK(largest_difference(plain, expected) < 1e-5 * scale_of(expected));
  CHECK(largest_difference(gradient({}, 0), expected) > 0.1 * scale_of(expected));
  CHECK(gradient({.training = true, .recompute = Recompute::block}, 0) == plain);
}

TEST_CASE("experts keep the shape of their input, as the manual shows") {
  ft::Parameters all;
  const ft::Experts experts(all, "block0", {.width = 256, .hidden = 512, .experts = 8, .chosen = 2});
  const ft::Var y = experts(ft::random::normal({4, 128, 256}), {.training = true});
  CHECK(y.shape() == Shape{4, 128, 256});
  CHECK(experts.up.shape() == Shape{8, 512, 256});
}

TEST_CASE("experts name what is wrong with their options and their input") {
  Parameters all;
  CHECK_ERROR(Experts(all, "e", {}), "e: experts need a width");
  CHECK_ERROR(Experts(all, "e", {.width = 8, .experts = 2, .chosen = 3}), "cannot choose 3 of 2 experts");
  CHECK_ERROR(Experts(all, "e", {.width = 8})(Tensor::zeros({2, 7}), {}),
              "expected x [..., 8], got f32 [2, 7]");
}
