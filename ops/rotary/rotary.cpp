#include "flashtape/ops/rotary/rotary.h"

#include <bit>

#include "flashtape/ops/matmul/fp8.h"
#include "flashtape/ops/matmul/matmul.h"
#include "flashtape/ops/reduce/sum.h"
#include "flashtape/ops/rotary/formulas.h"
#include "flashtape/ops/rotary/heads_product.h"
#include "flashtape/ops/rotary/norm_and_rotate.h"
#include "flashtape/ops/view/view.h"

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
PackedHeads<T> packed_heads(const Shape& qkv, int kv_heads, const Tensor& x, const Tensor& q_weight,
                            const Tensor& k_weight, const Tensor& table, double epsilon) {
  return {.tokens = qkv[0] * qkv[1],
          .table_rows = table.numel() / table.dim(-1),
          .heads = static_cast<int>(qkv[2]),
          .kv_heads = kv_heads,
          .half = static_cast<int>(qkv[3] / 2),
          .epsilon = static_cast<Real<T>>(epsilon),
          .x = x.data<T>(),
          .q_weight = q_weight.data<T>(),
          .k_weight = k_weight.data<T>(),
          .table = table.data<Real<T>>()};
}

struct HeadsGradient {
  Tensor dqkv;
  Tensor weight_sums{};  // [parts, Hq + Hkv, D], if there is a norm

  // The two weights are the op's inputs from `q_weight` on.
  void add_weight_gradients(Backward& pass, int q_weight, int kv_heads) const {
    if (!pass.needs_grad(q_weight) && !pass.needs_grad(q_weight + 1)) return;
    const Tensor of_heads = sum_to(weight_sums, weight_sums.shape().without(0));
    const int64_t q_heads = of_heads.dim(0) - kv_heads;
    add_broadcast_grad(pass, q_weight, of_heads.slice(0, 0, q_heads));
    add_broadcast_grad(pass, q_weight + 1, of_heads.slice(0, q_heads, q_heads + kv_heads));
  }
};

// `x` has the heads as they were before the norm.
HeadsGradient norm_and_rotate_backward(Backward& pass, const Tensor& x, int kv_heads, double epsilon) {
  const Tensor d = pass.own_output_grad();
  const int64_t normed_heads = d.dim(2) - kv_heads;
  // On the GPU a thread takes 16 elements of a part, and this many threads run at once.
  const int64_t most =
      d.device() == Device::cuda ? 512 * 16 * gpu::target().multiprocessors / (normed_heads * d.dim(3)) : 32;
  const int64_t parts = std::max<int64_t>(1, std::min(d.dim(0) * d.dim(1) / 8, most));
  const Tensor sums = Tensor::empty({parts, normed_heads, d.dim(3)}, accumulator_of(d.dtype()), d.device());
  dispatch_floating(d.dtype(), [&]<class T>() {
    const PackedHeads<T> in = packed_heads<T>(d.shape(), kv_heads, x, pass.saved("q_weight"),
                                              pass.saved("k_weight"), pass.saved("table"), epsilon);
    run_as<T>(d.device(), NormAndRotateBackward<T>{in, static_cast<int>(x.dim(2)), d.mutable_data<T>(), parts,
                                                   sums.mutable_data<Real<T>>()});
  });
  return {d, sums};
}

void check_packed_heads(const char* op, const Var& qkv, int64_t kv_heads, const Tensor& table) {
  check_heads_and_table(op, qkv, table);
  require(can_norm_and_rotate(qkv.dim(3)), op, ": the head size must be 16, 32, 64, 128 or 256, got ",
          qkv.dim(3));
  require(1 <= kv_heads && 2 * kv_heads < qkv.dim(2), op, ": ", kv_heads, " heads of k and of v do not fit ",
          qkv.shape());
}

Tensor checked_norm_weight(const char* op, const Var& qkv, const Var& weight) {
  require_alike(op, qkv.value(), weight.value());
  require(weight.shape() == Shape{qkv.dim(3)}, op, ": a weight is ", weight.shape(),
          ", but must match the last dimension of ", qkv.shape());
  return dense(weight.value());
}

