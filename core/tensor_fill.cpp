#include "flashtape/core/tensor_fill.h"

#include "flashtape/core/gpu.h"
#include "flashtape/core/host_values.h"
#include "flashtape/core/storage.h"

namespace ft {
namespace {

void require_writable(const char* op, const Tensor& x) {
  for (int d = 0; d < x.rank(); ++d) {
    require(x.dim(d) <= 1 || x.strides()[d] != 0 || x.numel() == 0, op,
            ": cannot write to a broadcast view (", x, ")");
    for (int other = 0; other < d && x.dim(d) > 1 && x.numel() > 0; ++other) {
      require(x.dim(other) == 1 || x.strides()[other] != x.strides()[d], op,
              ": cannot write to windows, which overlap (", x, ")");
    }
  }
}

// The addresses from a tensor's first element to the end of its last.
std::pair<uintptr_t, uintptr_t> extent_of(const Tensor& x) {
  int64_t last = 0;
  for (int d = 0; d < x.rank(); ++d) last += std::max<int64_t>(0, x.dim(d) - 1) * x.strides()[d];
  const auto first = reinterpret_cast<uintptr_t>(x.raw());
  return {first, first + (last + 1) * size_of(x.dtype())};
}

// Borrowed memory may lie anywhere, also within another tensor.
bool may_overlap(const Tensor& a, const Tensor& b) {
  if (!a.storage()->is_borrowed() && !b.storage()->is_borrowed()) return a.storage() == b.storage();
  return a.device() == b.device() && extent_of(a).first < extent_of(b).second &&
         extent_of(b).first < extent_of(a).second;
}

// `source` on the device of `target`, and in memory that writing to `target` cannot change.
Tensor readable_beside(const Tensor& target, const Tensor& source) {
  return may_overlap(source, target) ? source.clone() : source.to(target.device());
}

}  // namespace

void Tensor::fill(double value) const {
  if (value != 0) detail::note_host_values(value);  // Zeros also prepare buffers, on their first use alone.
  detail::map_into(*this, detail::Fill{dtype_ == DType::boolean && value != 0 ? 1 : value});
}

void Tensor::copy_from(const Tensor& source) const {
  require_writable("copy_from", *this);
  if (device() == Device::cuda && source.device() == Device::cpu && source.dtype() == dtype_ &&
      source.shape() == shape_ && is_contiguous() && numel() > 0) {
    if (!detail::dry_run()) detail::gpu::upload(mutable_raw(), source.contiguous().raw(), bytes());
    return;
  }
  // A dry run keeps real ids, since the memory of a step can depend on how its rows are packed and scored.
  if (dtype_ == DType::i32 && source.storage()->outlives_dry_run() && !storage()->outlives_dry_run() &&
      device() == Device::cpu && source.device() == Device::cpu && source.dtype() == dtype_ &&
      source.shape() == shape_ && source.is_contiguous() && is_contiguous() && bytes() == storage()->bytes) {
    std::copy_n(source.data<int32_t>(), numel(), mutable_data<int32_t>());
    storage()->holds_real_ids = true;
  }
  const bool has_gpu_form = source.dtype() != DType::f64 || device() == Device::cpu;
  detail::convert(*this, readable_beside(*this, has_gpu_form ? source : source.to(dtype_)));
}

void Tensor::add_from(const Tensor& source) const {
  require_floating("add_from", *this);
  require_writable("add_from", *this);
  const bool widens = dtype_ == accumulator_of(source.dtype());
  detail::map_into(*this, detail::Sum(), *this, readable_beside(*this, widens ? source : source.to(dtype_)));
}

Tensor Tensor::full(const Shape& shape, double value, DType dtype, Device device) {
  Tensor result = empty(shape, dtype, device);
  result.fill(value);
  return result;
}

Tensor Tensor::range(int64_t count, Device device) {
  require(count <= INT32_MAX, "range: ", count, " does not fit i32");
  Tensor result = empty({count}, DType::i32, device);
  detail::run(device, detail::Each<detail::Count>{count, {result.mutable_data<int32_t>()}});
  return result;
}

Tensor Tensor::clone() const {
  Tensor result = like(*this);
  result.copy_from(*this);
  return result;
}

Tensor Tensor::to(DType dtype) const {
  if (dtype == dtype_) return *this;
  Tensor result = empty(shape_, dtype, device());
  result.copy_from(*this);
  return result;
}

Tensor Tensor::to(Device device) const {
  if (device == this->device()) return *this;
  Tensor result = empty(shape_, dtype_, device);
  const auto transfer = device == Device::cuda ? detail::gpu::upload : detail::gpu::download;
  if (numel() > 0 && !detail::dry_run()) transfer(result.mutable_raw(), contiguous().raw(), bytes());
  return result;
}

double Tensor::item() const {
  require(defined() && numel() == 1, "item: expected one element, got ", *this);
  return to_vector<double>()[0];
}

}  // namespace ft
