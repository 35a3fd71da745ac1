#include <thread>

#include "flashtape/core/philox.h"
#include "support.h"

using namespace test;

TEST_CASE("Philox gives its published answer for a zero key and counter") {
  const detail::Bits bits = detail::Philox(0)(0, 0, 0, 0);
  CHECK(std::vector(bits.word, bits.word + 4) ==
        std::vector<uint32_t>{0x5f6fb709, 0x0d893f64, 0x4f121f81, 0x4f730a48});
}

DEVICE_TEST("numbers depend on the seed, the step and the op, and not on the device") {
  const auto draw = [](random::State state, Device on) {
    random::set_state(state);
    return random::integers({100}, 1000, on).to_vector<int32_t>();
  };
  const auto first = draw({7, 3, 1}, device);
  CHECK(first != draw({8, 3, 1}, device));
  CHECK(first != draw({7, 4, 1}, device));
  CHECK(first != draw({7, 3, 2}, device));
  CHECK(first == draw({7, 3, 1}, Device::cpu));
}

DEVICE_TEST("normal numbers have the right moments") {
  random::seed(1);
  const Var x = random::normal({100'001}, 2, DType::f32, device);
  CHECK(std::abs(mean(x).item()) < 0.03);
  CHECK(mean(x * x).item() == doctest::Approx(4).epsilon(0.02));
  CHECK(mean(x * x * x * x).item() == doctest::Approx(48).epsilon(0.05));
}

DEVICE_TEST("uniform numbers fill their range evenly, and are the same on both devices") {
  random::seed(5);
  const std::vector<float> drawn = random::uniform({100'000}, -1, 3, DType::f32, device).to_vector();
  std::array<int, 4> counts{};
  for (const float x : drawn) ++counts.at(static_cast<size_t>(std::floor(x + 1.0)));
  for (const int count : counts) CHECK(std::abs(count - 25'000) < 600);
  random::seed(5);
  CHECK(random::uniform({100'000}, -1, 3).to_vector() == drawn);
  CHECK(std::ranges::max(
            random::uniform({1000}, 1, std::nextafter(1.F, 2.F), DType::f32, device).to_vector()) == 1);
  CHECK_ERROR(random::uniform({1}, 2, 2), "low < high");
}

TEST_CASE("fork gives each thread numbers of its own, which follow the seed") {
  const auto drawn_by_thread = [](uint64_t seed, uint64_t index) {
    random::seed(seed);
    double value = 0;
    std::thread([&value, state = random::fork(index)] {
      random::set_state(state);
      value = random::normal({}).item();
    }).join();
    return value;
  };
  CHECK(drawn_by_thread(42, 0) == drawn_by_thread(42, 0));
  CHECK(drawn_by_thread(42, 0) != drawn_by_thread(42, 1));
  CHECK(drawn_by_thread(42, 0) != drawn_by_thread(43, 0));
}