Var rotate_in_product(const Var& x, const Var& weight, const Var& bias, const Shape& heads, int kv_heads,
                      const Tensor& table, const QkNorm& norm) {
  constexpr const char* kOp = "linear_and_rotate";
  enum Input { kX, kWeight, kBias, kQWeight };
  const LinearInputs in(kOp, x, weight, bias, {}, Fp8Products::takes(weight));
  const std::vector<Var> inputs{x, weight, bias, norm.q_weight, norm.k_weight};
  HeadsProduct kernel{.product = {in.x, in.weight.t()},
                      .kv_heads = kv_heads,
                      .epsilon = static_cast<float>(norm.epsilon),
                      .bias = bias.defined() ? dense(in.bias) : Tensor(),
                      .y = in.empty_result().reshape(heads)};
  check_packed_heads(kOp, kernel.y, kv_heads, table);
  kernel.table = dense(table);
  if (norm.q_weight.defined()) {
    kernel.q_weight = checked_norm_weight(kOp, kernel.y, norm.q_weight);
    kernel.k_weight = checked_norm_weight(kOp, kernel.y, norm.k_weight);
    if (Tape::records(inputs))
      kernel.qk = Tensor::empty(heads.with(2, heads[2] - kv_heads), x.dtype(), x.device());
  }
  run_fused_product(kernel);

  const auto derivative = [kv_heads, epsilon = norm.epsilon](Backward& pass) {
    const Tensor &dy = pass.output_grad(), &qk = pass.saved("qk");
    const HeadsGradient d =
        qk.defined()
            ? norm_and_rotate_backward(pass, qk, kv_heads, epsilon)
            : HeadsGradient{turn(dy, pass.saved("table"), static_cast<int>(dy.dim(2)) - kv_heads, -1)};
    const Tensor rows = d.dqkv.reshape({dy.dim(0) * dy.dim(1), -1});
    linear_backward(pass, rows, [&] {
      add_broadcast_grad(pass, kBias, rows);
      d.add_weight_gradients(pass, kQWeight, kv_heads);
    });
  };
  return record(kOp, inputs, kernel.y,
                {{"x", in.x.by_columns},
                 {"weight", in.weight.by_columns},
                 {"qk", kernel.qk},
                 {"q_weight", kernel.q_weight},
                 {"k_weight", kernel.k_weight},
                 {"table", kernel.table},
                 {"x scale", in.x.scale},
                 {"weight scale", in.weight.scale}},
                derivative);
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
  check_packed_heads(kOp, qkv, kv_heads, table);
  const Tensor q = checked_norm_weight(kOp, qkv, q_weight), k = checked_norm_weight(kOp, qkv, k_weight);
  const Tensor x = dense(qkv.value()), rows = dense(table), y = Tensor::like(x);
  const auto kv = static_cast<int>(kv_heads);
  dispatch_floating(x.dtype(), [&]<class T>() {
    run_as<T>(x.device(),
              NormAndRotate<T>{packed_heads<T>(x.shape(), kv, x, q, k, rows, epsilon), y.mutable_data<T>()});
  });
  return record(kOp, {qkv, q_weight, k_weight}, y,
                {{"qkv", x}, {"q_weight", q}, {"k_weight", k}, {"table", rows}},
                [kv, epsilon](Backward& pass) {
                  const HeadsGradient d = norm_and_rotate_backward(pass, pass.saved("qkv"), kv, epsilon);
                  d.add_weight_gradients(pass, 1, kv);
                  pass.add_grad(0, d.dqkv);
                });
}

Var linear_and_rotate(const Var& x, const Var& weight, const Var& bias, int64_t kv_heads, const Tensor& table,
                      const QkNorm& norm) {
  require(
      x.rank() == 3 && weight.rank() == 2 && table.defined() && table.rank() >= 2 &&
          can_norm_and_rotate(table.dim(-1)) && weight.dim(0) % table.dim(-1) == 0,
      "linear_and_rotate: expected x [B, T, C], weight [H D, C] and a table [..., D] with D 16, 32, 64, 128 "
      "or 256, got ",
      x.shape(), ", ", weight.shape(), " and ", table);
  const Shape heads{x.dim(0), x.dim(1), weight.dim(0) / table.dim(-1), table.dim(-1)};
  require(1 <= kv_heads && 2 * kv_heads < heads[2], "linear_and_rotate: ", kv_heads,
          " heads of k and of v do not fit ", heads);
  require(norm.q_weight.defined() == norm.k_weight.defined(), "linear_and_rotate: a norm needs both weights");
  if (FusedProduct::pays(x.value(), weight.value()))
    return rotate_in_product(x, weight, bias, heads, static_cast<int>(kv_heads), table, norm);
  const Var qkv = reshape(linear(x, weight, bias), heads);
  if (!norm.q_weight.defined()) return rotate(qkv, table, heads[2] - kv_heads);
  return rms_norm_and_rotate(qkv, kv_heads, norm.q_weight, norm.k_weight, table, norm.epsilon);
}

}  // namespace ft
