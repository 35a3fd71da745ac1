// cuBLASLt is column-major, where a row-major matrix reads as its transpose. So it is asked for c^T = b^T
// a^T.
#include <cublasLt.h>

#include <array>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "flashtape/core/gpu.cuh"
#include "flashtape/ops/matmul/gemm.h"

namespace ft::detail {
namespace {

#define FT_LT_FUNCTION(name)                                                                   \
  [] {                                                                                         \
    require(gpu::why_no_cublas().empty(), gpu::why_no_cublas());                               \
    static auto* const f = gpu::cublas().function<decltype(cublasLt##name)>("cublasLt" #name); \
    return f;                                                                                  \
  }()
#define FT_LT(name, ...) check(FT_LT_FUNCTION(name)(__VA_ARGS__), #name)

void check(cublasStatus_t status, const char* what) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail("cuBLASLt: ", what, ": ", FT_LT_FUNCTION(GetStatusString)(status));
}

cublasLtHandle_t handle() {
  static const cublasLtHandle_t result = [] {
    cublasLtHandle_t created{};
    FT_LT(Create, &created);
    return created;
  }();
  return result;
}

cudaDataType cuda_type(DType dtype) {
  return dtype == DType::f32 ? CUDA_R_32F : dtype == DType::bf16 ? CUDA_R_16BF : CUDA_R_16F;
}

cudaDataType cuda_type(Fp8Format format) {
  static const size_t version = FT_LT_FUNCTION(GetVersion)();
  require(gpu::target().capability >= 90 || version >= 120103,
          "FP8 on Ada needs cuBLASLt 12.1.3, from CUDA 12.1 Update 1, but this is ", version / 10000, '.',
          version / 100 % 100, '.', version % 100, "; install a newer toolkit, or leave --fp8 out");
  return format == Fp8Format::e4m3 ? CUDA_R_8F_E4M3 : CUDA_R_8F_E5M2;
}

// One call: the products along one dimension of the batch. Arrays are in the order c, a, b.
struct Call {
  int32_t count;
  std::array<int64_t, 3> strides;
  std::array<std::byte*, 3> data;
  std::array<uint32_t, 3> alignments;
  const std::byte* residual = nullptr;
};

// Where results must repeat, choices may depend on nothing but the call. A call that adds to c cannot be
// tried out.
bool can_be_timed(const Gemm& g, const Call& call) {
  const double flops = 2.0 * g.m * g.n * g.k * call.count;
  return !deterministic() && !g.accumulate && 1e9 <= flops && flops <= 1e12 && !gpu::is_capturing();
}

// The milliseconds of run(way) for each of `ways`, which take turns.
std::vector<double> time_in_turns(size_t ways, const std::function<void(size_t)>& run) {
  constexpr size_t kRounds = 4;
  std::vector<std::shared_ptr<void>> marks{gpu::mark_time()};
  for (size_t turn = 0; turn < kRounds * ways; ++turn) {
    for (int repeat = 0; repeat < 3; ++repeat) run(turn % ways);
    marks.push_back(gpu::mark_time());
  }
  std::vector<double> ms(ways);
  for (size_t turn = ways; turn + 1 < marks.size(); ++turn)  // the first round loads the kernels
    ms[turn % ways] += gpu::milliseconds_between(marks[turn], marks[turn + 1]);
  return ms;
}

// The descriptors and the algorithm for one kind of call. Plans last as long as the process.
struct Plan {
  Plan(const Gemm& g, const Call& call) {
    FT_LT(MatmulDescCreate, &product, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    set(CUBLASLT_MATMUL_DESC_TRANSA, g.b.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    set(CUBLASLT_MATMUL_DESC_TRANSB, g.a.transposed ? CUBLAS_OP_T : CUBLAS_OP_N);
    if (g.bias != nullptr) set(CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_BIAS);
    if (g.gelu != nullptr) {
      set(CUBLASLT_MATMUL_DESC_EPILOGUE,
          g.bias != nullptr ? CUBLASLT_EPILOGUE_GELU_AUX_BIAS : CUBLASLT_EPILOGUE_GELU_AUX);
      set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD, g.n);
    }
    if (g.fp8) set(CUBLASLT_MATMUL_DESC_FAST_ACCUM, int8_t{g.fp8->short_sums});
    set_addresses(g, call);
    describe(c, cuda_type(g.out), g.m, g.n, {false, g.n}, call.count, call.strides[0]);
    describe(a, g.fp8 ? cuda_type(g.fp8->a_format) : cuda_type(g.in), g.m, g.k, g.a, call.count,
             call.strides[1]);
    describe(b, g.fp8 ? cuda_type(g.fp8->b_format) : cuda_type(g.in), g.k, g.n, g.b, call.count,
             call.strides[2]);

    cublasLtMatmulPreference_t wishes;
    FT_LT(MatmulPreferenceCreate, &wishes);
    const auto wish = [&](cublasLtMatmulPreferenceAttributes_t what, auto value) {
      FT_LT(MatmulPreferenceSetAttribute, wishes, what, &value, sizeof(value));
    };
    wish(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, g.workspace.bytes());
    wish(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, uint32_t{CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE});
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, call.alignments[2]);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, call.alignments[1]);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, call.alignments[0]);
    wish(CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, call.alignments[0]);
    const cublasStatus_t status = FT_LT_FUNCTION(MatmulAlgoGetHeuristic)(
        handle(), product, b, a, c, c, wishes, int(candidates.size()), candidates.data(), &found);
    FT_LT(MatmulPreferenceDestroy, wishes);
    if (status != CUBLAS_STATUS_SUCCESS) found = 0;
    if (g.residual != nullptr) leave_out_large_clusters();
    if (g.gelu != nullptr) return;  // which has another way
    check(status, "MatmulAlgoGetHeuristic");
    require(found >= 1, "cuBLASLt has no algorithm for a ", g.m, " x ", g.k, " x ", g.n, " product in ",
            g.fp8 ? "FP8" : name_of(g.in));
  }

