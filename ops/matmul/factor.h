// The three products of a linear layer: y = x weight^T, dx = dy weight and dweight = dy^T x. Ops write them
// once, in terms of factors, and a factor knows whether it has been rounded to FP8.
#pragma once

#include "flashtape/ops/matmul/gemm.h"

namespace ft::detail {

// A matrix as products read it. FP8 products need both factors contiguous along the sum, so an FP8 matrix is
// stored twice. Any other is both of these tensors itself. One that no product will read is undefined.
struct Factor {
  Tensor by_rows;     // for the left side of a product
  Tensor by_columns;  // for the right side; in FP8, rows of zeros pad it to a multiple of 16
  Tensor scale{};     // in FP8, one f32 that the stored values are multiplied by
  Fp8Format format = Fp8Format::e4m3;

  bool is_fp8() const { return scale.defined(); }
  Factor t() const;
};

struct FactorOptions {
  bool fp8 = false;
  bool by_rows = true, by_columns = true;
  // The rest is for FP8.
  Tensor largest{};  // one f32 that no magnitude exceeds, if it is known already
  Fp8Format format = Fp8Format::e4m3;
  Tensor row_factors{};  // f32 [rows], which multiply the rows before they are rounded
};

// The leading dimensions of x count as rows.
Factor make_factor(const Tensor& x, const FactorOptions& options);
// The same for a weight, which micro-batches round only once.
Factor weight_factor(const Var& weight, bool fp8, bool by_columns);

// The factor whose by_columns and scale an op has saved, as NAME and as "NAME scale".
Factor saved_factor(const Backward& pass, const std::string& name);

// gemm, for two factors that are both in FP8 or both not.
void multiply(const Factor& a, const Factor& b, const GradTarget& c, const GemmExtras& extras = {});

// A linear layer's checked inputs. Each factor has by_columns only if the other needs a gradient.
struct LinearInputs {
  // `largest` is as in FactorOptions, for x. An op that has made x itself says whether it will need dx.
  LinearInputs(const char* op, const Var& input, const Var& weights, const Var& added_bias,
               const Var& added_residual, bool fp8, const Tensor& largest = {}, bool needs_dx = false);

  Tensor empty_result() const { return Tensor::empty(shape, dtype, x.by_rows.device()); }
  // x weight^T + bias + residual, and its GELU if that is asked for.
  Tensor result(Tensor* gelu = nullptr) const;

  Factor x, weight;
  Tensor bias, residual;
  Shape shape;  // of the result
  DType dtype;
};

// As side_by_side, for the jobs of a derivative that each find the gradients of other inputs.
void derive_side_by_side(const Backward& pass, const std::vector<std::function<void()>>& jobs);

// Adds dx and dweight, for an op whose inputs 0 and 1 are x and the weight, and which saved their factors
// under those names. Beside them, `sum_others` adds the small gradients, such as the bias's. `largest` is as
// in FactorOptions, for dy.
void linear_backward(Backward& pass, const Tensor& dy, const std::function<void()>& sum_others,
                     const Tensor& largest = {});

}  // namespace ft::detail
