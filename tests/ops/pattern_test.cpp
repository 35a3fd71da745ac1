// Patterns: what each constructor keeps, what is refused, and how attention meets their tiles.
#include "flashtape/autograd/replay.h"
#include "ops/attention_check.h"

using namespace test;

namespace {

using Sees = std::function<bool(int i, int j)>;

// Checks every pair, and the counts of pairs and of tiles.
void check_keeps(const Pattern& pattern, const Sees& sees) {
  int64_t wrong = 0, pairs = 0;
  std::map<std::pair<int, int>, int> states;  // 1 if a tile keeps some, and 2 if it hides some
  for (int i = 0; i < pattern.queries(); ++i) {
    for (int j = 0; j < pattern.keys(); ++j) {
      const bool kept = sees(i, j);
      wrong += pattern.sees(i, j) != kept ? 1 : 0;
      pairs += kept ? 1 : 0;
      states[{i / Pattern::kTile, j / Pattern::kTile}] |= kept ? 1 : 2;
    }
  }
  std::array<int64_t, 4> counts{};
  for (const auto& tile : states) ++counts[tile.second];
  const TileCounts tiles = pattern.tiles();
  CHECK((wrong == 0 && pattern.pairs() == pairs));
  CHECK((tiles.whole == counts[1] && tiles.hidden == counts[2] && tiles.partial == counts[3]));
}

}  // namespace

TEST_CASE("pattern: the named ones keep what they say") {
  check_keeps(Pattern::causal(300), [](int i, int j) { return j <= i; });
  check_keeps(Pattern::prefix(300, 140), [](int i, int j) { return j <= i || j < 140; });
  check_keeps(Pattern::window(300, {20, 0}, 4),
              [](int i, int j) { return j <= i && (i - j <= 20 || j < 4); });
  check_keeps(Pattern::window(300, {-1, 9}, 4), [](int i, int j) { return j <= i + 9 || i < 4; });
  check_keeps(Pattern::neighbourhood(11, 30, 2),
              [](int i, int j) { return std::abs(i / 30 - j / 30) <= 2 && std::abs(i % 30 - j % 30) <= 2; });
  check_keeps(Pattern::shared_prefix(130, {10, 0, 150}),
              [](int i, int j) { return j <= i && (j < 130 || (i < 140) == (j < 140)); });
  const Tensor chosen = floats({1, 0, 1, 0, 0, 1}, {2, 3}).to(DType::boolean);
  check_keeps(Pattern::from_blocks(chosen, 100),
              [](int i, int j) { return j >= 200 || (i < 100 && j < 100); });
  check_keeps(sample_pattern("diffusion", 256), [](int i, int j) {
    return j < 128 ? i / 32 == j / 32 : (j - 128) / 32 < i % 128 / 32 + i / 128;
  });
  const Tensor intervals = Tensor::from<int32_t>({3, 5, 0, 4, -1, -1, 9, 9}, {2, 2, 2});
  check_keeps(Pattern::from_intervals(intervals, 6), [](int i, int j) { return i == 0 && j < 5; });
}

TEST_CASE("pattern: random ones combine and slice as sets do") {
  Dice dice(3);
  for (int trial = 0; trial < 8; ++trial) {
    const int queries = dice.between(0, 270), keys = dice.between(0, 400);
    const Pattern a = random_pattern(1, queries, keys, dice), b = random_pattern(2, queries, keys, dice);
    const int query = dice.between(0, queries / 2), key = dice.between(0, keys / 2);
    check_keeps((a & b).slice({0, queries}, {0, keys}, 1),
                [&](int i, int j) { return a.sees(i, j) && b.sees(i, j, 1); });
    check_keeps((b | a).slice({query, queries}, {key, keys}, 0),
                [&](int i, int j) { return a.sees(query + i, key + j) || b.sees(query + i, key + j); });
    const Pattern again = Pattern::from_predicate(queries, keys, [&](int i, int j) { return a.sees(i, j); });
    for (int i = 0; i < queries; ++i) CHECK(std::ranges::equal(a.intervals(i), again.intervals(i)));
  }
}