  void run(const Gemm& g, const Call& call, size_t candidate = 0) {
    void* result = set_addresses(g, call);
    const float alpha = float(g.scale), beta = g.accumulate || g.residual != nullptr ? 1 : 0;
    FT_LT(Matmul, handle(), product, &alpha, call.data[2], b, call.data[1], a, &beta,
          g.residual != nullptr ? call.residual : result, c, result, c, &candidates[candidate].algo,
          g.workspace.mutable_raw(), g.workspace.bytes(), gpu::stream());
  }

  // In cuBLASLt 13.1 on Hopper, kernels that read a residual and run in clusters of 2 x 2 or 2 x 4 blocks now
  // and then give wrong tiles, if another process shares the GPU. Those with pairs of blocks do not.
  void leave_out_large_clusters() {
    const auto has_small_cluster = [](const cublasLtMatmulHeuristicResult_t& candidate) {
      uint16_t shape = CUBLASLT_CLUSTER_SHAPE_AUTO;
      size_t written = 0;
      FT_LT(MatmulAlgoConfigGetAttribute, &candidate.algo, CUBLASLT_ALGO_CONFIG_CLUSTER_SHAPE_ID, &shape,
            sizeof(shape), &written);
      return shape == CUBLASLT_CLUSTER_SHAPE_AUTO || shape == CUBLASLT_CLUSTER_SHAPE_1x1x1 ||
             shape == CUBLASLT_CLUSTER_SHAPE_2x1x1 || shape == CUBLASLT_CLUSTER_SHAPE_1x2x1;
    };
    const auto end = std::stable_partition(candidates.begin(), candidates.begin() + found, has_small_cluster);
    if (end != candidates.begin()) found = int(end - candidates.begin());
  }

  // Puts the fastest candidate first. Without timing, the heuristic's own order stays.
  void tune(const Gemm& g, const Call& call) {
    if (found < 2 || !can_be_timed(g, call)) return;
    const std::vector<double> ms = time_in_turns(found, [&](size_t candidate) { run(g, call, candidate); });
    std::swap(candidates[0], candidates[std::min_element(ms.begin(), ms.end()) - ms.begin()]);
  }

