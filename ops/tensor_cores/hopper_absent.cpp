// Stands in for Hopper's kernels in a build for other GPUs only.
#include "flashtape/ops/attention/problem.h"
#include "flashtape/ops/matmul/gelu_gradient.h"

namespace ft::detail {
namespace {

[[noreturn]] void refuse() {
  fail("this build has no kernels for Hopper; build Flashtape again on this machine");
}

}  // namespace

void Flash3Forward::cuda() const { refuse(); }
void Flash3Backward::cuda() const { refuse(); }
void Fp8Quantization::cuda() const { refuse(); }
void GeluProduct::cuda() const { refuse(); }

}  // namespace ft::detail
