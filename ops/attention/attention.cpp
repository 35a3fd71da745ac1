// The fused op on the tape. It saves q, k, v, o and the row statistics m and l; backward rebuilds each tile
// of the probabilities as exp(score - m) / l, so nothing of size Tq x Tk ever exists.
#include "flashtape/ops/attention/attention.h"

#include "flashtape/autograd/observer.h"
#include "flashtape/autograd/tape.h"
#include "flashtape/core/host_values.h"
#include "flashtape/ops/arithmetic/formulas.h"
#include "flashtape/ops/attention/rules/mask_cells.h"
#include "flashtape/ops/attention/rules/relative_bias.h"
#include "flashtape/ops/attention/rules/unseen_keys.h"
#include "flashtape/ops/attention/tensor_core/backward_memory.h"
#include "flashtape/ops/reduce/sum.h"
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

Shape statistics_shape(const Problem& p) {
  return p.packed() ? Shape{p.heads, p.query_rows} : Shape{p.batch, p.heads, p.query_rows};
}

// Of forward, counting the keys of the middle query.
double flops_of(const Problem& p, const Qkv& in) {
  const BandedMatrix scores = BandedMatrix::make(p.queries, p.keys, p.band(p.queries, p.keys));
  const double keys = std::min<double>(scores.columns_of(p.queries / 2).size(), double{p.density} * p.keys);
  return 2.0 * p.batch * p.heads * static_cast<double>(in.q.dim(-1) + in.v.dim(-1)) * p.queries * keys;
}

// If only the band leaves keys unseen, they lie at the ends, and cutting them off costs nothing. Makes that
// the problem, and returns the keys that stay. A bias and dropout need the keys' own numbers.
std::optional<Range> cut_unseen_keys(Problem& p) {
  const ScoreRules& rules = p.rules;
  if (!p.may_have_unseen_keys || p.packed() || rules.has_pattern || rules.mask || rules.bias ||
      p.dropout.threshold > 0)
    return std::nullopt;
  const Range seen = p.sequence(0).scores.columns_of(0, p.queries);
  p.part_shift -= seen.begin;
  p.part_diagonal += p.keys - seen.end;
  p.keys = p.key_rows = seen.size();
  p.may_have_unseen_keys = false;
  return seen;
}

Qkv with_keys(Range keys, const Qkv& x) {
  return {x.q, x.k.slice(1, keys.begin, keys.end), x.v.slice(1, keys.begin, keys.end)};
}

// A kernel's arguments. The tensor-core kernels move 16 bytes at a time, so other layouts, and head sizes
// that are no multiple of 8, go through copies: those are linear in the length.
class Arguments {
 public:
  Arguments(const Problem& p, const Qkv& in) : call{p} {
    inputs_.push_back(find_mask_cells(call));
    const auto [k, v] = without_unseen_keys(call, in.k, in.v);
    inputs_.insert(inputs_.end(), {k, v});
    call.q = read(in.q);
    call.k = read(k);
    call.v = read(v);
  }

  Strided read(const Tensor& x) {
    if (takes(x)) return strided(x);
    const Tensor& copy = inputs_.emplace_back(Tensor::zeros(padded(x), x.dtype(), x.device()));
    copy.slice(-1, 0, x.dim(-1)).copy_from(x);
    return strided(copy);
  }

  Strided write(const Tensor& x) {
    if (takes(x)) return strided(x);
    return strided(outputs_.emplace_back(x, Tensor::empty(padded(x), x.dtype(), x.device())).second);
  }

  void set_statistics(const AttentionState& state) {
    call.m = const_cast<void*>(state.m.raw());
    call.l = const_cast<void*>(state.l.raw());
  }

  // After the kernel.
  void finish() const {
    for (const auto& [x, copy] : outputs_) x.copy_from(copy.slice(-1, 0, x.dim(-1)));
  }

  FusedCall call;

 private:
  static Shape padded(const Tensor& x) { return x.shape().with(-1, round_up(x.dim(-1), 8)); }
  bool takes(const Tensor& x) const {
    return (x.dim(-1) % 8 == 0 && has_aligned_heads(x)) || call.backend == Backend::tiled;
  }

  std::vector<Tensor> inputs_;
  std::vector<std::pair<Tensor, Tensor>> outputs_;
};

