#include <numeric>

#include "support.h"

using namespace test;

namespace {

// Follows a cache with the plain keys and values of each sequence.
struct Mirror {
  explicit Mirror(const KvCacheOptions& options, int query_heads)
      : cache(options), heads(query_heads), keys(options.sequences), values(keys) {
    for (int s = 0; s < options.sequences; ++s) release(s);
  }

  Tensor draw(int64_t batch, int tokens, int head_count, bool of_values = false) const {
    const KvCacheOptions& o = cache.options();
    return random::normal({batch, tokens, head_count, of_values ? o.value_dim : o.dim}, 1, o.dtype, o.device);
  }
  void release(int s) {
    cache.release(s);
    keys[s] = draw(1, 0, cache.options().kv_heads), values[s] = draw(1, 0, cache.options().kv_heads, true);
  }
  void truncate(int s, int length) {
    cache.truncate(s, length);
    keys[s] = keys[s].slice(1, 0, length);
    values[s] = values[s].slice(1, 0, length);
  }
  void fork(int from, int to) {
    cache.fork(from, to);
    keys[to] = keys[from], values[to] = values[from];
  }

  void step(const std::vector<int>& sequences, int tokens, const AttentionOptions& options = {}) {
    const int64_t batch = std::ssize(sequences);
    const Tensor q = draw(batch, tokens, heads), k = draw(batch, tokens, cache.options().kv_heads),
                 v = draw(batch, tokens, cache.options().kv_heads, true);
    cache.extend(sequences, tokens);
    const Tensor o = cache.attend(cache.options().layers - 1, q, k, v, options);
    for (int b = 0; b < batch; ++b) {
      const int s = sequences[b];
      keys[s] = concat({keys[s], k.slice(0, b, b + 1)}, 1).value();
      values[s] = concat({values[s], v.slice(0, b, b + 1)}, 1).value();
      const auto exact = [](const Tensor& x) { return x.to(Device::cpu).to(DType::f64); };
      AttentionOptions plain = options;
      plain.causal = Causal::bottom_right, plain.backend = Backend::unfused;
      if (plain.alibi_slopes.defined()) plain.alibi_slopes = exact(plain.alibi_slopes);
      for (Var* x : {&plain.sinks, &plain.relative_bias}) *x = x->defined() ? exact(x->value()) : Var();
      if (const int length = cache.length(s); plain.pattern.defined())
        plain.pattern = plain.pattern.slice({length - tokens, length}, {0, length});
      const auto expected = attention(exact(q.slice(0, b, b + 1)), exact(keys[s]), exact(values[s]), plain)
                                .value()
                                .to_vector<double>();
      const double tolerance =
          (q.dtype() == DType::f32 ? 16 : 1) * epsilon_of(q.dtype()) * scale_of(expected);
      CHECK(largest_difference(o.select(0, b).to_vector<double>(), expected) <= tolerance);
    }
  }

  KvCache cache;
  int heads;
  std::vector<Tensor> keys, values;
};

}  // namespace

// The tests fill fresh memory with NaN, so every unused slot has one.
DEVICE_TEST("a KV cache gives plain attention through random appends, forks, cuts and releases") {
  Dice dice(11);
  for (int trial = 0; trial < 24; ++trial) {
    const int kv_heads = dice.between(1, 3);
    Mirror mirror({.layers = 2,
                   .sequences = 3,
                   .kv_heads = kv_heads,
                   .dim = dice.pick({5, 32, 64, 80, 128, 256}),
                   .capacity = 5001,
                   .page_size = dice.pick({0, 16, 64}),
                   .dtype = dice.pick({DType::f32, DType::bf16, DType::f16}),
                   .device = device,
                   .value_dim = dice.pick({0, 0, 3, 40, 128})},
                  kv_heads * dice.pick({1, 1, 4, 19}));
    INFO("trial ", trial);
    if (mirror.heads <= 4) mirror.step({0}, dice.between(1, 600));
    const Pattern pattern = Pattern::window(5001, {dice.between(0, 200), 0}, dice.between(0, 20));
    for (int turn = 0; turn < 10; ++turn) {
      const bool has_tables = dice.one_in(3);
      const auto table = [&](const Shape& shape) {
        return has_tables ? random::normal(shape, 1, DType::f32, device) : Tensor();
      };
      const int s = dice.between(0, 2), other = (s + dice.between(1, 2)) % 3;
      if (dice.one_in(4)) mirror.fork(s, other);
      if (dice.one_in(12)) mirror.release(other);
      if (dice.one_in(4)) mirror.truncate(s, dice.between(0, mirror.cache.length(s)));
      mirror.step(dice.one_in(3) ? std::vector{s} : std::vector{s, other},
                  dice.one_in(3) ? dice.between(2, 40) : 1,
                  {.window = {dice.one_in(3) ? dice.between(0, 300) : -1, -1},
                   .pattern = dice.one_in(3) ? pattern : Pattern(),
                   .relative_bias = table({mirror.heads, 50}),
                   .relative_centre = has_tables ? std::optional(40) : std::nullopt,
                   .sinks = table({mirror.heads}),
                   .alibi_slopes =
                       dice.one_in(3) ? random::normal({mirror.heads}, 0.003, DType::f32, device) : Tensor(),
                   .softcap = dice.one_in(3) ? 2.0 : 0.0,
                   .backend = dice.pick({Backend::fused, Backend::fused, Backend::tiled})});
    }
  }
}

