// The fused op on the tape. It saves q, k, v, o and the row statistics m and l; backward rebuilds each tile
// of the probabilities as exp(score - m) / l, so nothing of size Tq x Tk ever exists.
#include "flashtape/ops/attention/attention.h"

#include "flashtape/autograd/tape.h"
#include "flashtape/ops/attention/problem.h"
#include "flashtape/ops/view/view.h"

namespace ft {

using namespace detail;

namespace {

struct Qkv {
  Tensor q, k, v;
};

// The head ranges of q, k and v in a packed tensor, or in its gradient.
Qkv unpack(const Tensor& qkv, int64_t kv_heads) {
  const int64_t heads = qkv.dim(-2) - 2 * kv_heads;
  return {qkv.slice(-2, 0, heads), qkv.slice(-2, heads, heads + kv_heads),
          qkv.slice(-2, heads + kv_heads, qkv.dim(-2))};
}

// The tensor-core kernels copy 16 bytes at a time. Other layouts are copied first, in linear space.
Tensor readable(const Tensor& x, const Problem& p) {
  bool aligned = x.strides()[-1] == 1 && reinterpret_cast<uintptr_t>(x.raw()) % 16 == 0;
  for (int d = 0; d + 1 < x.rank(); ++d)
    aligned = aligned && (x.dim(d) == 1 || (x.strides()[d] % 8 == 0 && x.strides()[d] > 0));
  return aligned || p.backend == Backend::tiled ? x : x.clone();
}

Shape statistics_shape(const Problem& p) {
  return p.packed() ? Shape{p.heads, p.query_rows} : Shape{p.batch, p.heads, p.query_rows};
}

// A kernel's arguments, and the copies that they may point into.
struct Arguments {
  Arguments(const Problem& p, const Qkv& in) : call{p, {}, {}, {}, {}, {}, {}, {}, {}, nullptr, nullptr} {
    call.q = read(in.q);
    call.k = read(in.k);
    call.v = read(in.v);
  }

  Strided read(const Tensor& x) { return strided(held.emplace_back(readable(x, call))); }

  void set_state(const AttentionState& state) {
    call.o = read(state.o);
    call.m = const_cast<void*>(state.m.raw());
    call.l = const_cast<void*>(state.l.raw());
  }