Shape output_shape(const Qkv& in) { return in.q.shape().with(-1, in.v.dim(-1)); }

AttentionState fused_forward(Problem p, const Qkv& in) {
  if (const auto seen = cut_unseen_keys(p)) return fused_forward(p, with_keys(*seen, in));
  AttentionState state{Tensor::empty(output_shape(in), p.dtype, p.device), {}, {}, p.dropout.stream};
  {
    const Scope scope(kSoftmaxScope);
    state.m = Tensor::empty(statistics_shape(p), accumulator_of(p.dtype), p.device);
    state.l = Tensor::like(state.m);
  }
  Arguments arguments(p, in);
  arguments.call.o = arguments.write(state.o);
  arguments.set_statistics(state);
  switch (p.backend) {
    case Backend::tiled: tiled_forward(arguments.call); break;
    case Backend::flash2: run(p.device, Flash2Forward{arguments.call}); break;
    default: run(p.device, Flash3Forward{arguments.call});
  }
  arguments.finish();
  count_flops(flops_of(p, in));
  return state;
}

// Zeros for the kernel to add the bias's gradient to. If the queries share a bias, each head gets a row of
// its own. If the keys share one, its gradient stays zero: it moves no probability among them.
Tensor start_bias_gradient(FusedCall& call, const Shape& bias) {
  const bool by_key = bias.rank() >= 1 && bias[-1] != 1, by_query = bias.rank() >= 2 && bias[-2] != 1;
  const Shape scores{call.batch, call.heads, call.queries, call.keys};
  Tensor dbias =
      Tensor::zeros(by_key && !by_query ? scores.with(2, 1) : bias, accumulator_of(call.dtype), call.device);
  if (by_key) call.rules.dbias = broadcast(dbias, scores);
  return dbias;
}

Tensor shared_bias_gradient(const Problem& p) {
  Tensor each = Tensor::empty({p.batch, p.heads, p.queries, 1}, accumulator_of(p.dtype), p.device);
  dispatch_floating(each.dtype(), [&]<class T>() {
    using R = Real<T>;
    run_as<R>(p.device, Each<SharedBiasGradient<R>>{each.numel(), {p, each.mutable_data<R>()}});
  });
  return each;
}

// In a tensor-core backward, a block owns a tile of keys for all the heads that read it. Under a causal mask
// the first tile takes twice the mean time, so a large GPU needs about two tiles for each multiprocessor.
bool has_too_few_key_tiles(const Problem& p) {
  const int64_t tiles_of_a_head =
      (p.packed() ? 1 : p.batch) * ceil_div<int64_t>(p.key_rows, p.dim > 128 ? 64 : 128);
  return p.backend != Backend::tiled && p.kv_heads * tiles_of_a_head < 200 && p.queries >= 512;
}

// A view of [..., H, D] as [..., H / size, size, D].
Tensor in_groups_of(int64_t size, const Tensor& x) {
  Shape shape = x.shape().with(-2, x.dim(-2) / size).with(-1, size);
  shape.push_back(x.dim(-1));
  return x.reshape(shape);
}

Tensor with_each_head_twice(const Tensor& x) {
  Tensor doubled = Tensor::empty(x.shape().with(-2, 2 * x.dim(-2)), x.dtype(), x.device());
  in_groups_of(2, doubled).copy_from(in_groups_of(1, x));
  return doubled;
}

void add_pairs_of_heads(const Tensor& to, const Tensor& from) {
  const Tensor pairs = in_groups_of(2, from);
  map_into(to, Sum(), pairs.select(-2, 0), pairs.select(-2, 1));
}

