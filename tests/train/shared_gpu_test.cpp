#include <future>

#include "flashtape/ops/matmul/gemm.h"
#include "train/program.h"

using namespace test;

// For this shape, which Muon has at depth 6, cuBLASLt 13.1 prefers a kernel that a second process can upset.
GPU_TEST("a product with a residual repeats while another process uses the GPU") {
  const Tensor x = random::normal({6, 1152, 384}, 1, DType::bf16, Device::cuda), y = Tensor::like(x);
  const Tensor factor = random::normal({6, 384, 384}, 0.05, DType::bf16, Device::cuda);
  set_deterministic(true);
  const auto multiply = [&] {
    detail::gemm(x, factor, {y}, {.residual = x});
    return Var(y);
  };
  const Tensor expected = multiply().value().clone();
  const TempFolder folder;
  auto other = std::async(std::launch::async,
                          [&] { return run_in(folder, "bench step --preset small --repeats 100"); });
  Var differences = Tensor::zeros(x.shape(), x.dtype(), Device::cuda);
  while (other.wait_for(std::chrono::seconds(0)) != std::future_status::ready)
    differences = differences + abs(multiply() - expected);
  CHECK(other.get().code == 0);
  CHECK(sum(differences).item() == 0);
  set_deterministic(false);
}
