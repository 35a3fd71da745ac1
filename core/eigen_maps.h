// Views tensors as Eigen matrices, and the reverse, with no copy. <flashtape/flashtape.h> leaves this header
// out: include it as <flashtape/eigen.h>. Your project supplies Eigen 3.4.
#pragma once

#include <Eigen/Core>

#include "flashtape/core/tensor.h"

namespace ft {

namespace detail {

template <class T>
using RowMajor = Eigen::Matrix<std::remove_const_t<T>, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;
template <class T>
using StridedMap = Eigen::Map<std::conditional_t<std::is_const_v<T>, const RowMajor<T>, RowMajor<T>>,
                              Eigen::Unaligned, Eigen::Stride<Eigen::Dynamic, Eigen::Dynamic>>;

}  // namespace detail

// An Eigen::Map with any strides, which keeps its tensor's memory alive. With a const T, it is read-only.
template <class T>
class EigenView : public detail::StridedMap<T> {
 public:
  EigenView(const detail::StridedMap<T>& map, Tensor owner)
      : detail::StridedMap<T>(map), owner_(std::move(owner)) {}
  EigenView(const EigenView&) = default;

  // As for any Map, these copy the elements.
  using detail::StridedMap<T>::operator=;
  EigenView& operator=(const EigenView& other) {
    detail::StridedMap<T>::operator=(other);
    return *this;
  }

 private:
  Tensor owner_;
};

namespace detail {

template <class T>
EigenView<T> eigen_view(T* data, const Tensor& x) {
  require(x.device() == Device::cpu && (x.rank() == 1 || x.rank() == 2),
          "as_eigen: expected a vector or a matrix on the CPU, got ", x);
  if (x.rank() == 1) return {StridedMap<T>(data, x.dim(0), 1, {x.strides()[0], 1}), x};
  return {StridedMap<T>(data, x.dim(0), x.dim(1), {x.strides()[0], x.strides()[1]}), x};
}

}  // namespace detail

// Returns a read-only view of a CPU matrix, or of a CPU vector as one column. T must match the dtype.
template <class T = float>
EigenView<const T> as_eigen(const Tensor& x) {
  return detail::eigen_view(x.data<T>(), x);
}

// Returns a writable view. Like Tensor::mutable_data, the call marks the tensor as changed for any tape that
// saved it.
template <class T = float>
EigenView<T> as_mutable_eigen(const Tensor& x) {
  return detail::eigen_view(x.mutable_data<T>(), x);
}

// Returns a tensor that borrows the memory of an Eigen matrix, array, map or block, in either storage order.
// It has one dimension for a vector type, and two for any other.
template <class Matrix>
Tensor as_tensor(Matrix&& matrix) {
  using Type = std::remove_cvref_t<Matrix>;
  static_assert(std::is_lvalue_reference_v<Matrix> || !std::is_same_v<Type, typename Type::PlainObject>,
                "The tensor would outlive this temporary matrix. Give the matrix a name.");
  if constexpr (Type::IsVectorAtCompileTime) {
    return Tensor::borrow(matrix.data(), {matrix.size()}, Device::cpu, {matrix.innerStride()});
  } else {
    return Tensor::borrow(matrix.data(), {matrix.rows(), matrix.cols()}, Device::cpu,
                          {matrix.rowStride(), matrix.colStride()});
  }
}

}  // namespace ft