// Runs a backend's backward, which fills `grads`. Returns the gradient of a bias of this shape, if it needs
// one.
Tensor run_backward(Problem p, const Qkv& in, const AttentionState& state, const Tensor& d_o,
                    const Qkv& grads, const Shape& bias) {
  if (const auto seen = cut_unseen_keys(p)) {
    for (const Tensor& x : {grads.k, grads.v})
      x.slice(1, 0, seen->begin).fill(0), x.slice(1, seen->end, x.dim(1)).fill(0);
    return run_backward(p, with_keys(*seen, in), state, d_o, with_keys(*seen, grads), bias);
  }
  if (p.group() % 2 == 0 && has_too_few_key_tiles(p)) {  // so each half of a group gets its own k and v
    p.kv_heads *= 2;
    const Qkv doubled{in.q, with_each_head_twice(in.k), with_each_head_twice(in.v)};
    const Qkv halves{grads.q, Tensor::like(doubled.k), Tensor::like(doubled.v)};
    Tensor dbias = run_backward(p, doubled, state, d_o, halves, bias);
    add_pairs_of_heads(grads.k, halves.k);
    add_pairs_of_heads(grads.v, halves.v);
    return dbias;
  }
  Arguments arguments(p, in);
  arguments.set_statistics(state);
  FusedCall& call = arguments.call;
  call.o = arguments.read(state.o);
  call.d_o = arguments.read(d_o);
  call.dq = arguments.write(grads.q);
  call.dk = arguments.write(grads.k);
  call.dv = arguments.write(grads.v);
  const Tensor dbias = p.bias_needs_grad ? start_bias_gradient(call, bias) : Tensor();
  switch (p.backend) {
    case Backend::tiled: tiled_backward(call); break;
    case Backend::flash2: run(p.device, Flash2Backward{call, BackwardMemory(call)}); break;
    default: run(p.device, Flash3Backward{call, BackwardMemory(call)});
  }
  arguments.finish();
  count_flops(2.5 * flops_of(p, in));
  return p.bias_needs_grad ? sum_to(dbias, bias) : dbias;
}

// Fills `grads`, and returns them with those of the options that need one. The shapes are those of the
// biases.
AttentionGradients fused_backward(Problem p, const Qkv& in, AttentionState state, const Tensor& d_o,
                                  const Qkv& grads, const Shape& bias, const Shape& relative_bias) {
  if (p.backend == Backend::flash3_fp8) {  // rows of P sum to 1 only under the m and l of the same scores
    p.backend = Backend::flash3;
    state = fused_forward(p, in);
  }
  const RelativeTable table(p);
  const Tensor by_distance = p.relative_needs_grad ? table.start_gradient(p.rules) : Tensor();
  const bool bias_moves_sinks =
      p.rules.sinks != nullptr && p.bias_needs_grad && (bias.rank() == 0 || bias[-1] == 1);
  const Tensor by_query = p.sinks_need_grad || bias_moves_sinks ? Tensor::like(state.m) : Tensor();
  if (by_query.defined()) p.rules.dsinks = by_query.mutable_raw();
  AttentionGradients result{grads.q, grads.k, grads.v, run_backward(p, in, state, d_o, grads, bias)};
  if (p.relative_needs_grad) result.drelative_bias = table.finish_gradient(by_distance, relative_bias);
  if (p.sinks_need_grad) result.dsinks = sum_to(by_query, {p.heads, 1}).reshape({p.heads});
  if (bias_moves_sinks) result.dbias = sum_to(shared_bias_gradient(p), bias);
  return result;
}

thread_local AttentionCalls calls;

Problem start(const Qkv& in, const AttentionOptions& options, bool on_a_tape = true) {
  ++calls.all;
  if (!options.query_sequences && !options.mask.defined() && !options.bias.defined()) ++calls.on_whole_rows;
  note_host_values(options.scale.value_or(0), options.window.left, options.window.right, options.softcap,
                   options.dropout, options.relative_centre.value_or(0));
  if (options.pattern.defined()) note_host_values(reinterpret_cast<uintptr_t>(&options.pattern.state()));
  Problem p = make_problem(in.q, in.k, in.v, options, on_a_tape);
  if (p.dropout.threshold > 0) p.dropout.stream = random::next_stream(p.device);
  return p;
}

