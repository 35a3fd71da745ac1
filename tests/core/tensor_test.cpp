#include <numeric>

#include "flashtape/core/scalar.h"
#include "support.h"

using namespace test;

namespace {

// A tensor as a shape and its values in order, on which views are done by moving the values.
struct Plain {
  Shape shape;
  std::vector<float> values;

  // result[index] = values[source(index)]
  template <class Source>
  Plain gather(const Shape& to, const Source& source) const {
    Plain result{to, {}};
    for (int64_t flat = 0; flat < to.numel(); ++flat) {
      Shape index = to;
      for (int d = 0; d < to.rank(); ++d) index[d] = flat / to.numel(d + 1) % to[d];
      index = source(index);
      int64_t at = 0;
      for (int d = 0; d < shape.rank(); ++d) at = at * shape[d] + index[d];
      result.values.push_back(values[at]);
    }
    return result;
  }
};

void apply_random_view(Dice& dice, Tensor& tensor, Plain& plain) {
  const Shape shape = plain.shape;
  const int a = dice.between(0, shape.rank() - 1);
  const int b = dice.between(0, shape.rank() - 1);
  const int kind = dice.between(0, 3);
  if (kind == 0) {
    const auto swapped = [&](const Shape& s) { return s.with(a, s[b]).with(b, s[a]); };
    tensor = tensor.transpose(a, b);
    plain = plain.gather(swapped(shape), swapped);
  } else if (kind == 1) {
    const int begin = dice.between(0, shape[a] / 2);
    const int end = dice.between(std::min<int64_t>(begin + 1, shape[a]), shape[a]);
    tensor = tensor.slice(a, begin, end);
    plain = plain.gather(shape.with(a, end - begin), [&](const Shape& i) { return i.with(a, i[a] + begin); });
  } else if (kind == 2 && shape[a] == 1) {
    tensor = tensor.broadcast_to(shape.with(a, 3));
    plain = plain.gather(shape.with(a, 3), [&](const Shape& i) { return i.with(a, 0); });
  } else {
    plain.shape = {};
    int64_t left = shape.numel();
    for (int d = dice.between(0, 3); d > 0; --d) {
      plain.shape.push_back(std::gcd<int64_t>(left, dice.between(1, 8)));
      left /= plain.shape[-1];
    }
    plain.shape.push_back(left);
    tensor = tensor.reshape(plain.shape.with(-1, -1));
  }
}

}  // namespace

DEVICE_TEST("random chains of views show the elements that moving them would") {
  Dice dice(1);
  for (int trial = 0; trial < 300; ++trial) {
    CAPTURE(trial);
    Plain plain{{dice.between(1, 4), dice.between(1, 6), dice.pick({1, 3, 8, 16})}, {}};
    plain.values.resize(plain.shape.numel());
    std::iota(plain.values.begin(), plain.values.end(), 0.F);
    Tensor tensor = floats(plain.values, plain.shape, device);
    for (int step = 0; step < 5; ++step) {
      apply_random_view(dice, tensor, plain);
      REQUIRE(tensor.shape() == plain.shape);
      REQUIRE(tensor.to_vector() == plain.values);
    }
  }
}

TEST_CASE("views share memory, and splitting a dimension of a slice is still a view") {
  const Tensor x = Tensor::zeros({2, 3, 12, 4});
  const Tensor view = x.slice(2, 4, 8).reshape({2, 3, 2, 2, 4});
  CHECK(view.storage() == x.storage());
  view.fill(1);
  const std::vector<float> values = x.to_vector();
  CHECK(std::accumulate(values.begin(), values.end(), 0.F) == 2 * 3 * 4 * 4);
}

DEVICE_TEST("in-place ops broadcast, convert, and allow overlap") {
  const Tensor x = floats({1, 2, 3, 4}, {2, 2}, device);
  x.copy_from(x.transpose(0, 1));
  CHECK(x.to_vector() == std::vector<float>{1, 3, 2, 4});
  x.add_from(Tensor::from<double>({10, 20}, {2}));
  CHECK(x.to(DType::i32).to_vector<int32_t>() == std::vector<int32_t>{11, 23, 12, 24});
  CHECK(floats({0, 2}, {2}, device).to(DType::boolean).to_vector() == std::vector<float>{0, 1});
  CHECK_ERROR(x.slice(0, 0, 1).broadcast_to({2, 2}).copy_from(x), "broadcast view");
}

TEST_CASE("bad shapes are errors that name them") {
  const Tensor x = Tensor::zeros({2, 3});
  CHECK_ERROR(x.reshape({4, -1}), "cannot turn [2, 3] into [4, -1]");
  CHECK_ERROR(x.slice(1, 2, 4), "[2, 4) is not a range");
  CHECK_ERROR(x.permute({0, 0}), "not an order");
  CHECK_ERROR(x.transpose(0, 2), "dimension 2 is out of range");
  CHECK_ERROR(x.broadcast_to({2, 4}), "cannot broadcast");
  CHECK_ERROR(x.item(), "one element");
  CHECK_ERROR(x.data<double>(), "asked for f64");
  CHECK_ERROR(Tensor::empty({-1}), "cannot have shape");
  CHECK_ERROR(Tensor::empty({1LL << 40, 1LL << 40}), "too many elements");
  CHECK_ERROR(Tensor().clone(), "undefined");
}

DEVICE_TEST("16-bit types keep every value, and round to nearest even") {
  for (const DType dtype : {DType::bf16, DType::f16}) {
    const int64_t count = dtype == DType::bf16 ? 0x7F80 : 0x7C00;  // the finite, positive values, in order
    const Tensor all = Tensor::empty({count}, dtype);
    auto* bits = static_cast<uint16_t*>(all.mutable_raw());
    std::iota(bits, bits + count, 0);
    const std::vector<float> values = all.to(device).to(DType::f32).to_vector();
    CHECK(values[dtype == DType::bf16 ? 0x3F80 : 0x3C00] == 1);
    std::vector<float> given, expected;
    for (int64_t i = 0; i + 1 < count; ++i) {
      const float middle = values[i] + (values[i + 1] - values[i]) / 2;
      given.insert(given.end(), {-values[i], middle, std::nextafter(middle, INFINITY)});
      expected.insert(expected.end(), {-values[i], values[i + i % 2], values[i + 1]});
    }
    CHECK(floats(given, {std::ssize(given)}, device).to(dtype).to_vector() == expected);
    const auto special = floats({NAN, -INFINITY, 3.4e38F}, {3}, device).to(dtype).to_vector();
    CHECK((std::isnan(special[0]) && special[1] == -INFINITY && special[2] == INFINITY));
  }
}

TEST_CASE("the CPU's exp is within 4 units in the last place, and keeps infinities and NaN") {
  double worst = 0;
  for (int i = -86000; i < 88700; ++i) {
    const float x = static_cast<float>(i) / 1000;
    worst = std::max(worst, std::abs(detail::math::exp(x) / std::exp(double{x}) - 1));
  }
  CHECK(worst < 4 * 0x1p-23);
  CHECK(detail::math::exp(0.F) == 1);
  CHECK(detail::math::exp(-INFINITY) == 0);
  CHECK(detail::math::exp(1e30F) == INFINITY);
  CHECK(std::isnan(detail::math::exp(NAN)));
}