TEST_CASE("pattern: a malformed one is refused with the cause") {
  const auto with = [](int begin, int end) {
    return Pattern::from_intervals(Tensor::from<int32_t>({0, 1, 0, 1, 0, 1, begin, end}, {2, 2, 1, 2}), 4);
  };
  CHECK_ERROR(with(3, 2), "query 1 of sequence 1 has the interval [3, 2), which ends before it begins");
  CHECK_ERROR(with(2, 5), "[2, 5), which is not within the keys, [0, 4)");
  CHECK_ERROR(with(-1, 2), "not within the keys");
  CHECK_ERROR(Pattern::from_intervals(Tensor::zeros({2, 1, 2}), 4), "expected intervals of i32");
  CHECK_ERROR(Pattern::from_blocks(Tensor::zeros({2, 2}, DType::boolean), 0), "a block's size");
  CHECK_ERROR(Pattern::prefix(-1, 0), "Pattern: sizes must be from 0 to 2^29, got -1");
  CHECK_ERROR(Pattern::neighbourhood(1 << 20, 1 << 20, 1), "from 0 to 2^29");
  CHECK_ERROR(Pattern::causal(4) & Pattern::causal(5), "the sizes [1, 4, 4] and [1, 5, 5]");
  CHECK_ERROR(Pattern::causal(4) | Pattern(), "undefined");
  CHECK_ERROR(Pattern::stack({Pattern::causal(4), Pattern::causal(5)}), "got one of [1, 5, 5]");
  CHECK_ERROR(Pattern::causal(4).slice({2, 5}, {0, 4}),
              "the queries {2, 5} must have 0 <= begin <= end <= 4");
  CHECK_ERROR(Pattern::causal(4).slice({0, 4}, {0, 4}, 1), "no query 0 of sequence 1");
  CHECK_ERROR(Pattern::causal(4).assign(Pattern::causal(5)), "cannot take one of [1, 5, 5]");

  const Tensor q = Tensor::zeros({3, 2, 1, 8}), k = Tensor::zeros({3, 4, 1, 8});
  CHECK_ERROR(attention(q, k, k, {.pattern = Pattern::causal(4)}),
              "the pattern is for 4 queries and 4 keys, but the call has 2 and 4");
  CHECK_ERROR(attention(q, k, k, {.pattern = with(0, 4)}), "for 2 sequences, but the call has 3");
  CHECK_ERROR(attention(q, k, k, {.relative_bias = Tensor::zeros({1, 6})}), "[Hq, Tq + Tk - 1] = [1, 5]");
  CHECK_ERROR(attention(q, k, k, {.relative_bias = Tensor::zeros({1, 6}), .relative_centre = 6}), "no entry");
  CHECK_ERROR(attention(q, k, k, {.relative_centre = 0}), "but no relative_bias");
  CHECK_ERROR(attention(k, k, k, {.pattern = Pattern::causal(8), .part = Part{4, 0, 8, 8}}), "slice()");
  CHECK_ERROR(attention(q, k, k, {.sinks = Tensor::zeros({2})}), "expected sinks of f32 [Hq] = [1]");
}

TEST_CASE("pattern: a dry run leaves it as it was") {
  Pattern pattern = Pattern::causal(40);
  const auto in = AttentionInputs::draw({1, 40, 1, 8}, 40, 1, DType::f32, Device::cpu);
  {
    const memory::DryRun dry;
    attention(in.q, in.k, in.v, {.pattern = pattern});
    pattern.assign(Pattern::prefix(40, 40));
  }
  CHECK_FALSE(pattern.sees(0, 1));
  check_accuracy(in, {.pattern = pattern});
}

