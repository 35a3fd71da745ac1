// The passes before and after a tensor-core backward kernel. In both, a thread has 8 elements of one row.
#include "flashtape/ops/attention/scores.cuh"
#include "flashtape/ops/attention/tensor_core.cuh"

namespace ft::detail::gpu {
namespace {

template <int kLanes>
struct Place {
  __device__ explicit Place(const FusedCall& call)
      : row(global_thread() / kLanes),
        column(threadIdx.x % kLanes * 8),
        valid(row < call.statistics() && column < call.dim) {
    const int64_t matrix = row / call.query_rows;
    position = int(row - matrix * call.query_rows);
    sequence = int(unsigned(matrix) / call.heads);
    head = int(unsigned(matrix) % call.heads);
  }

  template <class T>
  __device__ T* in(const Strided& x) const {
    return x.at<T>(sequence, position, head) + column;
  }

  int64_t row;
  int column;
  bool valid;
  int sequence, position, head;
};

template <class T, int kLanes>
__global__ void prepare(const __grid_constant__ FusedCall call, BackwardWorkspace workspace) {
  const Place<kLanes> at(call);
  float delta = 0;
  if (at.valid) {
    const auto o = load<8>(at.template in<T>(call.o));
    const auto d_o = load<8>(at.template in<T>(call.d_o));
    unrolled<8>([&](int i) { delta += widen(o.at[i]) * widen(d_o.at[i]); });
    store(workspace.dq + at.row * call.dim + at.column, Pack<float, 8>{});
  }
  delta = warp_reduce<kLanes>(delta, Plus());
  if (!at.valid || at.column != 0) return;
  const float l = static_cast<const float*>(call.l)[at.row];
  const float m = l == 0 ? 0 : static_cast<const float*>(call.m)[at.row];
  const float shift = fabsf(m) > kHugeScore ? m : 0;
  float* terms = workspace.terms + at.row;
  terms[RowTerms<32>::kShift * call.statistics()] = shift;
  terms[RowTerms<32>::kOffset * call.statistics()] = l == 0 ? 0 : (shift - m) * kLog2E - log2f(l);
  terms[RowTerms<32>::kDelta * call.statistics()] = delta;
  if (workspace.turns != nullptr) workspace.turns[at.row] = 0;
}

template <class T, int kLanes>
__global__ void round_dq(const __grid_constant__ FusedCall call, BackwardWorkspace workspace, float scale) {
  const Place<kLanes> at(call);
  if (!at.valid) return;
  const auto sums = load<8>(workspace.dq + at.row * call.dim + at.column);
  Pack<T, 8> dq;
  unrolled<8>([&](int i) { dq.at[i] = narrow<T>(sums.at[i] * scale); });
  store(at.template in<T>(call.dq), dq);
}

}  // namespace

void with_backward_workspace(const FusedCall& call,
                             const std::function<void(const BackwardWorkspace&)>& kernel) {
  const int64_t rows = call.statistics();
  const Tensor terms = Tensor::empty({RowTerms<32>::kCount, rows}, DType::f32, Device::cuda);
  const Tensor dq = Tensor::empty({rows, call.dim}, DType::f32, Device::cuda);
  const Tensor turns = Tensor::empty({deterministic() ? rows : 0}, DType::i32, Device::cuda);
  const BackwardWorkspace workspace{terms.mutable_data<float>(), dq.mutable_data<float>(),
                                    turns.mutable_data<int>()};
  dispatch_kernel<32, 64, 128>(call, [&]<class T, int D, bool>() {
    launch(prepare<T, D / 8>, threads_for(rows * (D / 8)), call, workspace);
    kernel(workspace);
    launch(round_dq<T, D / 8>, threads_for(rows * (D / 8)), call, workspace, float(call.scale));
  });
}

}  // namespace ft::detail::gpu
