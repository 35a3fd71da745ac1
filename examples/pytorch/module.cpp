// Fused attention as a Python module. Tensors come and go as DLPack's capsules, so nothing is copied.
#include <flashtape/cuda.h>
#include <flashtape/dlpack.h>
#include <flashtape/engine.h>
#include <pybind11/pybind11.h>

namespace py = pybind11;

namespace {

// By DLPack's convention, the receiver renames a capsule, so that its maker no longer frees the tensor.
ft::Tensor take(py::capsule capsule) {
  auto* managed = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
  if (managed == nullptr) throw py::error_already_set();
  capsule.set_name("used_dltensor");
  return ft::from_dlpack(managed);
}

py::capsule give(const ft::Tensor& tensor) {
  return py::capsule(ft::to_dlpack(tensor), "dltensor", [](PyObject* capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor") == 0) return;
    auto* never_taken = static_cast<DLManagedTensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
    never_taken->deleter(never_taken);
  });
}

ft::AttentionOptions options(bool causal) {
  return {.causal = causal ? ft::Causal::top_left : ft::Causal::none};
}

py::tuple forward(bool causal, const py::capsule& q, const py::capsule& k, const py::capsule& v) {
  const ft::AttentionState state = ft::attention_forward(take(q), take(k), take(v), options(causal));
  return py::make_tuple(give(state.o), give(state.m), give(state.l));
}

py::tuple backward(bool causal, const py::capsule& q, const py::capsule& k, const py::capsule& v,
                   const py::capsule& o, const py::capsule& m, const py::capsule& l, const py::capsule& d_o) {
  const ft::AttentionGradients gradients = ft::attention_backward(
      take(q), take(k), take(v), {take(o), take(m), take(l)}, take(d_o), options(causal));
  return py::make_tuple(give(gradients.dq), give(gradients.dk), give(gradients.dv));
}

}  // namespace

PYBIND11_MODULE(flashtape_attention, exports) {
  // NOLINTBEGIN(performance-no-int-to-ptr): PyTorch gives its streams as integers.
  exports.def("set_stream",
              [](uintptr_t stream) { ft::set_cuda_stream(reinterpret_cast<cudaStream_t>(stream)); });
  // NOLINTEND(performance-no-int-to-ptr)
  exports.def("forward", forward);
  exports.def("backward", backward);
}
