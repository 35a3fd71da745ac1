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

bool is_transposed(const Tensor& x) { return x.strides()[-2] == 1 && x.strides()[-1] != 1; }

bool has_aligned_lines(const Tensor& x) {
  uint64_t bits = reinterpret_cast<uintptr_t>(x.raw()) / 2;
  for (int d = 0; d < x.rank(); ++d) bits |= x.dim(d) > 1 && x.strides()[d] != 1 ? x.strides()[d] : 0;
  return bits % 8 == 0;
}

// The tensor cores' fast kernels need 16-bit matrices whose lines start and end on 16 bytes. These are the
// sizes of such copies of a product's operands.
struct Padding {
  Padding(const Tensor& a, const Tensor& b)
      : m(round_up(a.dim(-2), is_transposed(a) ? 8 : 1)),
        n(round_up(b.dim(-1), 8)),
        k(round_up(a.dim(-1), !is_transposed(a) || is_transposed(b) ? 8 : 1)),
        copies_a(m != a.dim(-2) || k != a.dim(-1) || !has_aligned_lines(a)),
        copies_b(k != b.dim(-2) || n != b.dim(-1) || !has_aligned_lines(b)),
        copies_c(m != a.dim(-2) || n != b.dim(-1)) {}

  // Those kernels are about four times as fast, which must pay for the copies and their launches.
  bool pays(int64_t batch) const {
    const int64_t copied = (copies_a ? m * k : 0) + (copies_b ? k * n : 0) + (copies_c ? m * n : 0);
    return copied > 0 && batch * (m * n * k - 100 * copied) >= 1 << 28;
  }

  int64_t m, n, k;
  bool copies_a, copies_b, copies_c;
};

Tensor corner_of(const Tensor& x, const Tensor& smaller) {
  return x.slice(-2, 0, smaller.dim(-2)).slice(-1, 0, smaller.dim(-1));
}

// x in the corner of larger matrices. Of the rest, only what lengthens the dimension `summed` is set, to
// zero.
Tensor enlarged(const Tensor& x, int64_t rows, int64_t columns, int summed) {
  if (is_transposed(x)) return transposed(enlarged(transposed(x), columns, rows, -3 - summed));
  Tensor copy = Tensor::empty(x.shape().with(-2, rows).with(-1, columns), x.dtype(), x.device());
  corner_of(copy, x).copy_from(x);
  copy.slice(summed, x.dim(summed), copy.dim(summed)).fill(0);
  return copy;
}

void multiply_padded(const Padding& p, const Tensor& a, const Tensor& b, const GradTarget& c,
                     const GemmExtras& extras) {
  const Tensor left = p.copies_a ? enlarged(a, p.m, p.k, -1) : a,
               right = p.copies_b ? enlarged(b, p.k, p.n, -2) : b;
  if (!p.copies_c) return gemm(left, right, c, extras);
  const Tensor product =
      Tensor::empty(c.tensor.shape().with(-2, p.m).with(-1, p.n), c.tensor.dtype(), a.device());
  const Tensor bias =
      extras.bias.defined() ? Tensor::empty({p.n}, extras.bias.dtype(), a.device()) : Tensor();
  if (bias.defined()) bias.slice(0, 0, b.dim(-1)).copy_from(extras.bias);
  gemm(left, right, {product}, {extras.scale, bias});
  if (!extras.residual.defined()) return c.put(corner_of(product, c.tensor));
  map_into(c.tensor, Sum(), corner_of(product, c.tensor), extras.residual);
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
  if (device == Device::cuda && size_of(a.dtype()) == 2 && !extras.gelu.defined()) {
    if (const Padding padding(a, b); padding.pays(c.tensor.shape().numel(0, c.tensor.rank() - 2)))
      return multiply_padded(padding, a, b, c, extras);
  }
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
