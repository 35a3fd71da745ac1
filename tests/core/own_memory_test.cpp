// Tensors and the program around them: borrowed memory, Eigen, the CUDA stream, and values as text.
#include <thread>

#include "flashtape/core/gpu.h"
#include "flashtape/core/storage.h"
#include "flashtape/cuda.h"
#include "flashtape/eigen.h"
#include "support.h"

using namespace test;

TEST_CASE(
    "a borrowed tensor shares the user's memory, which the ledger does not count and the tape does not "
    "write") {
  std::vector<float> own{1, 2, 3, 4, 5, 6};
  const size_t live = memory::usage(Device::cpu).live;
  const Tensor x = Tensor::borrow(own.data(), {2, 3});
  CHECK(memory::usage(Device::cpu).live == live);
  x.select(0, 1).fill(9);
  CHECK(own == std::vector<float>{1, 2, 3, 9, 9, 9});
  CHECK(Tensor::borrow(own.data() + 1, {2, 2}, Device::cpu, {1, 3}).to_vector() ==
        std::vector<float>{2, 9, 3, 9});

  const Var w = Var::parameter(Tensor::zeros({6}));
  Tape tape;
  const Var y = w * 2, also = y * 1;
  const Var own_gradient = record("own", {y}, y.value(), {}, [data = own.data()](Backward& pass) {
    pass.add_grad(0, Tensor::borrow(data, {6}));
  });
  tape.backward(sum(also + own_gradient));
  CHECK(w.grad().to_vector() == std::vector<float>{4, 6, 8, 20, 20, 20});
  CHECK(own == std::vector<float>{1, 2, 3, 9, 9, 9});

  Tensor::borrow(own.data(), {2, 2}).copy_from(Tensor::borrow(own.data(), {2, 2}).transpose(0, 1));
  CHECK(own == std::vector<float>{1, 3, 2, 9, 9, 9});

  CHECK_ERROR(Tensor::borrow(static_cast<float*>(nullptr), {1}), "the pointer is null");
  CHECK_ERROR(Tensor::borrow(own.data(), {2, 3}, Device::cpu, {1}),
              "a stride of 0 or more for each dimension");
}

GPU_TEST("the user's work on Flashtape's stream and in borrowed GPU memory needs no synchronisation") {
#if FLASHTAPE_WITH_CUDA
  constexpr int kSize = 2048;
  const Tensor ones = Tensor::full({kSize, kSize}, 1, DType::f32, Device::cuda);
  float* own = nullptr;
  REQUIRE(cudaMalloc(&own, ones.bytes()) == cudaSuccess);
  const Tensor borrowed = Tensor::borrow(own, ones.shape(), Device::cuda);
  const Tensor product = matmul(matmul(ones, ones), ones).value();  // still running when the copy is queued
  REQUIRE(cudaMemcpyAsync(own, product.raw(), product.bytes(), cudaMemcpyDeviceToDevice, cuda_stream()) ==
          cudaSuccess);
  CHECK(mean(borrowed).item() == kSize * kSize);
  CHECK(cudaFree(own) == cudaSuccess);
#endif
  std::vector<float> on_the_host(4);
  CHECK_ERROR(Tensor::borrow(on_the_host.data(), {4}, Device::cuda), "the GPU cannot reach this pointer");
}

#if FLASHTAPE_WITH_CUDA
// A stream of the test's own. When it ends, Flashtape goes back to the stream that it had.
struct OwnStream {
  OwnStream() { REQUIRE(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess); }
  OwnStream(const OwnStream&) = delete;
  ~OwnStream() {
    set_cuda_stream(before);
    cudaStreamDestroy(stream);
  }
  // Keeps the stream busy for long enough that work which does not wait for it runs first.
  void delay() const {
    cudaLaunchHostFunc(
        stream, [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds(100)); }, nullptr);
  }

  cudaStream_t before = cuda_stream(), stream{};
};
#endif

GPU_TEST("work on the caller's stream keeps its order, also when the stream changes") {
#if FLASHTAPE_WITH_CUDA
  const Tensor x = Tensor::zeros({1000}, DType::i32, Device::cuda);
  const auto add_one = [&] { return (x + 1).value(); };
  CHECK(add_one().to_vector<int>()[0] == 1);  // loads the kernel, which would wait for the GPU
  const OwnStream first, second;

  set_cuda_stream(first.stream);
  CHECK(cuda_stream() == first.stream);
  first.delay();
  REQUIRE(cudaMemsetAsync(x.mutable_raw(), 1, x.bytes(), first.stream) == cudaSuccess);
  CHECK(add_one().to_vector<int>() == std::vector<int>(1000, 0x01010102));

  // The caller still has to read a result when it is freed, and its memory is at once used on another stream.
  for (const cudaStream_t next : {second.stream, cudaStream_t{}, first.before}) {
    set_cuda_stream(first.stream);
    const Tensor copy = Tensor::like(x);
    Tensor result = x.clone();
    const void* address = result.raw();
    first.delay();
    REQUIRE(cudaMemcpyAsync(copy.mutable_raw(), address, x.bytes(), cudaMemcpyDefault, first.stream) ==
            cudaSuccess);
    result = {};
    set_cuda_stream(next);
    const Tensor reused = Tensor::zeros(x.shape(), x.dtype(), Device::cuda);
    REQUIRE((reused.raw() == address || detail::isolates_blocks()));
    CHECK(copy.to_vector<int>() == std::vector<int>(1000, 0x01010101));
  }
#endif
}