// So many sequences make the GPU's blocks take several each.
DEVICE_TEST("decoding many sequences that share pages with their neighbours gives plain attention") {
  Dice dice(12);
  for (const auto& [dim, group] : {std::pair(128, 2), std::pair(40, 3)}) {
    const int count = device == Device::cpu ? 20 : 261;
    Mirror mirror({.sequences = count,
                   .kv_heads = 8,
                   .dim = dim,
                   .capacity = 200,
                   .page_size = dim == 40 ? 16 : 64,
                   .dtype = DType::bf16,
                   .device = device},
                  8 * group);
    std::vector<int> all(count);
    std::iota(all.begin(), all.end(), 0);
    for (const int s : all) {
      if (s > 0 && !dice.one_in(5)) mirror.fork(s - 1, s);
      if (dice.one_in(4)) mirror.truncate(s, std::min(mirror.cache.length(s), dice.between(0, 130)));
      if (mirror.cache.length(s) < 100 && dice.one_in(2)) mirror.step({s}, dice.between(1, 64));
    }
    mirror.step(all, 1);
    mirror.step(all, 1, {.sinks = random::normal({mirror.heads}, 1, DType::f32, device)});
  }
}

DEVICE_TEST("decoding splits a long sequence into more runs than one merge takes") {
  const int threads = thread_count();
  set_thread_count(12);
  for (const DType dtype : {DType::f32, DType::bf16}) {
    Mirror mirror({.sequences = 2, .capacity = 3000, .page_size = 16, .dtype = dtype, .device = device}, 1);
    mirror.step({1}, 2500, {.window = {0, 0}});
    mirror.step({0, 1}, 1);
  }
  set_thread_count(threads);
}

DEVICE_TEST("a KV cache's keys that a pattern hides may be NaN") {
  for (const DType dtype : {DType::f32, DType::bf16}) {
    KvCache cache({.capacity = 64, .dtype = dtype, .device = device});
    const Pattern padded =
        Pattern::causal(64) & Pattern::from_predicate(64, 64, [](int, int j) { return j >= 5; });
    for (const int tokens : {20, 1, 3}) {
      const Tensor q = random::normal({1, tokens, 1, 64}, 1, dtype, device),
                   kv = Tensor::full(q.shape(), 2, dtype, device);
      if (tokens == 20) kv.slice(1, 0, 5).fill(NAN);
      cache.extend({0}, tokens);
      const Tensor o = cache.attend(0, q, kv, kv, {.pattern = padded});
      CHECK((all_finite(o) && largest_difference(o.select(1, tokens - 1), kv.select(1, tokens - 1)) < 0.02));
    }
    const Tensor x = Tensor::zeros({1, 3, 1, 64}, dtype, device);
    CHECK_ERROR(cache.attend(0, x, x, x, {.pattern = Pattern::causal(24)}),
                "at least the cache's capacity, 64");
    CHECK_ERROR(cache.attend(0, x, x, x, {.pattern = Pattern::prefix(64, 30)}), "Only tokens of one step");
    CHECK_ERROR(cache.attend(0, x, x, x, {.relative_bias = Tensor::zeros({1, 5}, dtype, device)}),
                "needs a relative_centre");
  }
}

DEVICE_TEST("a full KV cache refuses before any write, and shared pages are counted once") {
  Mirror mirror({.sequences = 3, .dim = 8, .capacity = 40, .page_size = 16, .pages = 4, .device = device}, 1);
  KvCache& cache = mirror.cache;
  mirror.step({0}, 36);
  mirror.fork(0, 1);
  mirror.fork(0, 2);
  CHECK(cache.free_pages() == 1);
  CHECK_ERROR(cache.extend({0}, 5), "sequence 0 is full");
  CHECK_ERROR(cache.extend({0, 1, 2}, 1), "needs 2 pages, and 1 are free");
  CHECK((cache.length(0) == 36 && cache.length(2) == 36 && cache.free_pages() == 1));
  mirror.release(2);
  mirror.step({0, 1}, 1);
  mirror.release(0);
  CHECK(cache.free_pages() == 1);
  mirror.release(1);
  CHECK(cache.free_pages() == 4);
}
