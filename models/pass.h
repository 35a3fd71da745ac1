// Pass, the settings of one forward pass, which a model hands to each of its layers.
#pragma once

#include <functional>
#include <optional>

#include "flashtape/autograd/recompute.h"
#include "flashtape/ops/kv_cache/kv_cache.h"
#include "flashtape/ops/loss/sampled.h"

namespace ft {

// Which activations backward recomputes instead of saving them. The gradients are the same in every mode.
enum class Recompute : uint8_t {
  none,
  qkv,    // q, k and v, and the norm before them: attention keeps only its input, o, m and l
  block,  // whole blocks, which keep only their input
};

std::string_view name_of(Recompute recompute);
Recompute parse_recompute(std::string_view name);

// The caller sets up a Pass once, and the layers follow it. A model therefore needs no code of its own for
// evaluation, packed documents, a KV cache, ring attention or recomputation.
struct Pass {
  // Computes one layer's attention from the layer's index and its packed heads qkv [B, T, Hq + 2 Hkv, D]. The
  // result has the elements of [B, T, Hq, D] in any shape, since the layer reshapes it.
  using Attend =
      std::function<Var(int layer, const Var& qkv, int64_t kv_heads, const AttentionOptions& options)>;
  // The default Attend, which calls packed_attention.
  static Var attend_plainly(int layer, const Var& qkv, int64_t kv_heads, const AttentionOptions& options);

  // For a model that reads earlier token ids directly, and not only through attention. It maps this pass's
  // ids [B, T] to [B, N], in which each row is the sequence's earlier ids followed by those T.
  using History = std::function<Tensor(const Tensor& ids)>;

  bool training = false;  // turns dropout on
  // If these two are unset, the model chooses: by default, fused attention and no recomputation.
  std::optional<Backend> attention{};
  std::optional<Recompute> recompute{};
  Tensor positions{};  // i32 [T] or [B, T]; by default, each row counts from 0
  Attend attend = attend_plainly;
  std::function<void(int layer, const Var& x)> on_hidden{};  // run_blocks calls it with each block's output
  Tensor rotations{};                                        // RoPE's table, which a Positions layer sets
  History history = [](const Tensor& ids) { return ids; };
  Tensor window_rotations{};            // a second RoPE table, if sliding-window layers use another base
  std::optional<double> all_dropout{};  // if set, replaces each layer's own probability
  std::optional<ClassSample> sample{};  // if set, the part of the vocabulary that Embedding::loss scores
  std::function<void(const std::string& name, const Var& value)>
      on_metric{};  // receives what metric() is given

  // Each with_ function returns a changed copy. This one sets `attention` and `recompute` if they are unset.
  Pass with_defaults(Backend backend, Recompute mode) const;
  // Makes the layers call `function` instead of ft::attention. If the pass has a KV cache, packed documents
  // or a ring, the function must call ft::attention with the options that it gets, which lead there. It may
  // change q, k, v and those options first. If it does not make that call, the layer throws.
  Pass with_attention(AttentionFunction function) const;
  // Gives this pattern to every layer that has none of its own, in place of its causal mask. With packed
  // documents, it applies within each of them.
  Pass with_pattern(const Pattern& pattern) const;
  // Attends through the cache, for tokens that were just added with extend(). A model that uses `history`
  // also needs `preceding`: i32 [B, N], whose rows end with the ids that the cache's sequences held before.
  Pass with_cache(KvCache& cache, const Tensor& preceding = {}) const;
  // For packed rows: attention stays within each of the sequences. `within` [B, T] is each token's position
  // in its own sequence, which counts unless the pass already has positions. The pass's existing `attend` is
  // then called on [B * T, H, D].
  Pass with_sequences(const Sequences& sequences, const Tensor& within) const;

  // Returns the RoPE table for a layer with this sliding window.
  const Tensor& rotations_for(Window window) const {
    return window.left >= 0 && window_rotations.defined() ? window_rotations : rotations;
  }
  // Reports a scalar beside the loss, such as an accuracy. It is averaged over batches and ranks as the loss
  // is.
  void metric(const std::string& name, const Var& value) const;
  double dropout(double probability) const { return training ? all_dropout.value_or(probability) : 0; }
  // Returns layer(x), for a layer that helps to compute q, k and v. Under Recompute::qkv, backward recomputes
  // the result instead of saving it.
  template <class Layer>
  Var toward_qkv(const Layer& layer, const Var& x) const {
    return recompute == Recompute::qkv ? rebuildable(layer, x) : layer(x);
  }
};

namespace detail {
// Returns forward(pass). Throws if the pass has a pattern, a cache, packed documents or a ring, and `forward`
// attends without ever using it.
Var run_with(const Pass& pass, const std::function<Var(const Pass&)>& forward);
}  // namespace detail

}  // namespace ft
