#include "flashtape/dlpack.h"

#include <random>

#include "support.h"

using namespace test;

namespace {

// Six floats as another library would hand them over. It counts the calls of its deleter.
struct Foreign {
  std::array<float, 7> values{0, 1, 2, 3, 4, 5, 6};
  std::array<int64_t, 7> shape{2, 3, 1, 1, 1, 1, 1};
  int deletions = 0;
  DLManagedTensor managed{
      {values.data(), {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape.data(), nullptr, sizeof(float)},
      this,
      [](DLManagedTensor* self) { ++static_cast<Foreign*>(self->manager_ctx)->deletions; }};
};

}  // namespace

DEVICE_TEST(
    "DLPack: any view goes out and comes back as the same memory, which lives as long as either needs it") {
  std::mt19937 generator(1);
  const auto below = [&](int64_t count) { return static_cast<int>(generator() % count); };
  constexpr std::array kDTypes{DType::f32, DType::bf16, DType::f16, DType::i32, DType::boolean};
  const size_t live = memory::usage(device).live;
  for (int trial = 0; trial < 60; ++trial) {
    Tensor x =
        Tensor::range(120, device).to(kDTypes[trial % 5]).reshape({2, 3, 4, 5}).transpose(below(4), below(4));
    for (int drops = below(5); drops > 0; --drops) x = x.select(below(x.rank()), 1);
    if (x.rank() > 0) x = x.slice(-1, below(3), x.dim(-1));
    const std::string before = detail::join(x.to_string(), x.strides(), x.raw());
    DLManagedTensor* view = to_dlpack(std::exchange(x, {}));
    CHECK(memory::usage(device).live > live);
    const Tensor back = from_dlpack(view);
    CHECK(detail::join(back.to_string(), back.strides(), back.raw()) == before);
  }
  CHECK(memory::usage(device).live == live);
}

TEST_CASE("DLPack: a tape keeps the other library's tensor until backward") {
  Foreign foreign;
  const Var w = Var::parameter(Tensor::zeros({2, 3}));
  Tape tape;
  const Var loss = sum(w * from_dlpack(&foreign.managed));
  CHECK(foreign.deletions == 0);
  tape.backward(loss);
  CHECK(foreign.deletions == 1);
  CHECK(w.grad().to_vector() == std::vector<float>{1, 2, 3, 4, 5, 6});
}

TEST_CASE("DLPack: a tensor that Flashtape cannot use is refused with the cause, and given back") {
  const auto refuses = [](const std::function<void(DLTensor&)>& change, const char* cause) {
    Foreign foreign;
    change(foreign.managed.dl_tensor);
    CHECK_ERROR(from_dlpack(&foreign.managed), cause);
    CHECK(foreign.deletions == 1);
  };
  std::array<int64_t, 2> reversed{-3, 1};
  refuses([](DLTensor& x) { x.dtype = {kDLInt, 64, 1}; }, "got 64-bit integers; convert");
  refuses([](DLTensor& x) { x.dtype.lanes = 4; }, "in vectors of 4");
  refuses([](DLTensor& x) { x.device = {kDLROCM, 0}; }, "device type 10");
  refuses(
      [](DLTensor& x) {
        x.device = {kDLCUDA, 99};
      },
      cuda_available() ? "is on GPU 99" : "CUDA is not available");
  refuses([](DLTensor& x) { x.ndim = 7; }, "at most 6 dimensions, got 7");
  refuses([](DLTensor& x) { x.byte_offset = 1; }, "not aligned");
  refuses([&](DLTensor& x) { x.strides = reversed.data(); }, "dimension 0 of [2, 3] has a negative stride");
  refuses([](DLTensor& x) { x.dtype = {kDLComplex, 64, 1}; }, "got 64-bit complex numbers");

  Foreign one_row;  // whose stride cannot matter
  one_row.shape[0] = 1, one_row.managed.dl_tensor.strides = reversed.data();
  CHECK(from_dlpack(&one_row.managed).to_vector() == std::vector<float>{1, 2, 3});
}
