#include "flashtape/ops/rotary/rotary.h"

#include <bit>

#include "flashtape/ops/reduce/sum.h"
#include "flashtape/ops/rotary/formulas.h"
#include "flashtape/ops/rotary/norm_and_rotate.h"

namespace ft {

using namespace detail;

namespace {

Tensor turn(const Tensor& input, const Tensor& table, int turned, int direction) {
  const Tensor x = dense(input);
  Tensor y = Tensor::like(x);
  const auto heads = static_cast<int>(x.dim(2)), half = static_cast<int>(x.dim(3) / 2);
  dispatch_floating(x.dtype(), [&]<class T>() {
    const auto launch = [&]<int V>() {
      const RotatePairs<T, V> formula{heads,
                                      turned,
                                      half,
                                      table.numel() / table.dim(-1),
                                      Real<T>(direction),
                                      x.data<T>(),
                                      table.data<Real<T>>(),
                                      y.mutable_data<T>()};
      run_as<T>(x.device(), Each<RotatePairs<T, V>>{x.numel() / (2 * V), formula});
    };
    half % 8 == 0 ? launch.template operator()<8>() : launch.template operator()<1>();
  });
  return y;
}

void check_heads_and_table(const char* op, const Var& x, const Tensor& table) {
  require_floating(op, x.value());
  require(x.rank() == 4 && x.dim(3) >= 2 && x.dim(3) % 2 == 0 && x.shape().numel(2) < 1 << 30, op,
          ": expected x [B, T, H, D] with D even, got ", x.shape());
  const Shape each = x.shape().without(2);
  require(table.defined() && table.dtype() == accumulator_of(x.dtype()) && table.device() == x.device() &&
              (table.shape() == each || table.shape() == each.with(0, 1) || table.shape() == each.without(0)),
          op, ": a table of ", table, " does not fit x, ", x.value());
}

template <class T>
PackedHeads<T> packed_heads(const Tensor& qkv, int kv_heads, const Tensor& q_weight, const Tensor& k_weight,
                            const Tensor& table, double epsilon) {
  return {.tokens = qkv.dim(0) * qkv.dim(1),
          .table_rows = table.numel() / table.dim(-1),
          .heads = static_cast<int>(qkv.dim(2)),
          .kv_heads = kv_heads,
          .half = static_cast<int>(qkv.dim(3) / 2),
          .epsilon = static_cast<Real<T>>(epsilon),
          .x = qkv.data<T>(),
          .q_weight = q_weight.data<T>(),
          .k_weight = k_weight.data<T>(),
          .table = table.data<Real<T>>()};
}

template <class T>
void norm_and_rotate_backward(Backward& pass, int kv_heads, double epsilon) {
  const Tensor &qkv = pass.saved("qkv"), dy = dense(pass.output_grad()), dx = Tensor::like(qkv);
  const PackedHeads<T> in = packed_heads<T>(qkv, kv_heads, pass.saved("q_weight"), pass.saved("k_weight"),
                                            pass.saved("table"), epsilon);
  // On the GPU a thread takes 16 elements of a part, and this many threads fill an H100 twice.
  constexpr int64_t kGpuThreads = 2 * 132 * 512;
  const int64_t most = qkv.device() == Device::cuda ? kGpuThreads * 16 / qkv.shape().numel(2) + 1 : 32;
  const int64_t parts = std::clamp<int64_t>(in.tokens / 8, 1, most);
  const Tensor sums = Tensor::empty({parts, qkv.dim(2), qkv.dim(3)}, dtype_of<Real<T>>(), qkv.device());
  run_as<T>(qkv.device(), NormAndRotateBackward<T>{in, dy.data<T>(), dx.mutable_data<T>(), parts,
                                                   sums.mutable_data<Real<T>>()});
  pass.add_grad(0, dx);
  if (!pass.needs_grad(1) && !pass.needs_grad(2)) return;
  const Tensor of_heads = sum_to(sums, sums.shape().without(0));
  const int q_heads = in.heads - 2 * kv_heads;
  add_broadcast_grad(pass, 1, of_heads.slice(0, 0, q_heads));
  add_broadcast_grad(pass, 2, of_heads.slice(0, q_heads, q_heads + kv_heads));
}

}  // namespace

void RopeScaling::check() const {
  require(factor > 0 && std::isfinite(factor), "RoPE's scaling factor must be positive, got ", factor);
  require(original_context >= 0 && 0 < slow_turns && slow_turns < fast_turns && std::isfinite(fast_turns),
          "RoPE's scaling needs a low frequency factor over 0 and under the high one, got ", slow_turns,
          " and ", fast_turns);
}

Tensor rotary_table(const Tensor& positions, int64_t dim, double theta, DType dtype,
                    const RopeScaling& scaling) {
  scaling.check();
  require(positions.defined() && positions.dtype() == DType::i32 && dim >= 2 && dim % 2 == 0 && theta > 0,
          "rotary_table: expected i32 positions, an even head size and a positive theta, got ", positions,
          ", ", dim, " and ", theta);
  const Tensor at = positions.contiguous();
  Shape shape = at.shape();
  shape.push_back(dim);
  Tensor table = Tensor::empty(shape, accumulator_of(dtype), at.device());
  dispatch_floating(dtype, [&]<class T>() {
    using R = Real<T>;
    const RotaryTable<R> formula{dim / 2,
                                 theta,
                                 scaling.factor,
                                 static_cast<double>(scaling.original_context),
                                 scaling.slow_turns,
                                 scaling.fast_turns,
                                 at.data<int32_t>(),
                                 table.mutable_data<R>()};
    run_as<R>(at.device(), Each<RotaryTable<R>>{table.numel() / 2, formula});
  });
  return table;
}

// A rotation's transpose is the rotation back.
Var rotate(const Var& x, const Tensor& table, std::optional<int64_t> heads) {
  check_heads_and_table("rotate", x, table);
  const int64_t turned = heads.value_or(x.dim(2));
  require(0 <= turned && turned <= x.dim(2), "rotate: cannot turn ", turned, " heads of ", x.shape());
  const Tensor rows = dense(table);
  return record("rotate", {x}, turn(x.value(), rows, static_cast<int>(turned), 1), {{"table", rows}},
                [turned](Backward& pass) {
                  pass.add_grad(0,
                                turn(pass.output_grad(), pass.saved("table"), static_cast<int>(turned), -1));
                });
}

bool can_norm_and_rotate(int64_t head_size) {
  return 16 <= head_size && head_size <= 256 && std::has_single_bit(static_cast<uint64_t>(head_size));
}

Var rms_norm_and_rotate(const Var& qkv, int64_t kv_heads, const Var& q_weight, const Var& k_weight,
                        const Tensor& table, double epsilon) {
  constexpr const char* kOp = "rms_norm_and_rotate";
  check_heads_and_table(kOp, qkv, table);
  require(can_norm_and_rotate(qkv.dim(3)), kOp, ": the head size must be 16, 32, 64, 128 or 256, got ",
          qkv.dim(3));
  require(1 <= kv_heads && 2 * kv_heads < qkv.dim(2), kOp, ": ", kv_heads, " heads of k and of v do not fit ",
          qkv.shape());
  for (const Var& weight : {q_weight, k_weight}) {
    require_alike(kOp, qkv.value(), weight.value());
    require(weight.shape() == Shape{qkv.dim(3)}, kOp, ": a weight is ", weight.shape(),
            ", but must match the last dimension of ", qkv.shape());
  }
  const Tensor x = dense(qkv.value()), q = dense(q_weight.value()), k = dense(k_weight.value()),
               rows = dense(table), y = Tensor::like(x);
  const auto kv = static_cast<int>(kv_heads);
  dispatch_floating(x.dtype(), [&]<class T>() {
    run_as<T>(x.device(), NormAndRotate<T>{packed_heads<T>(x, kv, q, k, rows, epsilon), y.mutable_data<T>()});
  });
  return record(kOp, {qkv, q_weight, k_weight}, y,
                {{"qkv", x}, {"q_weight", q}, {"k_weight", k}, {"table", rows}},
                [kv, epsilon](Backward& pass) {
                  dispatch_floating(pass.saved("qkv").dtype(),
                                    [&]<class T>() { norm_and_rotate_backward<T>(pass, kv, epsilon); });
                });
}

}  // namespace ft
