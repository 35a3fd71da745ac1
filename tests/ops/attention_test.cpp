#include "ops/attention_check.h"

using namespace test;

namespace {

constexpr std::array kCausals{Causal::none, Causal::bottom_right, Causal::top_left};

// The same values under other strides: transposed, or in the middle of a larger tensor.
Tensor rearranged(const Tensor& x, Dice& dice) {
  const int dim = dice.between(0, x.rank() - 1);
  const int pad = dice.pick({1, 8});
  Tensor view = dice.one_in(2)
                    ? Tensor::like(x.transpose(dim, -2)).transpose(dim, -2)
                    : Tensor::empty(x.shape().with(dim, x.dim(dim) + 2 * pad), x.dtype(), x.device())
                          .slice(dim, pad, pad + x.dim(dim));
  view.copy_from(x);
  return view;
}

Var random_table(const Shape& shape, const AttentionInputs& in, Dice& dice) {
  Tensor table = random::normal(shape, 1, dice.one_in(3) ? DType::f32 : in.q.dtype(), in.q.device());
  if (shape.rank() == 2 && dice.one_in(3)) table = rearranged(table, dice);
  return dice.one_in(4) ? Var(table) : Var::parameter(table);
}

void add_rules(const AttentionInputs& in, int batch, Dice& dice, AttentionOptions& options) {
  const Device device = in.q.device();
  const auto longest = [](const Tensor& x, const std::optional<Sequences>& s) {
    return s ? s->longest() : x.dim(1);
  };
  const Shape scores{batch, in.q.dim(-2), longest(in.q, options.query_sequences),
                     longest(in.k, options.key_sequences)};
  const auto some_of_scores = [&] {
    Shape shape = scores;
    for (int d = 0; d < 4; ++d) shape[d] = dice.one_in(d < 2 ? 2 : 2 * d) ? 1 : shape[d];
    while (shape.rank() > 2 && shape[0] == 1) shape = shape.without(0);
    return shape;
  };
  const auto strided = [&](const Tensor& x) { return dice.one_in(3) ? rearranged(x, dice) : x; };
  if (dice.one_in(3)) {  // random, or all true; and then with a block that hides whole tiles
    const Shape shape = some_of_scores();
    const Tensor mask = dice.one_in(2) ? random::integers(shape, 4).to(DType::boolean)
                                       : Tensor::full(shape, 1, DType::boolean);
    const int dim = dice.between(-2, -1), first = dice.one_in(2) ? 0 : dice.between(0, shape[dim]);
    mask.slice(dim, first, std::min<int64_t>(first + dice.between(0, 200), shape[dim])).fill(0);
    options.mask = strided(mask.to(device));
  }
  if (dice.one_in(3)) {  // often cut from rows that start on 16 bytes, as flash3 needs
    const Shape shape = some_of_scores();
    const Tensor wider = random::normal(shape.with(-1, shape[-1] / 8 * 8 + 8), 1,
                                        dice.one_in(4) ? DType::f32 : in.q.dtype(), device);
    const Tensor bias = strided(wider.slice(-1, 0, shape[-1]));
    options.bias = dice.one_in(2) ? Var::parameter(bias) : Var(bias);
  }
  if (dice.one_in(4)) {
    const Shape shape = dice.one_in(2) ? Shape{batch, scores[1]} : Shape{scores[1]};
    options.alibi_slopes = (sigmoid(random::normal(shape, 1, DType::f32, device)) / 16).value();
  }
  if (dice.one_in(4)) options.softcap = dice.pick({1.0, 30.0});
  if (dice.one_in(2)) {
    const int more = scores[2] == scores[3] && dice.one_in(3) ? dice.between(1, 200) : 0;
    options.pattern =
        random_pattern(dice.one_in(2) ? batch : 1, int(scores[2]) + more, int(scores[3]) + more, dice);
  }
  if (dice.one_in(4)) {
    int64_t entries = std::max<int64_t>(0, scores[2] + scores[3] - 1);
    if (dice.one_in(2))
      entries = dice.between(2, dice.pick({9, 700})), options.relative_centre = dice.between(0, entries - 1);
    options.relative_bias = random_table({scores[1], entries}, in, dice);
  }
}

std::pair<AttentionInputs, AttentionOptions> random_call(int seed, Device device, bool with_rules = true) {
  random::seed(seed);
  Dice dice(seed);
  const int batch = dice.between(1, 3);
  const int kv_heads = dice.between(1, 2);
  const auto length = [&] { return dice.between(dice.one_in(8) ? 0 : 8, dice.pick({20, 140, 300, 420})); };
  Shape shape{batch, length(), kv_heads * dice.between(1, 3),
              dice.pick({1, 7, 24, 32, 64, 64, 72, 128, 128, 200, 256})};
  const bool is_square = dice.one_in(3);
  int64_t keys = is_square ? shape[1] : length();
  AttentionOptions options{.causal = kCausals[dice.between(0, 2)]};
  if (dice.one_in(3)) options.window = {dice.between(-1, 150), dice.between(-1, 40)};
  if (dice.one_in(4)) options.scale = dice.pick({-1.0, 0.5, 1.5}) / std::sqrt(shape[-1]);
  if (dice.one_in(3)) options.dropout = 0.2;
  if (dice.one_in(3)) {
    std::vector<int32_t> query_offsets{0}, key_offsets{0};
    for (int s = 0; s < batch; ++s) {
      query_offsets.push_back(query_offsets.back() + length());
      key_offsets.push_back(is_square ? query_offsets.back() : key_offsets.back() + length());
    }
    shape = shape.without(0).with(0, query_offsets.back());
    keys = key_offsets.back();
    options.query_sequences.emplace(query_offsets, device);
    options.key_sequences.emplace(key_offsets, device);
  }
  AttentionInputs in = AttentionInputs::draw(shape, keys, kv_heads, kDTypes[dice.between(0, 2)], device,
                                             dice.one_in(3) ? dice.pick({3, 32, 64, 128, 136}) : 0);
  if (dice.one_in(3)) options.sinks = random_table({shape[-2]}, in, dice);
  if (with_rules) add_rules(in, batch, dice, options);
  for (Tensor* x : {&in.q, &in.k, &in.v, &in.d_o}) {
    if (dice.one_in(3)) *x = rearranged(*x, dice);
  }
  return {in, options};
}

}  // namespace

