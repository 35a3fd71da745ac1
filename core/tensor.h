// Tensor, a strided array on the CPU or the GPU, and the argument checks that ops share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "flashtape/core/device.h"
#include "flashtape/core/dtype.h"
#include "flashtape/core/memory.h"
#include "flashtape/core/shape.h"

namespace ft {
namespace detail {
class Storage;
template <class T>
using StoredAs = std::conditional_t<std::is_integral_v<T> && !std::is_same_v<T, bool>, int32_t, T>;
}  // namespace detail

// A Tensor is a view of reference-counted memory: copying it copies the view, and clone() copies the
// elements. It knows nothing of gradients; Var adds those.
class Tensor {
 public:
  Tensor() = default;  // undefined: it stands for "no tensor"

  // empty() and like() return a contiguous tensor whose elements are uninitialised.
  static Tensor empty(const Shape& shape, DType dtype = DType::f32, Device device = Device::cpu,
                      Role role = Role::temporary);
  static Tensor like(const Tensor& other) { return empty(other.shape(), other.dtype(), other.device()); }
  static Tensor full(const Shape& shape, double value, DType dtype = DType::f32, Device device = Device::cpu);
  static Tensor zeros(const Shape& shape, DType dtype = DType::f32, Device device = Device::cpu) {
    return full(shape, 0, dtype, device);
  }
  // Returns i32 [count] with the values 0, 1, 2 and so on.
  static Tensor range(int64_t count, Device device = Device::cpu);
  // Copies `values`, in row-major order. Integers of any width become i32; throws if one does not fit.
  template <class T>
  static Tensor from(const std::vector<T>& values, const Shape& shape, Device device = Device::cpu) {
    require(static_cast<int64_t>(values.size()) == shape.numel(), "Tensor::from: shape ", shape, " needs ",
            shape.numel(), " values, got ", values.size());
    using Element = detail::StoredAs<T>;
    if constexpr (!std::is_same_v<T, Element>) {
      for (const T value : values)
        require(std::in_range<Element>(+value), "Tensor::from: ", +value, " does not fit i32");
    }
    const Tensor result = empty(shape, dtype_of<Element>());
    std::copy(values.begin(), values.end(), result.mutable_data<Element>());
    return result.to(device);
  }
  // Copies `values` into a one-dimensional tensor on the CPU.
  template <class T>
  static Tensor from(const std::vector<T>& values) {
    return from(values, {std::ssize(values)});
  }
  // A tensor over memory of your own, with no copy. The memory must outlive the tensor, its views and any
  // tape that saves it, all of which hold `owner`. The ledger does not count it. A tape cannot tell if you
  // write to it directly before backward. Strides are in elements, and row-major by default.
  template <class T>
  static Tensor borrow(T* data, const Shape& shape, Device device = Device::cpu, const Shape& strides = {},
                       std::shared_ptr<void> owner = {}) {
    return borrow(data, dtype_of<T>(), shape, device, strides, std::move(owner));
  }
  static Tensor borrow(void* data, DType dtype, const Shape& shape, Device device = Device::cpu,
                       const Shape& strides = {}, std::shared_ptr<void> owner = {});

  bool defined() const { return storage_ != nullptr; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }  // in elements
  int rank() const { return shape_.rank(); }
  int64_t dim(int dim) const { return shape_[dim]; }
  int64_t numel() const { return shape_.numel(); }
  size_t bytes() const { return static_cast<size_t>(numel()) * size_of(dtype_); }
  DType dtype() const { return dtype_; }
  Device device() const;
  bool is_contiguous() const;

  // Views, which share this tensor's memory.
  Tensor permute(const Shape& order) const;
  Tensor transpose(int a, int b) const;
  Tensor slice(int dim, int64_t begin, int64_t end) const;
  Tensor select(int dim, int64_t index) const;  // drops the dimension
  Tensor broadcast_to(const Shape& shape) const;
  // Each run of `size` neighbours along `dim`, as a new last dimension. The runs overlap, so do not write to
  // it.
  Tensor windows(int dim, int64_t size) const;
  // Returns a view if the strides allow one, and otherwise a copy. One size may be -1, and is then inferred.
  Tensor reshape(Shape shape) const;

  // contiguous() and to() return the tensor itself if nothing needs to change. clone() always copies.
  Tensor contiguous() const { return is_contiguous() ? *this : clone(); }
  Tensor to(DType dtype) const;
  Tensor to(Device device) const;
  Tensor clone() const;

  // These write in place. `source` is broadcast, converted and moved between devices as needed.
  void fill(double value) const;
  void copy_from(const Tensor& source) const;
  void add_from(const Tensor& source) const;

  // These read values on the host, so they wait for the GPU.
  double item() const;
  template <class T = float>
  std::vector<T> to_vector() const {
    using Element = detail::StoredAs<T>;
    const Tensor host = to(Device::cpu).to(dtype_of<Element>()).contiguous();
    return std::vector<T>(host.data<Element>(), host.data<Element>() + numel());
  }
  // Formats the values in nested brackets, under a line with the dtype, shape and device. Past 1,000
  // elements, only the first and last three of each dimension are shown.
  std::string to_string(int digits = 5) const;

  // These return a pointer to the first element, in the device's memory. To write, use a mutable one, which
  // marks the memory as changed for any tape that saved it. The typed ones throw unless T matches the dtype.
  const void* raw() const;
  void* mutable_raw() const;
  template <class T>
  const T* data() const {
    require(dtype_ == dtype_of<T>(), "Tensor::data: asked for ", dtype_of<T>(), " elements of ", *this);
    return static_cast<const T*>(raw());
  }
  template <class T>
  T* mutable_data() const {
    data<T>();
    return static_cast<T*>(mutable_raw());
  }

  // For the tape. Not part of the stable interface.
  const std::shared_ptr<detail::Storage>& storage() const;
  Tensor with_storage(std::shared_ptr<detail::Storage> storage) const;

  // Writes "f32 [2, 3] on cpu", without reading the values. to_string() has those.
  friend std::ostream& operator<<(std::ostream& out, const Tensor& tensor);

 private:
  std::shared_ptr<detail::Storage> storage_;
  int64_t offset_ = 0;  // in elements
  Shape shape_;
  Shape strides_;
  DType dtype_ = DType::f32;
};

// Argument checks for ops, which name `op` in their errors.
void require_floating(const char* op, const Tensor& x);
// Throws unless both tensors have the same floating dtype and the same device.
void require_alike(const char* op, const Tensor& a, const Tensor& b);

}  // namespace ft
