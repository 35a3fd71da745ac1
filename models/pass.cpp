#include "flashtape/models/pass.h"

#include "flashtape/ops/view/view.h"

namespace ft {
namespace {

// q, k and v.
std::vector<Var> unpack_heads(const Var& qkv, int64_t kv_heads) {
  return split(qkv, {qkv.dim(-2) - 2 * kv_heads, kv_heads, kv_heads}, -2);
}

}  // namespace

std::string_view name_of(Recompute recompute) {
  return recompute == Recompute::none ? "none" : recompute == Recompute::qkv ? "qkv" : "block";
}

Recompute parse_recompute(std::string_view name) {
  for (const Recompute mode : {Recompute::none, Recompute::qkv, Recompute::block}) {
    if (name == name_of(mode)) return mode;
  }
  fail("unknown recompute mode '", name, "': expected none, qkv or block");
}

Var Pass::attend_plainly(int /*layer*/, const Var& qkv, int64_t kv_heads, const AttentionOptions& options) {
  return packed_attention(qkv, kv_heads, options);
}

Pass Pass::with_defaults(Backend backend, Recompute mode) const {
  Pass pass = *this;
  pass.attention = attention.value_or(backend);
  pass.recompute = recompute.value_or(mode);
  return pass;
}

Pass Pass::with_attention(AttentionFunction function) const {
  Pass pass = *this;
  pass.attend = [function = std::move(function)](int, const Var& qkv, int64_t kv_heads,
                                                 const AttentionOptions& options) {
    const std::vector<Var> parts = unpack_heads(qkv, kv_heads);
    return function(parts[0], parts[1], parts[2], options);
  };
  return pass;
}

Pass Pass::with_cache(KvCache& cache, const Tensor& preceding) const {
  Pass pass = *this;
  pass.positions = cache.positions();
  pass.attend = [&cache](int layer, const Var& qkv, int64_t kv_heads,
                         const AttentionOptions& options) -> Var {
    require(options.causal != Causal::none, "a KV cache serves causal attention only");
    const std::vector<Var> parts = unpack_heads(qkv.value(), kv_heads);
    return cache.attend(layer, parts[0].value(), parts[1].value(), parts[2].value(), options);
  };
  pass.history = [preceding](const Tensor& ids) {
    require(preceding.defined(), "with a KV cache, this model needs the ids that precede its inputs");
    return concat({preceding.to(ids.device()), ids}, 1).value();
  };
  return pass;
}

Pass Pass::with_documents(const Tensor& ids, int32_t start, Device device) const {
  require(ids.defined() && ids.rank() == 2, "packed documents: expected ids [B, T], got ", ids);
  std::vector<int32_t> offsets, within_document;
  for (int32_t at = 0; const int32_t id : ids.to_vector<int32_t>()) {
    if (id == start || at % ids.dim(1) == 0) offsets.push_back(at);
    within_document.push_back(at++ - offsets.back());
  }
  offsets.push_back(static_cast<int32_t>(ids.numel()));
  return with_sequences(Sequences(offsets, device), Tensor::from(within_document, ids.shape(), device));
}

Pass Pass::with_sequences(const Sequences& sequences, const Tensor& within) const {
  Pass pass = *this;
  if (!positions.defined()) pass.positions = within;
  pass.attend = [inner = attend, sequences](int layer, const Var& qkv, int64_t kv_heads,
                                            AttentionOptions options) {
    options.query_sequences = options.key_sequences = sequences;
    return inner(layer, reshape(qkv, {qkv.dim(0) * qkv.dim(1), qkv.dim(2), qkv.dim(3)}), kv_heads, options);
  };
  return pass;
}

}  // namespace ft