// `inputs` is q, k and v, or the one packed tensor that they are views of.
Var record_fused(std::vector<Var> inputs, const Qkv& in, Problem p, const AttentionOptions& options) {
  const PreparedRules prepared(p, options);
  const AttentionState state = fused_forward(p, in);
  const auto derivative = [p, packed = inputs.size() == 1](Backward& pass) {
    const Qkv saved{pass.saved("q"), pass.saved("k"), pass.saved("v")};
    const auto grad = [&](int input) { return Tensor::empty(pass.input_shape(input), p.dtype, p.device); };
    const Tensor first = grad(0);
    const Qkv grads = packed ? unpack(first, p.kv_heads) : Qkv{first, grad(1), grad(2)};
    const AttentionState state{pass.saved("o"), pass.saved("m"), pass.saved("l")};
    const int bias = packed ? 1 : 3;
    const AttentionGradients all = fused_backward(p, saved, state, pass.output_grad(), grads,
                                                  pass.input_shape(bias), pass.input_shape(bias + 1));
    pass.add_grad(bias, all.dbias);
    pass.add_grad(bias + 1, all.drelative_bias);
    pass.add_grad(bias + 2, all.dsinks);
    pass.add_grad(0, first);
    if (packed) return;
    pass.add_grad(1, grads.k);
    pass.add_grad(2, grads.v);
  };
  inputs.insert(inputs.end(), {options.bias, options.relative_bias, options.sinks});
  // The problem points into the options' tensors, so they must stay alive.
  const auto offsets = [](const std::optional<Sequences>& s) { return s ? s->device_offsets() : Tensor(); };
  return record("attention", inputs, state.o,
                {{"q", in.q},
                 {"k", in.k},
                 {"v", in.v},
                 {"o", state.o},
                 {"m", state.m},
                 {"l", state.l},
                 {"pattern", prepared.pattern},
                 {"mask", options.mask},
                 {"bias", options.bias.value()},
                 {"relative_bias", prepared.relative_bias},
                 {"sinks", prepared.sinks},
                 {"alibi_slopes", options.alibi_slopes},
                 {"query_offsets", offsets(options.query_sequences)},
                 {"key_offsets", offsets(options.key_sequences)}},
                derivative);
}

void require_fused(const char* op, const AttentionOptions& options) {
  require(options.backend != Backend::unfused, op, ": the unfused backend has no m and l; call attention()");
}

}  // namespace

AttentionCalls detail::attention_calls() { return calls; }

Var attention(const Var& q, const Var& k, const Var& v, const AttentionOptions& options) {
  if (options.delegate) {
    AttentionOptions others = options;
    others.delegate = nullptr;
    return options.delegate(q, k, v, others);
  }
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
  if (options.backend == Backend::unfused || options.delegate) {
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
  // With or without a tape, attention_backward will give a bias that requires it a gradient, and both halves
  // use one backend.
  Problem p = start({q, k, v}, options, /*on_a_tape=*/false);
  const PreparedRules prepared(p, options);
  return fused_forward(p, {q, k, v});
}

AttentionGradients attention_backward(const Tensor& q, const Tensor& k, const Tensor& v,
                                      const AttentionState& state, const Tensor& d_o,
                                      const AttentionOptions& options) {
  constexpr const char* kOp = "attention_backward";
  require_fused(kOp, options);
  const Scope scope("attention");
  Problem p = make_problem(q, k, v, options, /*on_a_tape=*/false);
  const PreparedRules prepared(p, options);
  p.dropout.stream = state.dropout;
  const random::ScopedState same_step(
      random::state().at_step(p.dropout.threshold > 0 ? state.dropout.drawn_in_step : random::state().step));
  require(p.dropout.threshold == 0 || state.dropout.step != nullptr, kOp, ": forward ran without dropout");
  for (const Tensor& x : {state.o, d_o}) {
    require_alike(kOp, q, x);
    require(x.shape() == output_shape({q, k, v}), kOp, ": o and its gradient must be ",
            output_shape({q, k, v}), ", got ", x);
  }
  for (const Tensor& x : {state.m, state.l}) {
    require(
        x.shape() == statistics_shape(p) && x.dtype() == accumulator_of(p.dtype) && x.device() == p.device,
        kOp, ": expected m and l of ", accumulator_of(p.dtype), " ", statistics_shape(p), " on ", p.device,
        ", got ", x);
  }
  const Qkv grads{Tensor::like(q), Tensor::like(k), Tensor::like(v)};
  const AttentionState dense_state{state.o, state.m.contiguous(), state.l.contiguous()};
  return fused_backward(p, {q, k, v}, dense_state, d_o, grads, options.bias.shape(),
                        options.relative_bias.shape());
}

}  // namespace ft
