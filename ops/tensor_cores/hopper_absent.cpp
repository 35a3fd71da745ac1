// Stands in for Hopper's kernels in a build for other GPUs only.
#include "flashtape/ops/attention/problem.h"
#include "flashtape/ops/loss/logits_product.h"
#include "flashtape/ops/matmul/grouped.h"
#include "flashtape/ops/matmul/mlp_kernels.h"
#include "flashtape/ops/rotary/heads_product.h"

namespace ft::detail {
namespace {

[[noreturn]] void refuse() {
  fail("this build has no kernels for Hopper; build Flashtape again on this machine");
}

}  // namespace

void Flash3Forward::cuda() const { refuse(); }
void Flash3Backward::cuda() const { refuse(); }
void Fp8Quantization::cuda() const { refuse(); }
void HiddenProduct::cuda() const { refuse(); }
void HiddenGradientProduct::cuda() const { refuse(); }
void GroupedProduct::hopper() const { refuse(); }
void HeadsProduct::cuda() const { refuse(); }
void LogitsProduct::cuda() const { refuse(); }

}  // namespace ft::detail
