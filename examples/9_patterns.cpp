// Lesson 9: attention patterns, their tiles, and their memory.
#include "lesson.h"

namespace {

constexpr int kLength = 1024, kTile = ft::Pattern::kTile;

// Three documents lie end to end. A token sees those of its own document, up to itself.
ft::Pattern documents() {
  return ft::Pattern::from_intervals(kLength, kLength, [](int i) {
    const int start = i < 400 ? 0 : i < 512 ? 400 : 512;
    return std::vector<ft::Interval>{{start, i + 1}};
  });
}

char symbol_of_tile(const ft::Pattern& pattern, int query, int key) {
  const ft::TileCounts tile = pattern.slice({query, query + kTile}, {key, key + kTile}).tiles();
  return tile.whole == 1 ? '#' : tile.partial == 1 ? '+' : '.';
}

void show_tiles(const std::vector<std::pair<const char*, ft::Pattern>>& patterns) {
  std::printf("T = %d, in tiles of %d: # whole, + partial, . hidden\n%-8s", kLength, kTile, "query");
  for (const auto& named : patterns) std::printf("%-15s", named.first);
  for (int query = 0; query < kLength; query += kTile) {
    std::printf("\n%-8d", query);
    for (const auto& named : patterns) {
      for (int key = 0; key < kLength; key += kTile) std::putchar(symbol_of_tile(named.second, query, key));
      std::printf("%7s", "");
    }
  }
  std::printf("\n\n%-15s %8s %8s %8s %8s\n", "pattern", "whole", "partial", "visited", "seen");
  for (const auto& [name, pattern] : patterns) {
    const ft::TileCounts tiles = pattern.tiles();
    const auto whole = static_cast<int>(tiles.whole), partial = static_cast<int>(tiles.partial);
    std::printf("%-15s %8d %8d %7.0f%% %7.0f%%\n", name, whole, partial,
                100.0 * (whole + partial) * kTile * kTile / kLength / kLength,
                100.0 * static_cast<double>(pattern.pairs()) / kLength / kLength);
  }
}

void compare_with_a_mask(const ft::Pattern& pattern) {
  const ft::Tensor mask = ft::Tensor::empty({kLength, kLength}, ft::DType::boolean);
  bool* next = mask.mutable_data<bool>();
  for (int i = 0; i < kLength; ++i) {
    for (int j = 0; j < kLength; ++j) *next++ = pattern.sees(i, j);
  }
  const auto draw = [] { return ft::random::normal({1, kLength, 1, 16}, 1); };
  const ft::Tensor q = draw(), k = draw(), v = draw();
  const ft::Var o = ft::attention(q, k, v, {.pattern = pattern});
  const ft::Var expected = ft::attention(q, k, v, {.mask = mask, .backend = ft::Backend::unfused});
  check(distance(expected.value().to_vector<double>(), o.value()) < 1e-5,
        "the pattern gives what the unfused op gives with a T x T mask");
}

// What stays in memory after a call is the pattern's tiles.
size_t bytes_of(const ft::Pattern& pattern) {
  const ft::memory::DryRun dry_run;
  const ft::Tensor x = ft::Tensor::empty({1, pattern.queries(), 1, 16});
  const size_t before = ft::memory::usage(ft::Device::cpu).live;
  ft::attention(x, x, x, {.pattern = pattern});
  return ft::memory::usage(ft::Device::cpu).live - before;
}

void lesson() {
  const ft::Pattern window = ft::Pattern::window(kLength, {.left = 255, .right = 0}, /*global=*/4);
  show_tiles({{"prefix", ft::Pattern::prefix(kLength, 384)},
              {"window", window},
              {"neighbourhood", ft::Pattern::neighbourhood(32, 32, 3)},
              {"documents", documents()}});
  compare_with_a_mask(documents() & window);

  std::printf("\n%-8s %12s %12s\n", "T", "a mask", "the window");
  std::vector<size_t> bytes;
  for (const int length : {16384, 65536, 262144}) {
    bytes.push_back(bytes_of(ft::Pattern::window(length, {255, 0}, 4)));
    std::printf("%-8d %12s %12s\n", length, ft::memory::format_bytes(size_t(length) * length).c_str(),
                ft::memory::format_bytes(bytes.back()).c_str());
  }
  check(bytes[2] <= 4 * bytes[1] && bytes[1] <= 4 * bytes[0], "the pattern's memory grows no faster than T");
}

}  // namespace

int main() { return run_lesson(lesson); }