// FLASHTAPE_TEST_FULL asks for every combination; otherwise each length meets a rotating share of them.
DEVICE_TEST("sweep: every backend meets the accuracy rule over lengths and head sizes") {
  const bool full = std::getenv("FLASHTAPE_TEST_FULL") != nullptr;
  std::vector<std::pair<int, int>> lengths;
  for (const int t : {0, 1, 2, 17, 97, 113, 127, 128, 129, 203, 257, 1023, 1024, 1025})
    lengths.emplace_back(t, t);
  for (const auto& [a, b] :
       {std::pair(0, 17), {1, 1025}, {2, 5}, {97, 203}, {113, 257}, {128, 129}, {127, 1023}}) {
    lengths.insert(lengths.end(), {{a, b}, {b, a}});
  }
  random::seed(5);
  Dice dice(5);
  for (const auto& [queries, keys] : lengths) {
    for (const int dim : {32, 40, 59, 64, 80, 96, 111, 128, 160, 256}) {
      for (const Causal causal : kCausals) {
        for (const DType dtype : kDTypes) {
          if (queries == keys && causal == Causal::top_left) continue;
          if (!full && !dice.one_in(queries * keys > 100'000 ? 25 : 6)) continue;
          check_accuracy(AttentionInputs::draw({1, queries, 2, dim}, keys, 2, dtype, device),
                         {.causal = causal});
        }
      }
    }
  }
}

DEVICE_TEST("attention meets the accuracy rule on random shapes, strides and options") {
  const char* asked = std::getenv("FLASHTAPE_TEST_CASES");
  const int first =
      std::getenv("FLASHTAPE_TEST_SEED") != nullptr ? std::stoi(std::getenv("FLASHTAPE_TEST_SEED")) : 0;
  for (int seed = first; seed < first + (asked != nullptr ? std::stoi(asked) : 150); ++seed) {
    CAPTURE(seed);
    const auto [in, options] = random_call(seed, device);
    check_accuracy(in, options);
    if (seed % 4 != 0) continue;
    set_deterministic(true);
    const std::vector<Tensor> first = run_attention(in, options), again = run_attention(in, options);
    set_deterministic(false);
    check_results(in, options, first);
    for (size_t i = 0; i < first.size(); ++i) CHECK(largest_difference(first[i], again[i]) == 0);
  }
}

DEVICE_TEST("attention: each causal alignment keeps the keys that it says") {
  const auto means = [&](int64_t queries, int64_t keys, Causal causal) {  // of the keys' numbers, from 1
    const Tensor v = floats({1, 2, 3, 4, 5}, {1, 5, 1, 1}, device).slice(1, 0, keys);
    return attention(Tensor::zeros({1, queries, 1, 1}, DType::f32, device), v, v, {.causal = causal})
        .value()
        .to_vector();
  };
  CHECK(means(2, 5, Causal::bottom_right) == std::vector<float>{2.5, 3});
  CHECK(means(2, 5, Causal::top_left) == std::vector<float>{1, 1.5});
  CHECK(means(5, 2, Causal::bottom_right) == std::vector<float>{0, 0, 0, 1, 1.5});
  CHECK(means(5, 2, Causal::top_left) == std::vector<float>{1, 1.5, 1.5, 1.5, 1.5});
}

DEVICE_TEST("attention: huge scores give no NaN") {
  for (const int64_t length : {1, 256}) {
    const Tensor x = Tensor::full({1, length, 1, 64}, 133120, DType::bf16, device);
    const AttentionInputs in{x, x, x, Tensor::full(x.shape(), 1, DType::bf16, device)};
    std::vector<Backend> backends = fused_backends(in, {});
    backends.push_back(Backend::unfused);
    for (const Backend backend : backends) {
      INFO(backend, " at length ", length);
      const std::vector<Tensor> results = run_attention(in, {.backend = backend});
      CHECK(largest_difference(results[0], x) == 0);
      CHECK((all_finite(results[1]) && all_finite(results[2])));
      CHECK(largest_difference(results[3], in.d_o) < 0.01);
    }
  }
}

DEVICE_TEST("attention: a maximum that keeps rising is followed, to beyond where scores count as huge") {
  random::seed(6);
  AttentionInputs in = AttentionInputs::draw({1, 70, 1, 64}, 600, 1, DType::f16, device);
  in.q.select(-1, 0).fill(8);
  // The GPU visits the keys from the last to the first.
  for (int j = 0; j < 600; ++j) in.k.select(1, j).select(-1, 0).fill(device == Device::cpu ? j : 599 - j);
  const auto on_cpu = [](const Tensor& x) { return x.to(Device::cpu).to(DType::f64); };
  const auto expected = run_attention({on_cpu(in.q), on_cpu(in.k), on_cpu(in.v), on_cpu(in.d_o)},
                                      {.backend = Backend::unfused});
  for (const Backend backend : fused_backends(in, {})) {
    const std::vector<Tensor> found = run_attention(in, {.backend = backend});
    for (const int i : {0, 2, 3}) {
      CHECK(largest_difference(found[i], expected[i]) < 0.004 * scale_of(expected[i].to_vector<double>()));
    }
  }
}

GPU_TEST("attention: long packed sequences, with scores that jump late in a row") {
  random::seed(12);
  for (const int64_t dim : {40, 128, 256}) {
    const auto in = AttentionInputs::draw({2300, 2, dim}, 1000, 1, DType::bf16, Device::cuda);
    for (const auto& [key, size] : {std::pair(300, 3.0), {450, 40.0}}) in.k.select(0, key).fill(size);
    check_accuracy(in, {.window = {-1, 1900},
                        .query_sequences = Sequences({0, 2100, 2170, 2300}, Device::cuda),
                        .key_sequences = Sequences({0, 700, 700, 1000}, Device::cuda)});
  }
}

DEVICE_TEST("attention: empty packed sequences, broadcast inputs, and dropout across a tile's edge") {
  random::seed(7);
  for (const DType dtype : kDTypes) {
    check_accuracy(AttentionInputs::draw({2, 9, 64}, 8, 3, dtype, device),
                   {.query_sequences = Sequences({0, 0, 1, 1, 2}, device),
                    .key_sequences = Sequences({0, 0, 3, 3, 8}, device)});
    AttentionInputs in = AttentionInputs::draw({2, 65, 2, 64}, 65, 2, dtype, device);
    check_accuracy(in, {.causal = Causal::bottom_right, .dropout = 0.2});
    in.k = in.k.slice(0, 0, 1).broadcast_to(in.k.shape());
    in.d_o = in.d_o.slice(1, 0, 1).broadcast_to(in.d_o.shape());
    check_accuracy(in, {});
  }
}

TEST_CASE("attention's dropout drops its share, independently in every head, row and column") {
  const auto kept =
      dropout_mask(AttentionInputs::draw({2, 64, 17, 1}, 64, 17, DType::f32, Device::cpu), {.dropout = 0.5});
  const auto size = static_cast<double>(kept.size());
  CHECK(static_cast<double>(std::count(kept.begin(), kept.end(), true)) / size ==
        doctest::Approx(0.5).epsilon(0.005));
  for (const size_t shift : {1, 2, 8, 16, 64, 16 * 64, 17 * 64, 8 * 17 * 64, 64 * 17 * 64}) {
    double same = 0;
    for (size_t i = 0; i < kept.size(); ++i) same += kept[i] == kept[(i + shift) % kept.size()] ? 1 : 0;
    CHECK(same / size == doctest::Approx(0.5).epsilon(0.005));
  }
}

DEVICE_TEST("attention: fused saves two numbers a row, and unfused every probability") {
  for (const int64_t t : {64, 256}) {
    const Var qkv = Var::parameter(Tensor::zeros({2, t, 6, 16}, DType::f32, device));
    for (const Backend backend : {Backend::fused, Backend::unfused}) {
      const Tape tape;
      packed_attention(qkv, 1, {.backend = backend});
      CHECK(attention_saved_bytes(device) == 2 * 4 * t * (backend == Backend::fused ? 2 : t) * sizeof(float));
    }
  }
  CHECK(attention_saved_bytes(device) == 0);
}

DEVICE_TEST("attention: backward repeats bit for bit in deterministic mode, and without a tape") {
  random::seed(8);
  set_deterministic(true);
  for (const int64_t dim : {64, 128, 256}) {
    if (dim == 256 && device == Device::cpu) continue;  // which has one kernel for all sizes
    const auto in = AttentionInputs::draw({2, 700, 4, dim}, 900, 2, DType::bf16, device);
    for (AttentionOptions options :
         {AttentionOptions{}, {.causal = Causal::bottom_right, .window = {300, -1}}}) {
      if (device == Device::cuda) check_accuracy(in, options);
      for (const Backend backend : fused_backends(in, options)) {
        options.backend = backend;
        const std::vector<Tensor> first = run_attention(in, options);
        const auto again = attention_backward(in.q, in.k, in.v, attention_forward(in.q, in.k, in.v, options),
                                              in.d_o, options);
        CHECK(largest_difference(first[1], again.dq) + largest_difference(first[2], again.dk) +
                  largest_difference(first[3], again.dv) ==
              0);
      }
    }
  }
  set_deterministic(false);
}

TEST_CASE("attention: more threads than heads share a head") {
  const int threads = thread_count();
  set_thread_count(7);
  random::seed(9);
  check_accuracy(AttentionInputs::draw({1, 300, 4, 24}, 260, 2, DType::f32, Device::cpu),
                 {.causal = Causal::bottom_right});
  set_thread_count(threads);
}

TEST_CASE("attention refuses bad calls, and says why") {
  const auto call = [](const Shape& q, const Shape& k, const AttentionOptions& options = {}) {
    return attention(Tensor::zeros(q), Tensor::zeros(k), Tensor::zeros(k), options);
  };
  CHECK_ERROR(
      call({2, 128, 8, 64}, {2, 128, 3, 64}),
      "attention: k has 3 heads, which does not divide q's 8 (q is [2, 128, 8, 64], k is [2, 128, 3, 64])");
  CHECK_ERROR(call({4, 8}, {4, 8}), "expected [B, T, H, D]");
  CHECK_ERROR(call({1, 4, 1, 8}, {2, 4, 1, 8}), "different batch sizes");
  CHECK_ERROR(call({1, 4, 1, 257}, {1, 4, 1, 257}), "from 1 to 256");
  CHECK_ERROR(call({1, 4, 1, 8}, {1, 4, 1, 8}, {.window = {-2, 0}}), "-1 (unbounded) or more");
  CHECK_ERROR(call({1, 4, 1, 8}, {1, 4, 1, 8}, {.backend = Backend::flash2}),
              "flash2 backend cannot take this call: it runs on the GPU");
  const auto with = [&](const AttentionOptions& options) {
    return call({2, 4, 3, 8}, {2, 5, 3, 8}, options);
  };
  CHECK_ERROR(with({.mask = Tensor::zeros({2, 5}, DType::boolean)}),
              "broadcasts to [B, Hq, Tq, Tk] = [2, 3, 4, 5], got bool [2, 5]");
  CHECK_ERROR(with({.mask = Tensor::zeros({4, 5})}), "expected a mask of bool");
  CHECK_ERROR(with({.bias = Tensor::zeros({5}, DType::f16)}), "expected a bias of f32");
  CHECK_ERROR(with({.alibi_slopes = Tensor::zeros({2})}), "ALiBi slopes of f32 [3] or [2, 3]");
  CHECK_ERROR(with({.softcap = -1}), "softcap");
  CHECK_ERROR(with({.part = Part{1, 0, 4, 5}}), "are no part of 4 and 5");
  const Sequences five({0, 5}, Device::cpu);
  CHECK_ERROR(call({8, 1, 8}, {5, 1, 8}, {.query_sequences = five, .key_sequences = five}),
              "end at 5, but it has 8 rows");
  CHECK_ERROR(Sequences({0, 5, 3}, Device::cpu), "must not fall");
}

namespace {

double root_mean_square_error(const Tensor& found, const Tensor& expected) {
  return std::sqrt(mean_squared_error(found.to(DType::f32), expected.to(DType::f32)).item());
}

// Rounded to e4m3 under one scale for the whole tensor.
Tensor plain_fp8(const Tensor& x) {
  std::vector<double> values = x.to_vector<double>();
  const double scale = scale_of(values) / 448;
  for (double& value : values) {
    const double step = scale * std::exp2(std::max(-6, std::ilogb(value / scale)) - 3);
    value = std::nearbyint(value / step) * step;
  }
  return Tensor::from(values, x.shape()).to(DType::f32).to(x.device());
}

}  // namespace

HOPPER_TEST("attention: on outliers, FP8 has at most half the error of plain per-tensor FP8") {
  random::seed(10);
  const auto draw = [](const Shape& shape) {
    const Var chosen = relu(1 - Var(random::integers(shape, 1000, Device::cuda).to(DType::f32)));
    const auto normal = [&](double deviation) {
      return Var(random::normal(shape, deviation, DType::f32, Device::cuda));
    };
    return (normal(1) + chosen * normal(10)).value().to(DType::bf16);
  };
  for (const Shape& shape : {Shape{1, 4096, 8, 128}, Shape{1, 16384, 2, 128}}) {
    const Tensor q = draw(shape), k = draw(shape), v = draw(shape);
    const Tensor exact = attention(q.to(DType::f32), k.to(DType::f32), v.to(DType::f32)).value();
    const double plain =
        root_mean_square_error(attention(plain_fp8(q), plain_fp8(k), plain_fp8(v)).value(), exact);
    const double ours =
        root_mean_square_error(attention(q, k, v, {.backend = Backend::flash3_fp8}).value(), exact);
    MESSAGE("RMSE at ", shape, ": ", ours, " against ", plain);
    CHECK(ours <= plain / 2);
  }
}

HOPPER_TEST(
    "attention: FP8 takes every option but the rules for scores, and its gradients are those of 16 bits") {
  set_deterministic(true);
  int checked = 0;
  for (int seed = 0; seed < 150; ++seed) {
    CAPTURE(seed);
    auto [in, options] = random_call(seed, Device::cuda, false);
    if (fused_backends(in, options).back() != Backend::flash3 || in.q.numel() == 0 ||
        std::max(in.q.dim(-1), in.v.dim(-1)) > 128 || options.scale.value_or(1) < 0 || in.q.dim(-1) < 8)
      continue;
    ++checked;
    options.backend = Backend::flash3;
    const std::vector<Tensor> expected = run_attention(in, options);
    options.backend = Backend::flash3_fp8;
    const std::vector<Tensor> found = run_attention(in, options);
    CHECK(root_mean_square_error(found[0], expected[0]) <=
          0.1 * root_mean_square_error(Tensor::zeros(in.d_o.shape(), DType::f32, Device::cuda), expected[0]));
    for (const int i : {1, 2, 3}) CHECK(largest_difference(found[i], expected[i]) == 0);
  }
  CHECK(checked > 30);
  set_deterministic(false);
}

// Small enough for racecheck, and long enough that every buffer is used twice.
GPU_TEST("attention: each fused kernel agrees with the CPU") {
  random::seed(13);
  for (const auto& [queries, keys, dim, dropout] :
       {std::tuple(300, 300, 32, 0.2), {270, 650, 64, 0.0}, {140, 650, 128, 0.0}, {2048, 20, 64, 0.0}}) {
    const auto in = AttentionInputs::draw({1, queries, 1, dim}, keys, 1, DType::f16, Device::cuda);
    AttentionOptions options{.dropout = dropout};
    const auto on_cpu = [](const Tensor& x) { return x.to(Device::cpu); };
    const auto expected = run_attention({on_cpu(in.q), on_cpu(in.k), on_cpu(in.v), on_cpu(in.d_o)}, options);
    std::vector<Backend> backends = fused_backends(in, options);
    if (backends.back() == Backend::flash3 && dim == 128) backends.push_back(Backend::flash3_fp8);
    for (const Backend backend : backends) {
      options.backend = backend;
      const std::vector<Tensor> found = run_attention(in, options);
      for (int i = 0; i < 4; ++i) {
        const double tolerance = backend == Backend::flash3_fp8 && i == 0 ? 0.05 : 0.003;
        CHECK(largest_difference(found[i], expected[i]) <
              tolerance * scale_of(expected[i].to_vector<double>()));
      }
    }
  }
}

// Far more tiles than blocks, so that each persistent block goes from one to the next many times.
GPU_TEST("attention: the tensor-core backends agree with the tiled one on many long heads") {
  random::seed(11);
  for (const auto& [dim, kv_heads] : {std::pair(64, 16), {64, 4}, {128, 8}, {256, 8}}) {
    const auto in = AttentionInputs::draw({2, 2100, 16, dim}, dim == 128 ? 2100 : 1100, kv_heads, DType::f16,
                                          Device::cuda);
    for (const Causal causal : kCausals) {
      const std::vector<Tensor> expected = run_attention(in, {.causal = causal, .backend = Backend::tiled});
      for (const Backend backend : fused_backends(in, {})) {
        INFO(name_of(backend), " at head size ", in.q.dim(3));
        set_deterministic(causal == Causal::top_left);
        const std::vector<Tensor> found = run_attention(in, {.causal = causal, .backend = backend});
        for (int i = 0; i < 4; ++i) CHECK(root_mean_square_error(found[i], expected[i]) < 2e-4);
      }
    }
  }
  set_deterministic(false);
}

// The last of many sequences must come out as it does alone.
GPU_TEST("large: attention past 2^31 elements, and past any grid limit") {
  for (const Shape& shape : {Shape{8300, 128, 16, 128}, Shape{65536, 4, 8, 64}}) {
    const Tensor x = Tensor::empty(shape, DType::bf16, Device::cuda);
    x.copy_from(random::normal(shape.with(0, 1), 1, DType::bf16, Device::cuda));
    const auto last = [&](const Tensor& t) { return t.slice(0, shape[0] - 1, shape[0]); };
    last(x).copy_from(random::normal(shape.with(0, 1), 1, DType::bf16, Device::cuda));
    const AttentionInputs alone{last(x), last(x), last(x), last(x)};
    for (const Backend backend : fused_backends(alone, {})) {
      const AttentionState state = attention_forward(x, x, x, {.backend = backend});
      const AttentionGradients grads = attention_backward(x, x, x, state, x, {.backend = backend});
      const std::vector<Tensor> expected = run_attention(alone, {.backend = backend});
      for (int i = 0; const Tensor& found : {state.o, grads.dq, grads.dk, grads.dv}) {
        CHECK(largest_difference(last(found), expected[i++]) < 1e-3);
      }
    }
    CHECK(largest_difference(last(attention(x, x, x, {.backend = Backend::unfused}).value()),
                             run_attention(alone, {})[0]) < 0.1);
  }
  memory::release_cache(Device::cuda);
}
