// Exchanges tensors with PyTorch, NumPy, JAX and others through DLPack, with no copy. <flashtape/flashtape.h>
// leaves this header out: include it as <flashtape/dlpack.h>. It needs DLPack's header, of version 0.6 or
// later.
//
// Neither function waits for the GPU. Call set_cuda_stream() with the other library's stream before you use
// GPU tensors, so that the work of both runs in order.
#pragma once

#include <dlpack/dlpack.h>

#include <array>
#include <cstdlib>

#include "flashtape/core/cuda_stream.h"
#include "flashtape/core/tensor.h"

namespace ft {
namespace detail {

inline DLDataType dlpack_type(DType dtype) {
  constexpr int kBool = 6;  // DLPack names it kDLBool from version 0.8 on.
  const int code = dtype == DType::boolean ? kBool
                   : dtype == DType::i32   ? int{kDLInt}
                   : dtype == DType::bf16  ? int{kDLBfloat}
                                           : int{kDLFloat};
  return {static_cast<uint8_t>(code), static_cast<uint8_t>(8 * size_of(dtype)), 1};
}

inline DType dtype_from_dlpack(DLDataType type) {
  for (const DType dtype : {DType::f32, DType::bf16, DType::f16, DType::f64, DType::i32, DType::boolean}) {
    const DLDataType known = dlpack_type(dtype);
    if (type.code == known.code && type.bits == known.bits && type.lanes == known.lanes) return dtype;
  }
  constexpr std::array kKinds{"integers", "unsigned integers", "floats",  "handles",
                              "bfloats",  "complex numbers",   "booleans"};
  fail("from_dlpack: expected f32, bf16, f16, f64, i32 or bool, got ", int{type.bits}, "-bit ",
       type.code < kKinds.size() ? kKinds[type.code] : "floats",  // The later codes are all small floats.
       type.lanes == 1 ? "" : join(" in vectors of ", type.lanes), "; convert the tensor first");
}

inline Device device_from_dlpack(DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return Device::cpu;
  if (device.device_type == kDLCUDAManaged) return Device::cuda;
  require(device.device_type == kDLCUDA,
          "from_dlpack: expected memory of the CPU or of CUDA, got DLPack's device type ",
          static_cast<int>(device.device_type));
  require(device.device_id == cuda_device(), "from_dlpack: the tensor is on GPU ", device.device_id,
          ", and Flashtape uses GPU ", cuda_device(), " in this process");
  return Device::cuda;
}

}  // namespace detail

// Returns a view of the tensor, which keeps its memory alive until the receiver calls the view's deleter. A
// tape that saved the tensor cannot tell if the receiver writes to it.
[[nodiscard]] inline DLManagedTensor* to_dlpack(const Tensor& tensor) {
  struct View {
    Tensor tensor;
    DLManagedTensor managed{};
  };
  const DLDevice device =
      tensor.device() == Device::cuda ? DLDevice{kDLCUDA, cuda_device()} : DLDevice{kDLCPU, 0};
  auto* view = new View{tensor};
  view->managed = {{const_cast<void*>(tensor.raw()), device, tensor.rank(),
                    detail::dlpack_type(tensor.dtype()), const_cast<int64_t*>(view->tensor.shape().begin()),
                    const_cast<int64_t*>(view->tensor.strides().begin()), 0},
                   view,
                   [](DLManagedTensor* self) { delete static_cast<View*>(self->manager_ctx); }};
  return &view->managed;
}

// Returns a tensor that borrows this memory. It takes `managed` over: the deleter is called once the tensor,
// its views and any tape that saved it are gone, or at once if this throws.
inline Tensor from_dlpack(DLManagedTensor* managed) {
  require(managed != nullptr, "from_dlpack: the pointer is null");
  const std::shared_ptr<DLManagedTensor> owner(managed, [](DLManagedTensor* self) {
    if (self->deleter != nullptr) self->deleter(self);
  });
  const DLTensor& x = managed->dl_tensor;
  require(x.ndim <= Shape::kMaxRank, "from_dlpack: a tensor has at most ", Shape::kMaxRank,
          " dimensions, got ", x.ndim);
  Shape shape, strides;  // No strides mean row-major order, here as in DLPack.
  for (int d = 0; d < x.ndim; ++d) shape.push_back(x.shape[d]);
  for (int d = 0; d < x.ndim && x.strides != nullptr; ++d) {
    require(x.strides[d] >= 0 || shape[d] == 1 || shape.numel() == 0, "from_dlpack: dimension ", d, " of ",
            shape, " has a negative stride; copy the tensor first");
    strides.push_back(std::abs(x.strides[d]));
  }
  return Tensor::borrow(static_cast<std::byte*>(x.data) + x.byte_offset, detail::dtype_from_dlpack(x.dtype),
                        shape, detail::device_from_dlpack(x.device), strides, owner);
}

}  // namespace ft
