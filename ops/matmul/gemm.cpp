// Chooses the kernel for a matrix product, and prepares its operands.
#include "flashtape/ops/matmul/gemm.h"

#include "flashtape/autograd/observer.h"
#include "flashtape/ops/activation/formulas.h"
#include "flashtape/ops/matmul/gemm_cpu.h"

namespace ft::detail {
namespace {

// The layout of x's matrices. If a library could not read them in place, x becomes a copy.
Gemm::Layout readable_layout(Tensor& x) {
  for (const bool transposed : {false, true}) {
    const int along = transposed ? -2 : -1;
    const int across = transposed ? -1 : -2;
    if (x.dim(along) != 1 && x.strides()[along] != 1) continue;
    if (x.dim(across) == 1) return {transposed, x.dim(along)};
    if (x.strides()[across] >= x.dim(along)) return {transposed, x.strides()[across]};
  }
  x = x.clone();
  return {false, x.dim(-1)};
}

Tensor corners(const Tensor& x) { return x.select(-1, 0).select(-1, 0); }

// cuBLASLt wants 16-bit rows that start on 16 bytes.
bool product_takes_gelu(const Tensor& a, const Tensor& b) {
  if (a.dim(-1) == 0) return false;
  if (a.device() == Device::cpu) return true;
  return size_of(a.dtype()) == 2 && is_dense(a) && is_dense(transposed(b)) && (b.dim(0) | b.dim(1)) % 8 == 0;
}

bool has_aligned_lines(const Tensor& x) {
  uint64_t bits = reinterpret_cast<uintptr_t>(x.raw()) / 2;
  for (int d = 0; d < x.rank(); ++d) bits |= x.dim(d) > 1 && x.strides()[d] != 1 ? x.strides()[d] : 0;
  return bits % 8 == 0;
}

// 16-bit matrices with room for this many columns, in lines that start on 16 bytes. New columns are not set.
Tensor with_aligned_lines(const Tensor& x, int64_t columns) {
  if (columns == x.dim(-1) && has_aligned_lines(x)) return x;
  const Shape shape = x.shape().with(-1, columns);
  const int along = x.strides()[-2] == 1 ? -2 : -1;
  const Shape stored = shape.with(-2, shape[-3 - along]).with(-1, round_up(shape[along], 8));
  Tensor copy =
      Tensor::empty(stored, x.dtype(), x.device()).transpose(along, -1).slice(along, 0, shape[along]);
  copy.slice(-1, 0, x.dim(-1)).copy_from(x);
  return copy;
}

// The tensor cores' fast kernels need such lines, and are several times as fast, which pays for the copies.
bool is_worth_aligning(const Tensor& a, const Tensor& b, const Tensor& c) {
  return a.device() == Device::cuda && size_of(a.dtype()) == 2 &&
         std::min({a.dim(-2), a.dim(-1), b.dim(-1)}) >= 32 && c.numel() * a.dim(-1) >= 1 << 28 &&
         !(has_aligned_lines(a) && has_aligned_lines(b) && c.dim(-1) % 8 == 0);
}

void multiply_aligned(const Tensor& a, const Tensor& b, const GradTarget& c, const GemmExtras& extras) {
  const int64_t n = b.dim(-1), padded = round_up(n, 8);
  const Tensor left = with_aligned_lines(a, a.dim(-1)), right = with_aligned_lines(b, padded);
  if (padded == n) return gemm(left, right, c, extras);
  const Tensor product = Tensor::empty(c.tensor.shape().with(-1, padded), c.tensor.dtype(), a.device());
  const Tensor bias =
      extras.bias.defined() ? Tensor::empty({padded}, extras.bias.dtype(), a.device()) : Tensor();
  if (bias.defined()) bias.slice(0, 0, n).copy_from(extras.bias);
  gemm(left, right, {product}, {extras.scale, bias});
  if (!extras.residual.defined()) return c.put(product.slice(-1, 0, n));
  map_into(c.tensor, Sum(), product.slice(-1, 0, n), extras.residual);
}

}  // namespace

bool FewRowsProduct::takes(const Tensor& a, const Tensor& b, const GradTarget& c) {
  if (a.rank() != 2 || b.rank() != 2 || b.strides()[0] != 1 || c.tensor.dtype() != a.dtype() || c.accumulate)
    return false;
  const int64_t rows = a.dim(0);
  // With more rows than these, packing the weights for the CPU's tuned tile pays.
  if (a.device() == Device::cpu) {
    if (size_of(a.dtype()) == 2) return rows <= cpu::few_rows_in_16_bits(a.dtype());
    return a.dtype() == DType::f32 && rows <= 16;
  }
  // The GPU's kernel gains a few microseconds at its start, but each block reads all of the rows. So cuBLASLt
  // is faster on large weights.
  return size_of(a.dtype()) == 2 && rows <= 32 && b.dim(0) % 8 == 0 && is_dense(transposed(b)) &&
         b.numel() * std::max<int64_t>(rows, 8) <= int64_t{1} << 28;
}

void gemm(const Tensor& a, const Tensor& b, const GradTarget& c, const GemmExtras& extras) {
  const Device device = a.device();
  const auto optional = [](const Tensor& x, const auto& convert) { return x.defined() ? convert(x) : x; };
  if (c.tensor.numel() == 0) return;
  const auto gelu_pass = [&] { map_into(extras.gelu, Activation<Gelu>(), c.tensor); };
  if (extras.gelu.defined() && !product_takes_gelu(a, b)) {
    gemm(a, b, c, {extras.scale, extras.bias, extras.residual});
    return gelu_pass();
  }
  if (is_worth_aligning(a, b, c.tensor)) return multiply_aligned(a, b, c, extras);
  if (a.dim(-1) == 0) {
    c.put(extras.bias.defined() ? extras.bias : Tensor::zeros({}, a.dtype(), device));
    return extras.residual.defined() ? c.tensor.add_from(extras.residual) : void();
  }
  const Tensor bias = optional(extras.bias, dense), residual = optional(extras.residual, dense);
  if (FewRowsProduct::takes(a, b, c)) {
    count_flops(2 * static_cast<double>(c.tensor.numel()) * static_cast<double>(a.dim(-1)));
    const Tensor rows = dense(device == Device::cpu ? a.to(DType::f32) : a);
    run(device, FewRowsProduct{rows, b, c.tensor, bias, residual, static_cast<float>(extras.scale)});
    return extras.gelu.defined() ? gelu_pass() : void();
  }
  std::array operands{a, b};
  const Gemm::Layout a_layout = readable_layout(operands[0]);
  const Gemm::Layout b_layout = readable_layout(operands[1]);
  const std::array firsts{corners(c.tensor), corners(operands[0]), corners(operands[1])};
  count_flops(2 * static_cast<double>(c.tensor.numel()) * static_cast<double>(a.dim(-1)));
  const auto address = [](const Tensor& x) { return x.defined() ? x.raw() : nullptr; };
  Gemm kernel{Walk(firsts[0].shape(), firsts),
              a.dim(-2),
              b.dim(-1),
              a.dim(-1),
              a_layout,
              b_layout,
              a.dtype(),
              c.tensor.dtype(),
              extras.scale,
              c.accumulate,
              address(bias),
              address(residual),
              extras.gelu.defined() ? extras.gelu.mutable_raw() : nullptr};
  kernel.workspace = device == Device::cpu
                         ? kernel.cpu_workspace()
                         : Tensor::empty({Gemm::kGpuWorkspaceBytes}, DType::boolean, device);
  kernel.gelu_pass = gelu_pass;
  run(device, kernel);
}

}  // namespace ft::detail
