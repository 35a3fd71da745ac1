#pragma once

#include "flashtape/autograd/tape.h"
#include "flashtape/core/map.h"

namespace ft::detail {

struct GemmExtras {
  double scale = 1;
  Tensor bias{};  // [n]
  // These are like c, which must then be one matrix that is overwritten.
  Tensor residual{};
  Tensor gelu{};  // gets gelu(c)
};

// c = (or +=) scale * a b + bias + residual. `c` is contiguous, and may be f32 where a and b are 16-bit.
void gemm(const Tensor& a, const Tensor& b, const GradTarget& c, const GemmExtras& extras = {});

// The kernel: a batch of products, none of whose sizes is 0.
struct Gemm {
  // An operand's matrices are row-major, or column-major if `transposed`.
  struct Layout {
    bool transposed;
    int64_t leading;  // elements between rows (or columns)
  };

  Walk batch;  // over the first elements of the matrices of c, a and b
  int64_t m, n, k;
  Layout a, b;
  DType in, out;
  double scale;
  bool accumulate;
  const void* bias;      // [n] or null, of dtype `out`
  const void* residual;  // laid out like c, or null
  void* gelu;            // likewise
  Tensor workspace{};

  Tensor cpu_workspace() const;
  void cpu() const;
  void cuda() const;
};

}  // namespace ft::detail
