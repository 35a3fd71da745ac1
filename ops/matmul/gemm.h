#pragma once

#include <optional>

#include "flashtape/autograd/tape.h"
#include "flashtape/core/map.h"

namespace ft::detail {

struct GemmExtras {
  double scale = 1;
  Tensor bias{};  // [n]
  // These are like c, which must then be overwritten.
  Tensor residual{};
  Tensor gelu{};            // gets gelu(c), where c is one matrix
  bool is_forward = false;  // If so, an FP8 product may keep its sums in the tensor cores' 14 bits.
};

// c = (or +=) scale * a b + bias + residual. `c` is contiguous, and may be f32 where a and b are 16-bit.
void gemm(const Tensor& a, const Tensor& b, const GradTarget& c, const GemmExtras& extras = {});

// By their bits of exponent and of mantissa. The first is the more precise, and the second has the wider
// range.
enum class Fp8Format : uint8_t { e4m3, e5m2 };

inline Tensor transposed(const Tensor& x) { return x.transpose(-1, -2); }
inline Tensor as_rows(const Tensor& x) { return x.reshape({x.shape().numel(0, x.rank() - 1), x.dim(-1)}); }

// The kernel: a batch of products, none of whose sizes is 0.
struct Gemm {
  // An operand's matrices are row-major, or column-major if `transposed`.
  struct Layout {
    bool transposed;
    int64_t leading;  // elements between rows (or columns)
  };

  // On the GPU, a and b can be bytes of FP8, each with an f32 scale in memory.
  struct Fp8Inputs {
    Fp8Format a_format, b_format;
    const float *a_scale, *b_scale;
    bool short_sums;  // as GemmExtras::is_forward allows
  };

  static constexpr int64_t kGpuWorkspaceBytes = 32 << 20;  // what cuBLAS asks for on Hopper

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
  std::function<void()>
      gelu_pass{};  // fills `gelu` from c, for a GPU on which that beats doing it in the product
  std::optional<Fp8Inputs> fp8{};

  Tensor cpu_workspace() const;
  void cpu() const;
  void cuda() const;
};

// In the order of ActivationKind.
enum class MlpKind : uint8_t { gelu, gelu_erf, relu_squared, swiglu, geglu };

FT_HOST_DEVICE bool has_gates(MlpKind kind) { return kind == MlpKind::swiglu || kind == MlpKind::geglu; }

// The product of a few rows with a linear layer's weights, as generation has it. Its time goes into reading
// the weights, so it reads them once, as they are stored.
struct FewRowsProduct {
  // What the kernel can also do on the GPU in bf16, as NormedLinear describes.
  struct Neighbours {
    Tensor norm_weight{};  // If this is undefined, it does none of it.
    float epsilon = 0;
    std::optional<MlpKind> activation{};
    Tensor rotations{};  // [rows, D], which repeat if `a` has more rows
    int rotated_heads = 0;
  };

  Tensor a;  // [m, k], dense: f32 on the CPU, and like b on the GPU
  Tensor b;  // [k, n], whose columns are contiguous
  Tensor c;  // like b in dtype, as are the next two, which may be undefined
  Tensor bias, residual;
  float scale;
  Neighbours neighbours{};

  // Set while this thread launches kernels of which none writes a parameter, after a copy from the host. The
  // GPU's kernel can then load such a `b` while earlier kernels still run.
  static inline thread_local bool parameters_are_settled = false;

  static bool takes(const Tensor& a, const Tensor& b, const GradTarget& c);
  void cpu() const;
  void cuda() const;
};

void multiply_with_eigen(const Gemm& g);

// Whether the GPU should apply GELU inside the product. cuBLASLt's kernels for that are the faster way on
// some cards and the slower on others, and some shapes have none. `time_both` gives the milliseconds inside
// and apart, and is empty where timing is not possible.
inline bool applies_gelu_inside(bool has_kernel, const std::function<std::vector<double>()>& time_both) {
  if (!has_kernel || !time_both) return has_kernel;
  const std::vector<double> ms = time_both();
  return ms[0] <= ms[1];
}

}  // namespace ft::detail
