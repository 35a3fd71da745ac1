#pragma once

#include <functional>
#include <optional>

#include "flashtape/autograd/recompute.h"
#include "flashtape/ops/kv_cache/kv_cache.h"

namespace ft {

// What backward computes again instead of finding it saved. The gradients are the same.
enum class Recompute : uint8_t {
  none,
  qkv,    // q, k and v, and the norm before them: attention keeps only its input, o, m and l
  block,  // whole blocks, which keep only their input
};

std::string_view name_of(Recompute recompute);
Recompute parse_recompute(std::string_view name);

// A function with the arguments of ft::attention.
using AttentionFunction =
    std::function<Var(const Var& q, const Var& k, const Var& v, const AttentionOptions&)>;

// How one forward pass runs. Whoever starts the pass decides this once, and the layers follow it, so a model
// needs no code for evaluation, packed documents, a KV cache, a ring of ranks or recomputation.
struct Pass {
  // A layer's attention, from its number and its heads of q, k and v: [B, T, Hq + 2 Hkv, D] to B T Hq D
  // elements.
  using Attend =
      std::function<Var(int layer, const Var& qkv, int64_t kv_heads, const AttentionOptions& options)>;
  static Var attend_plainly(int layer, const Var& qkv, int64_t kv_heads, const AttentionOptions& options);

  // For a model that looks at the tokens themselves, and not only through attention. From the pass's ids [B,
  // T], it gives [B, N], which end with those and have the earlier ids of each sequence before them.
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
  Tensor window_rotations{};  // a second table, if the layers that have a window take another

  // Each of these returns a copy with a change.
  Pass with_defaults(Backend backend, Recompute mode) const;
  Pass with_attention(AttentionFunction function) const;
  // For tokens that were just added to the cache with extend(). A model that uses `history` needs
  // `preceding`: i32 [B, N], whose rows end with the ids that the cache's sequences had before.
  Pass with_cache(KvCache& cache, const Tensor& preceding = {}) const;
  // Each `start` token of the ids [B, T] begins a sequence of its own, which attention does not cross, and
  // from which positions count unless the pass has some. The attention that was chosen before gets packed
  // rows, [B T, H, D].
  Pass with_documents(const Tensor& ids, int32_t start, Device device) const;
  // The same for sequences that are known already, with `within` [B, T] as each token's position in its own.
  Pass with_sequences(const Sequences& sequences, const Tensor& within) const;

  const Tensor& rotations_for(Window window) const {
    return window.left >= 0 && window_rotations.defined() ? window_rotations : rotations;
  }
  double dropout(double probability) const { return training ? probability : 0; }
  // layer(x), for a layer on the way to q, k and v. Under Recompute::qkv, backward rebuilds the result.
  template <class Layer>
  Var toward_qkv(const Layer& layer, const Var& x) const {
    return recompute == Recompute::qkv ? rebuildable(layer, x) : layer(x);
  }
};

}  // namespace ft
