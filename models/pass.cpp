#include "flashtape/models/pass.h"

#include "flashtape/ops/view/view.h"

namespace ft {
namespace {

constexpr const char* kSpecialAttention = "a pattern, a KV cache, packed documents or a ring";

bool is_plain(const Pass::Attend& attend) {
  const auto* function = attend.target<decltype(&Pass::attend_plainly)>();
  return function != nullptr && *function == Pass::attend_plainly;
}

// The `attend` of a pass with packed documents.
struct WithinDocuments {
  Pass::Attend inner;
  Sequences sequences;

  Var operator()(int layer, const Var& qkv, int64_t kv_heads, AttentionOptions options) const {
    require(!options.mask.defined() && !options.bias.defined(),
            "packed documents take no attention mask or bias that was made for whole rows");
    options.query_sequences = options.key_sequences = sequences;
    return inner(layer, reshape(qkv, {qkv.dim(0) * qkv.dim(1), qkv.dim(2), qkv.dim(3)}), kv_heads, options);
  }
};

// Counts the calls of attention that cannot have done what `attend` does. A model's own mask can keep
// documents apart, but nothing stands in for a pattern, a cache or a ring.
int64_t calls_unlike(const Pass::Attend& attend) {
  const auto* documents = attend.target<WithinDocuments>();
  const detail::AttentionCalls calls = detail::attention_calls();
  return documents != nullptr && is_plain(documents->inner) ? calls.on_whole_rows : calls.all;
}

void require_delegated(bool was_called) {
  require(was_called, "with ", kSpecialAttention,
          ", the function given to with_attention must call ft::attention with the options that it gets");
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

void Pass::metric(const std::string& name, const Var& value) const {
  constexpr std::array kOfEveryRun{"step",          "train_loss",   "loss",       "learning_rate",
                                   "gradient_norm", "tokens_per_s", "peak_bytes", "perplexity",
                                   "bits_per_byte", "time",         "seconds",    "finished",
                                   "best_step",     "best_val_loss"};
  require(std::ranges::count(kOfEveryRun, name) == 0 && !name.starts_with("val_"),
          "a metric cannot be named '", name, "', since runs use that name themselves");
  require(value.defined() && value.value().numel() == 1, "the metric '", name, "' must be one number, got ",
          value.value());
  if (on_metric) on_metric(name, value.value().reshape({}));
}

Pass Pass::with_defaults(Backend backend, Recompute mode) const {
  Pass pass = *this;
  pass.attention = attention.value_or(backend);
  pass.recompute = recompute.value_or(mode);
  return pass;
}

Pass Pass::with_attention(AttentionFunction function) const {
  Pass pass = *this;
  pass.attend = [function = std::move(function), inner = attend](int layer, const Var& qkv, int64_t kv_heads,
                                                                 AttentionOptions options) {
    const std::vector<Var> heads = split(qkv, {qkv.dim(-2) - 2 * kv_heads, kv_heads, kv_heads}, -2);
    if (is_plain(inner)) return function(heads[0], heads[1], heads[2], options);

    bool was_called = false;
    options.delegate = [&, next = options.delegate](const Var& q, const Var& k, const Var& v,
                                                    AttentionOptions changed) {
      was_called = true;
      changed.delegate = next;
      return reshape(inner(layer, concat({q, k, v}, -2), k.dim(-2), changed), q.shape());
    };
    Var result = function(heads[0], heads[1], heads[2], options);
    require_delegated(was_called);
    return result;
  };
  return pass;
}

Pass Pass::with_pattern(const Pattern& pattern) const {
  require(pattern.defined(), "with_pattern: the pattern is undefined");
  Pass pass = *this;
  pass.attend = [inner = attend, pattern](int layer, const Var& qkv, int64_t kv_heads,
                                          AttentionOptions options) {
    if (!options.pattern.defined()) options.pattern = pattern, options.causal = Causal::none;
    return inner(layer, qkv, kv_heads, options);
  };
  return pass;
}

Pass Pass::with_cache(KvCache& cache, const Tensor& preceding) const {
  Pass pass = *this;
  pass.positions = cache.positions();
  pass.attend = [&cache, inner = attend](int layer, const Var& qkv, int64_t kv_heads,
                                         AttentionOptions options) {
    bool was_called = false;
    options.delegate = [&](const Var& q, const Var& k, const Var& v, const AttentionOptions& changed) -> Var {
      require(changed.causal != Causal::none || changed.pattern.defined(),
              "a KV cache serves causal attention only");
      require(!std::exchange(was_called, true), "a KV cache serves one call of attention in each layer");
      return cache.attend(layer, q.value(), k.value(), v.value(), changed);
    };
    Var result = inner(layer, qkv.value(), kv_heads, options);
    require_delegated(was_called);
    return result;
  };
  pass.history = [preceding](const Tensor& ids) {
    require(preceding.defined(), "with a KV cache, this model needs the ids that precede its inputs");
    return concat({preceding.to(ids.device()), ids}, 1).value();
  };
  return pass;
}

Pass Pass::with_sequences(const Sequences& sequences, const Tensor& within) const {
  Pass pass = *this;
  if (!positions.defined()) pass.positions = within;
  pass.attend = WithinDocuments{attend, sequences};
  return pass;
}

Var detail::run_with(const Pass& pass, const std::function<Var(const Pass&)>& forward) {
  if (is_plain(pass.attend)) return forward(pass);
  const auto was_used = std::make_shared<bool>(false);  // A recomputed block calls it again, in backward.
  Pass watched = pass;
  watched.attend = [was_used, inner = pass.attend](const auto&... arguments) {
    *was_used = true;
    return inner(arguments...);
  };
  const int64_t calls_before = calls_unlike(pass.attend);
  Var result = forward(watched);
  require(*was_used || calls_unlike(pass.attend) == calls_before, "this pass has ", kSpecialAttention,
          ", but the model attends without it, which would give wrong results. Give the pass to the model's "
          "layers, or call pass.attend in place of ft::attention");
  return result;
}

}  // namespace ft
