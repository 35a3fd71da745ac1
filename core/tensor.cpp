// A tensor's layout and views. tensor_fill.cpp has what touches its elements.
#include "flashtape/core/tensor.h"

#include <optional>

#include "flashtape/core/gpu.h"
#include "flashtape/core/storage.h"

namespace ft {
namespace {

Shape contiguous_strides(const Shape& shape) {
  Shape strides = shape;
  for (int d = 0; d < shape.rank(); ++d) strides[d] = shape.numel(d + 1);
  return strides;
}

// Strides that show the same elements in the same order under shape `to`, if there are any. From the
// innermost dimension out, each new dimension is cut from a run of evenly spaced elements.
std::optional<Shape> strides_for_view(const Shape& from, const Shape& from_strides, const Shape& to) {
  Shape strides = to;
  int next = from.rank() - 1;
  int64_t run = 1;   // elements left in the run
  int64_t step = 1;  // and their spacing
  for (int d = to.rank() - 1; d >= 0; --d) {
    for (; run % to[d] != 0; run *= from[next--]) {
      if (run == 1) step = from_strides[next];
      if (from[next] != 1 && from_strides[next] != step * run) return std::nullopt;
    }
    strides[d] = step;
    step *= to[d];
    run /= to[d];
  }
  return strides;
}

void require_valid(const Shape& shape, DType dtype, Device device) {
  for (const int64_t size : shape) require(size >= 0, "a tensor cannot have shape ", shape);
  require(shape.numel() < int64_t{1} << 60, "shape ", shape, " has too many elements");
  require(dtype != DType::f64 || device == Device::cpu, "f64 tensors exist on the CPU only");
}

}  // namespace

Shape broadcast_shapes(const char* op, const Shape& a, const Shape& b) {
  Shape result = a.rank() > b.rank() ? a : b;
  for (int d = -1; d >= -std::min(a.rank(), b.rank()); --d) {
    require(a[d] == b[d] || a[d] == 1 || b[d] == 1, op, ": shapes ", a, " and ", b, " do not broadcast");
    result[d] = a[d] == 1 ? b[d] : a[d];
  }
  return result;
}

Tensor Tensor::empty(const Shape& shape, DType dtype, Device device, Role role) {
  require_valid(shape, dtype, device);
  Tensor result;
  result.shape_ = shape;
  result.strides_ = contiguous_strides(shape);
  result.dtype_ = dtype;
  result.storage_ = std::make_shared<detail::Storage>(result.bytes(), device, role);
  return result;
}

Tensor Tensor::borrow(void* data, DType dtype, const Shape& shape, Device device, const Shape& strides,
                      std::shared_ptr<void> owner) {
  require_valid(shape, dtype, device);
  Tensor result;
  result.shape_ = shape;
  result.strides_ = strides.rank() == 0 ? contiguous_strides(shape) : strides;
  result.dtype_ = dtype;
  require(result.strides_.rank() == shape.rank() &&
              std::ranges::all_of(strides, [](int64_t s) { return s >= 0; }),
          "borrow: expected a stride of 0 or more for each dimension of ", shape, ", got ", strides);
  if (shape.numel() > 0) {
    require(data != nullptr, "borrow: the pointer is null");
    require(reinterpret_cast<uintptr_t>(data) % size_of(dtype) == 0,
            "borrow: the pointer is not aligned for ", dtype);
    require(device == Device::cpu || detail::dry_run() || detail::gpu::can_address(data),
            "borrow: the GPU cannot reach this pointer; for the host's memory, pass Device::cpu");
  }
  result.storage_ = std::make_shared<detail::Storage>(data, device, std::move(owner));
  return result;
}

const std::shared_ptr<detail::Storage>& Tensor::storage() const {
  require(defined(), "an undefined tensor was used");
  return storage_;
}

Tensor Tensor::with_storage(std::shared_ptr<detail::Storage> storage) const {
  Tensor view = *this;
  view.storage_ = std::move(storage);
  return view;
}

Device Tensor::device() const { return storage()->device; }

const void* Tensor::raw() const {
  auto* base = static_cast<const std::byte*>(storage()->data);
  return base == nullptr ? nullptr : base + static_cast<size_t>(offset_) * size_of(dtype_);
}

void* Tensor::mutable_raw() const {
  if (!detail::dry_run()) ++storage()->version;  // in a dry run, no kernel will write
  return const_cast<void*>(raw());
}

bool Tensor::is_contiguous() const {
  int64_t expected = 1;
  for (int d = rank() - 1; d >= 0; expected *= shape_[d--]) {
    if (shape_[d] != 1 && strides_[d] != expected) return numel() == 0;
  }
  return true;
}

Tensor Tensor::permute(const Shape& order) const {
  Tensor view = *this;
  unsigned seen = 0;
  for (int d = 0; d < std::min(rank(), order.rank()); ++d) {
    const int source = shape_.axis(static_cast<int>(order[d]));
    seen |= 1U << source;
    view.shape_[d] = shape_[source];
    view.strides_[d] = strides_[source];
  }
  require(order.rank() == rank() && seen == (1U << rank()) - 1, "permute: ", order,
          " is not an order of the dimensions of ", shape_);
  return view;
}

Tensor Tensor::transpose(int a, int b) const {
  Tensor view = *this;
  std::swap(view.shape_[a], view.shape_[b]);
  std::swap(view.strides_[a], view.strides_[b]);
  return view;
}

Tensor Tensor::slice(int dim, int64_t begin, int64_t end) const {
  require(0 <= begin && begin <= end && end <= shape_[dim], "slice: [", begin, ", ", end,
          ") is not a range in dimension ", dim, " of ", shape_);
  Tensor view = *this;
  view.offset_ += begin * strides_[dim];
  view.shape_[dim] = end - begin;
  return view;
}

Tensor Tensor::select(int dim, int64_t index) const {
  Tensor view = slice(dim, index, index + 1);
  view.shape_ = shape_.without(dim);
  view.strides_ = strides_.without(dim);
  return view;
}

Tensor Tensor::broadcast_to(const Shape& shape) const {
  Tensor view = *this;
  view.shape_ = view.strides_ = shape;
  bool valid = shape.rank() >= rank();
  for (int d = -1; d >= -shape.rank(); --d) {
    const int64_t size = -d <= rank() ? shape_[d] : 1;
    valid = valid && shape[d] >= 0 && (size == shape[d] || size == 1);
    view.strides_[d] = size == 1 ? 0 : strides_[d];
  }
  require(valid, "cannot broadcast ", shape_, " to ", shape);
  return view;
}

Tensor Tensor::windows(int dim, int64_t size) const {
  require(1 <= size && size <= shape_[dim] + 1, "windows: ", size, " elements do not fit dimension ", dim,
          " of ", shape_);
  Tensor view = slice(dim, 0, shape_[dim] - size + 1);
  view.shape_.push_back(size);
  view.strides_.push_back(strides_[dim]);
  return view;
}

Tensor Tensor::reshape(Shape shape) const {
  const Shape asked = shape;
  if (const int64_t* unknown = std::find(asked.begin(), asked.end(), -1); unknown != asked.end()) {
    const auto d = static_cast<int>(unknown - asked.begin());
    if (const int64_t rest = shape.without(d).numel(); rest > 0) shape[d] = numel() / rest;
  }
  const bool sizes_valid = std::all_of(shape.begin(), shape.end(), [](int64_t size) { return size >= 0; });
  require(sizes_valid && shape.numel() == numel(), "reshape: cannot turn ", shape_, " into ", asked);
  const auto strides =
      is_contiguous() ? contiguous_strides(shape) : strides_for_view(shape_, strides_, shape);
  if (!strides) return clone().reshape(shape);
  Tensor view = *this;
  view.shape_ = shape;
  view.strides_ = *strides;
  return view;
}

std::ostream& operator<<(std::ostream& out, const Tensor& tensor) {
  if (!tensor.defined()) return out << "an undefined tensor";
  return out << tensor.dtype() << ' ' << tensor.shape() << " on " << tensor.device();
}

void require_floating(const char* op, const Tensor& x) {
  require(x.defined() && is_floating(x.dtype()), op, ": expected a floating tensor, got ", x);
}

void require_alike(const char* op, const Tensor& a, const Tensor& b) {
  require_floating(op, a);
  require(b.defined() && a.dtype() == b.dtype() && a.device() == b.device(), op,
          ": expected one dtype and device, got ", a, " and ", b);
}

}  // namespace ft