GPU_TEST("Flashtape's graphs replay on the caller's stream, and the caller's graphs are refused") {
#if FLASHTAPE_WITH_CUDA
  const Tensor count = Tensor::zeros({}, DType::f32, Device::cuda),
               one = Tensor::full({}, 1, DType::f32, Device::cuda);
  const OwnStream own;
  for (const cudaStream_t stream : {own.stream, cudaStream_t{}}) {
    set_cuda_stream(stream);
    count.fill(0);
    const auto replay = detail::gpu::capture([&] { count.add_from(one); });
    CHECK(cuda_stream() == (stream == nullptr ? cudaStreamLegacy : stream));
    replay(), replay();
    CHECK(count.item() == 2);
  }
  REQUIRE(cudaStreamBeginCapture(own.stream, cudaStreamCaptureModeRelaxed) == cudaSuccess);
  CHECK_ERROR(set_cuda_stream(own.stream), "a CUDA graph is being recorded");
  cudaGraph_t graph{};
  CHECK(cudaStreamEndCapture(own.stream, &graph) == cudaSuccess);
  cudaGraphDestroy(graph);
#endif
}

TEST_CASE("without a GPU, asking for a stream says why" * doctest::skip(cuda_available())) {
  CHECK_ERROR(set_cuda_stream(nullptr), "CUDA is not available: ");
  CHECK_ERROR(cuda_stream(), "CUDA is not available: ");
}

TEST_CASE("tensors and Eigen matrices are views of each other") {
  const Tensor x = floats({1, 2, 3, 4, 5, 6}, {2, 3});
  CHECK(as_eigen(x)(1, 0) == 4);
  CHECK(as_eigen(x.transpose(0, 1))(2, 1) == 6);
  CHECK(as_eigen(x.select(1, 2)).sum() == 9);
  as_mutable_eigen(x.slice(1, 1, 3)).setZero();
  CHECK(x.to_vector() == std::vector<float>{1, 0, 0, 4, 0, 0});
  const auto of_a_temporary = as_eigen((x * 2).value());
  const Var in_the_same_place = x * 100;
  as_mutable_eigen(x) = of_a_temporary * Eigen::Matrix3f::Identity();
  CHECK(x.to_vector() == std::vector<float>{2, 0, 0, 8, 0, 0});
  CHECK_ERROR(as_eigen<double>(x), "asked for f64");
  CHECK_ERROR(as_eigen(x.reshape({1, 2, 3})), "expected a vector or a matrix");

  Eigen::MatrixXd matrix{{1, 2, 3}, {4, 5, 6}};
  CHECK(as_tensor(matrix).to_vector() == std::vector<float>{1, 2, 3, 4, 5, 6});
  CHECK(as_tensor(matrix.rightCols(2)).to_vector() == std::vector<float>{2, 3, 5, 6});
  as_tensor(matrix.row(1)).fill(7);
  CHECK((matrix(1, 2) == 7 && matrix(0, 2) == 3));
}

DEVICE_TEST("a tensor prints its values") {
  const std::string where = detail::join(" on ", device, "\n");
  CHECK(floats({1, -2.5, 3, 4, NAN, 1e-8}, {2, 3}, device).to_string() ==
        "f32 [2, 3]" + where + "[[    1,  -2.5,     3],\n [    4,   nan, 1e-08]]");
  CHECK(Tensor::range(4, device).reshape({2, 1, 2}).to_string() ==
        "i32 [2, 1, 2]" + where + "[[[0, 1]],\n\n [[2, 3]]]");
  CHECK(Tensor::range(2000, device).to_string() ==
        "i32 [2000]" + where + "[   0,    1,    2, ..., 1997, 1998, 1999]");
  CHECK((Tensor::range(2, device) > 0).to_string() == "bool [2]" + where + "[false,  true]");
  CHECK(Var(Tensor::full({}, 3.14159, DType::f32, device)).to_string(3) == "f32 []" + where + "3.14");
  CHECK(Tensor::zeros({2, 0}, DType::bf16, device).to_string() == "bf16 [2, 0]" + where + "[]");
}

TEST_CASE("integers of any width make an i32 tensor, if they fit") {
  const Tensor x = Tensor::from(std::vector<int64_t>{-5, INT32_MAX});
  CHECK(x.dtype() == DType::i32);
  CHECK(x.to_vector<int64_t>() == std::vector<int64_t>{-5, INT32_MAX});
  CHECK(Tensor::from(std::vector<uint8_t>{200, 1}, {1, 2}).to_vector() == std::vector<float>{200, 1});
  CHECK_ERROR(Tensor::from(std::vector<int64_t>{0, int64_t{1} << 31}), "2147483648 does not fit i32");
  CHECK_ERROR(Tensor::from(std::vector<size_t>{SIZE_MAX}), "does not fit i32");
}