  // Returns what the library calls the result. Where that is GELU's, c is its "auxiliary" output.
  void* set_addresses(const Gemm& g, const Call& call) {
    if (g.bias != nullptr) set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, g.bias);
    if (g.fp8) {
      set(CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, g.fp8->b_scale);
      set(CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, g.fp8->a_scale);
    }
    if (g.gelu == nullptr) return call.data[0];
    set(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, call.data[0]);
    return g.gelu;
  }

  template <class Value>
  void set(cublasLtMatmulDescAttributes_t what, Value value) {
    FT_LT(MatmulDescSetAttribute, product, what, &value, sizeof(value));
  }

  static void describe(cublasLtMatrixLayout_t& out, cudaDataType type, int64_t rows, int64_t columns,
                       Gemm::Layout layout, int32_t count, int64_t stride) {
    if (!layout.transposed) std::swap(rows, columns);
    FT_LT(MatrixLayoutCreate, &out, type, rows, columns, layout.leading);
    FT_LT(MatrixLayoutSetAttribute, out, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, 4);
    FT_LT(MatrixLayoutSetAttribute, out, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride, 8);
  }

  cublasLtMatmulDesc_t product;
  cublasLtMatrixLayout_t a, b, c;
  std::array<cublasLtMatmulHeuristicResult_t, 8> candidates;  // the first is used
  int found = 0;
  std::optional<bool> gelu_inside;  // once it is decided
};

Plan& plan_for(const Gemm& g, const Call& call) {
  static std::map<std::array<int64_t, 19>, Plan> plans;
  const std::array<int64_t, 19> key{
      4 * deterministic() + 2 * (g.gelu != nullptr) + (g.residual != nullptr),
      g.fp8 ? 4 * int(g.fp8->a_format) + 2 * int(g.fp8->b_format) + g.fp8->short_sums : -1,
      g.m,
      g.n,
      g.k,
      g.a.transposed,
      g.a.leading,
      g.b.transposed,
      g.b.leading,
      int64_t(g.in),
      int64_t(g.out),
      g.bias != nullptr,
      call.count,
      call.strides[0],
      call.strides[1],
      call.strides[2],
      call.alignments[0],
      call.alignments[1],
      call.alignments[2]};
  const auto [plan, is_new] = plans.try_emplace(key, g, call);
  if (is_new) plan->second.tune(g, call);
  return plan->second;
}

void multiply(const Gemm& g, const Call& call) {
  static std::mutex mutex;
  const std::lock_guard lock(mutex);
  Plan& plan = plan_for(g, call);
  if (g.gelu == nullptr) return plan.run(g, call);

  const auto run_with_gelu = [&](bool inside) {
    if (inside) return plan.run(g, call);
    Gemm plain = g;
    plain.gelu = nullptr;
    plan_for(plain, call).run(plain, call);
    g.gelu_pass();
  };
  if (!plan.gelu_inside) {
    std::function<std::vector<double>()> time_both;
    if (can_be_timed(g, call))
      time_both = [&] { return time_in_turns(2, [&](size_t way) { run_with_gelu(way == 0); }); };
    plan.gelu_inside = applies_gelu_inside(plan.found > 0, time_both);
  }
  run_with_gelu(*plan.gelu_inside);
}

}  // namespace

// The library batches along one evenly spaced dimension. It gets the longest, and this loops over the others.
void Gemm::cuda() const {
  constexpr int64_t kMostInACall = 32768;  // some of its kernels spend a 16-bit grid dimension on the batch
  const int longest = int(std::max_element(batch.sizes, batch.sizes + batch.rank) - batch.sizes);
  const int64_t length = batch.sizes[longest];
  const int64_t leading[3] = {n, a.leading, b.leading};
  Walk others = batch;
  others.sizes[longest] = 1;
  for (int64_t index = 0; index < batch.count() / length; ++index) {
    int64_t at[3];
    others.locate(index, at);
    for (int64_t first = 0; first < length; first += kMostInACall) {
      Call call{int32_t(std::min(kMostInACall, length - first)), {}, {}, {}};
      for (int i = 0; i < 3; ++i) {
        const int64_t size = int64_t(size_of(i == 0 ? out : in));
        call.strides[i] = batch.strides[longest][i];
        call.data[i] = static_cast<std::byte*>(batch.data[i]) + (at[i] + first * call.strides[i]) * size;
        const uint64_t bits = reinterpret_cast<uintptr_t>(call.data[i]) |
                              (call.strides[i] | leading[i]) * size |
                              (i == 0 ? reinterpret_cast<uintptr_t>(residual) : 0) | 256;
        call.alignments[i] = uint32_t(bits & -bits);
      }
      if (residual != nullptr)
        call.residual =
            static_cast<const std::byte*>(residual) + (call.data[0] - static_cast<std::byte*>(batch.data[0]));
      multiply(*this, call);
    }
  }
}

}  // namespace ft::detail