  FusedCall call;
  std::vector<Tensor> held;
};

AttentionState fused_forward(const Problem& p, const Qkv& in) {
  AttentionState state{Tensor::like(in.q), {}, {}, p.dropout.stream};
  {
    const Scope scope(kSoftmaxScope);
    state.m = Tensor::empty(statistics_shape(p), accumulator_of(p.dtype), p.device);
    state.l = Tensor::like(state.m);
  }
  Arguments arguments(p, in);
  arguments.set_state(state);
  switch (p.backend) {
    case Backend::tiled: tiled_forward(arguments.call); break;
    case Backend::flash2: run(p.device, Flash2Forward{arguments.call}); break;
    default: run(p.device, Flash3Forward{arguments.call});
  }
  return state;
}

void fused_backward(Problem p, const Qkv& in, AttentionState state, const Tensor& d_o, const Qkv& grads) {
  if (p.backend == Backend::flash3_fp8) {  // rows of P sum to 1 only under the m and l of the same scores
    p.backend = Backend::flash3;
    state = fused_forward(p, in);
  }
  Arguments arguments(p, in);
  arguments.set_state(state);
  FusedCall& call = arguments.call;
  call.d_o = arguments.read(d_o);
  call.dq = strided(grads.q);
  call.dk = strided(grads.k);
  call.dv = strided(grads.v);
  switch (p.backend) {
    case Backend::tiled: return tiled_backward(call);
    case Backend::flash2: return run(p.device, Flash2Backward{call});
    default: return run(p.device, Flash3Backward{call});
  }
}

Problem start(const Qkv& in, const AttentionOptions& options) {
  Problem p = make_problem(in.q, in.k, in.v, options);
  if (p.dropout.threshold > 0) p.dropout.stream = random::next_stream(p.device);
  return p;
}

// `inputs` is q, k and v, or the one packed tensor that they are views of.
Var record_fused(const std::vector<Var>& inputs, const Qkv& in, const Problem& p,
                 const AttentionOptions& options) {
  const AttentionState state = fused_forward(p, in);
  const auto derivative = [p, packed = inputs.size() == 1](Backward& pass) {
    const Qkv saved{pass.saved("q"), pass.saved("k"), pass.saved("v")};
    const auto grad = [&](int input) { return Tensor::empty(pass.input_shape(input), p.dtype, p.device); };
    const Tensor first = grad(0);
    const Qkv grads = packed ? unpack(first, p.kv_heads) : Qkv{first, grad(1), grad(2)};
    fused_backward(p, saved, {pass.saved("o"), pass.saved("m"), pass.saved("l")}, pass.output_grad(), grads);
    pass.add_grad(0, first);
    if (packed) return;
    pass.add_grad(1, grads.k);
    pass.add_grad(2, grads.v);
  };
  // The problem points into the offsets, so they must stay alive.
  const auto offsets = [](const std::optional<Sequences>& s) { return s ? s->device_offsets() : Tensor(); };
  return record("attention", inputs, state.o,
                {{"q", in.q},
                 {"k", in.k},
                 {"v", in.v},
                 {"o", state.o},
                 {"m", state.m},
                 {"l", state.l},
                 {"query_offsets", offsets(options.query_sequences)},
                 {"key_offsets", offsets(options.key_sequences)}},
                derivative);
}

void require_fused(const char* op, const AttentionOptions& options) {
  require(options.backend != Backend::unfused, op, ": the unfused backend has no m and l; call attention()");
}

}  // namespace

Var attention(const Var& q, const Var& k, const Var& v, const AttentionOptions& options) {
  const Scope scope("attention");
  const Qkv in{q.value(), k.value(), v.value()};
  const Problem p = start(in, options);
  return p.backend == Backend::unfused ? unfused_attention(q, k, v, p, options)
                                       : record_fused({q, k, v}, in, p, options);
}

Var packed_attention(const Var& qkv, int64_t kv_heads, const AttentionOptions& options) {
  require(qkv.rank() >= 3 && kv_heads >= 1 && qkv.dim(-2) / 3 >= kv_heads,
          "packed_attention: expected [B, T, Hq + 2 Hkv, D] with Hq >= Hkv = ", kv_heads, " >= 1, got ",
          qkv.shape());
  if (options.backend == Backend::unfused) {
    const int64_t heads = qkv.dim(-2) - 2 * kv_heads;
    return attention(slice(qkv, -2, 0, heads), slice(qkv, -2, heads, heads + kv_heads),
                     slice(qkv, -2, heads + kv_heads, qkv.dim(-2)), options);
  }
  const Scope scope("attention");
  const Qkv in = unpack(qkv.value(), kv_heads);
  return record_fused({qkv}, in, start(in, options), options);
}

void detail::quantize_only(const Tensor& q, const Tensor& k, const Tensor& v,
                           const AttentionOptions& options) {
  const Arguments arguments(make_problem(q, k, v, options), {q, k, v});
  run(q.device(), Fp8Quantization{arguments.call});
}

size_t attention_saved_bytes(Device device) {
  const std::string scope = join("attention/", kSoftmaxScope);
  size_t bytes = 0;
  for (const memory::Holding& holding : memory::holdings(device)) {
    if (holding.role == Role::saved && holding.scope.ends_with(scope)) bytes += holding.bytes;
  }
  return bytes;
}

AttentionState attention_forward(const Tensor& q, const Tensor& k, const Tensor& v,
                                 const AttentionOptions& options) {
  require_fused("attention_forward", options);
  const Scope scope("attention");
  return fused_forward(start({q, k, v}, options), {q, k, v});
}

AttentionGradients attention_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                                      const AttentionState& state, const Tensor& d_o,
                                      const AttentionOptions& options) {
  constexpr const char* kOp = "attention_backward";
  require_fused(kOp, options);
  const Scope scope("attention");
  Problem p = make_problem(q, k, v, options);
  p.dropout.stream = state.dropout;
  require(p.dropout.threshold == 0 || state.dropout.step != nullptr, kOp, ": forward ran without dropout");
  for (const Tensor& x : {state.o, d_o}) {
    require_alike(kOp, q, x);
    require(x.shape() == q.shape(), kOp, ": o and its gradient must be shaped like q, ", q.shape(), ", got ",
            x);
  }
  for (const Tensor& x : {state.m, state.l}) {
    require(
        x.shape() == statistics_shape(p) && x.dtype() == accumulator_of(p.dtype) && x.device() == p.device,
        kOp, ": expected m and l of ", accumulator_of(p.dtype), " ", statistics_shape(p), " on ", p.device,
        ", got ", x);
  }
  const Qkv grads{Tensor::like(q), Tensor::like(k), Tensor::like(v)};
  fused_backward(p, {q, k, v}, {state.o, state.m.contiguous(), state.l.contiguous()}, d_o, grads);
  return {grads.q, grads.k, grads.v};
}

}  // namespace ft