DEVICE_TEST("pattern: on the tape, one that was refilled is refused in backward") {
  Pattern pattern = Pattern::causal(40);
  const Var x = Var::parameter(Tensor::zeros({1, 40, 1, 8}, DType::f32, device));
  Tape tape;
  const Var o = attention(x, x, x, {.pattern = pattern});
  pattern.assign(Pattern::prefix(40, 5));
  CHECK_ERROR(tape.backward(sum(o)), "the saved tensor 'pattern'");
}

GPU_TEST("pattern: a CUDA graph follows one that is refilled, and is recorded again only if it must be") {
  random::seed(1);
  const auto in = AttentionInputs::draw({1, 900, 2, 64}, 900, 2, DType::bf16, Device::cuda);
  const Tensor o = Tensor::like(in.q), dk = Tensor::like(in.k);
  Pattern pattern = Pattern::window(900, {200, 50}, 3);
  int runs = 0;
  const auto work = [&] {
    ++runs;
    const AttentionState state = attention_forward(in.q, in.k, in.v, {.pattern = pattern});
    o.copy_from(state.o);
    dk.copy_from(attention_backward(in.q, in.k, in.v, state, in.d_o, {.pattern = pattern}).dk);
  };
  detail::Replay replay;
  const auto check = [&](const Pattern& next, int expected_runs) {
    pattern.assign(next);
    replay.run(work);
    CHECK(runs == expected_runs);
    const std::vector<Tensor> expected = run_attention(in, {.pattern = next.slice({0, 900}, {0, 900})});
    CHECK(largest_difference(o, expected[0]) + largest_difference(dk, expected[2]) == 0);
  };
  replay.run(work);
  check(Pattern::prefix(900, 100), 2);
  check(Pattern::causal(900), 2);
  check(Pattern::neighbourhood(30, 30, 3), 3);  // more memory
  check(Pattern::shared_prefix(300, {300, 300}), 3);
  for (const Tensor& x : {in.k, in.v}) x.slice(1, 850, 900).fill(NAN);
  for (const int end : {850, 700})
    check(Pattern::from_predicate(900, 900, [end](int, int j) { return j < end; }), 4);
  Pattern other = Pattern::causal(900);
  run_attention(in, {.pattern = other});
  std::swap(pattern, other);
  CHECK_ERROR(replay.run(work, /*checks=*/true), "have changed since they were recorded");
  other = {};
  pattern = Pattern::causal(900);
  CHECK_ERROR(replay.run(work), "change it with assign()");
}

// More tiles than blocks, so that each persistent block takes many, and lines with many runs.
GPU_TEST("pattern: the backends agree on long sequences, and repeat in deterministic mode") {
  random::seed(2);
  for (int turn = 0; const std::string& name : sample_pattern_names()) {
    for (const int64_t dim : {64, 128, 256}) {
      const auto in =
          AttentionInputs::draw({2, 2300, 12, dim}, 2300, dim == 64 ? 12 : 6, DType::f16, Device::cuda);
      const auto table = [](const Shape& shape) {
        return Var::parameter(random::normal(shape, 1, DType::f32, Device::cuda));
      };
      AttentionOptions options{
          .pattern = sample_pattern(name, 2300), .sinks = table({12}), .backend = Backend::tiled};
      if (++turn % 4 == 0) options.relative_bias = table({12, 2 * 2300 - 1});
      const std::vector<Tensor> expected = run_attention(in, options);
      for (const Backend backend : fused_backends(in, options)) {
        for (const bool in_order : {false, true}) {
          INFO(name, " on ", backend, " at head size ", in.q.dim(3));
          set_deterministic(in_order);
          options.backend = backend;
          const std::vector<Tensor> found = run_attention(in, options), again = run_attention(in, options);
          for (size_t i = 0; i < found.size(); ++i) {
            const auto squares = [](const Var& x) { return sum(x * x).item(); };
            const Var exact = expected[i].to(DType::f32), ours = found[i].to(DType::f32);
            CHECK(squares(ours - exact) < 1e-5 * squares(exact));
            if (in_order) CHECK(squares(ours - again[i].to(DType::f32)) == 0);
          }
        }
      }
      set_deterministic(false);
    }
  }
}
