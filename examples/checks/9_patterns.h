// The checks of lesson 9's exercises.
#pragma once

inline ft::Pattern your_pattern(int length, int chunk, int header) {
  return ft::Pattern::from_intervals(length, length, [=](int i) { return keys_of(i, chunk, header); });
}

inline std::string check_pattern() {
  constexpr int kLength = 24;
  for (const auto& [chunk, header] : {std::pair(4, 0), std::pair(4, 3), std::pair(5, 7)}) {
    const ft::Pattern pattern = your_pattern(kLength, chunk, header);
    for (int pair = 0; pair < kLength * kLength; ++pair) {
      const int i = pair / kLength, j = pair % kLength;
      const bool right = j <= i && (j < header || j / chunk >= i / chunk - 1);
      ft::require(pattern.sees(i, j) == right, "With chunks of ", chunk, " and a header of ", header,
                  ", token ", i, right ? " should" : " should not", " see token ", j, ".\n",
                  j == i ? "An interval does not include its end."
                  : j > i
                      ? "No token sees a later one, not even in the header."
                      : "Token i's chunk starts at i / chunk * chunk, and the one before it a chunk sooner.");
    }
  }
  const ft::TileCounts tiles = your_pattern(8192, 512, 4).tiles();
  return "With T = 8,192, chunks of 512 and a header of 4, a kernel skips " + std::to_string(tiles.hidden) +
         " of the 4096 tiles.";
}

// Looks at every pair. Returns the hidden, whole and partial tiles.
inline Values tiles_by_looking(const ft::Pattern& pattern, int n) {
  Values counts(3);
  const int tiles = pattern.keys() / n;
  for (int tile = 0; tile < tiles * tiles; ++tile) {
    int seen = 0;
    for (int pair = 0; pair < n * n; ++pair)
      seen += pattern.sees(tile / tiles * n + pair / n, tile % tiles * n + pair % n) ? 1 : 0;
    ++counts[seen == 0 ? 0 : seen == n * n ? 1 : 2];
  }
  return counts;
}

inline std::string check_counts() {
  for (const ft::Pattern& pattern :
       {ft::Pattern::causal(16), ft::Pattern::window(32, {9, 0}, 1), ft::Pattern::neighbourhood(8, 8, 2)}) {
    for (const int n : {4, 8}) {
      const ft::TileCounts found = count_tiles(pattern, n);
      expect("{hidden, whole, partial} with T = " + std::to_string(pattern.keys()) +
                 " and n = " + std::to_string(n),
             {static_cast<double>(found.hidden), static_cast<double>(found.whole),
              static_cast<double>(found.partial)},
             tiles_by_looking(pattern, n), {},
             "A whole tile keeps n * n pairs, and a hidden one none. An interval that misses a tile adds 0 "
             "pairs, and not fewer.");
    }
  }
  const auto visited = [image = ft::Pattern::neighbourhood(32, 32, 3)](int n) {
    const ft::TileCounts tiles = count_tiles(image, n);
    return std::to_string((tiles.whole + tiles.partial) * n * n * 100 / 1024 / 1024) + "%";
  };
  return "The lesson's neighbourhood visits " + visited(128) + " of the pairs with tiles of 128, and " +
         visited(16) + " with tiles of 16.";
}

int main() {
  return check_exercises({{"9a, a pattern of your own", check_pattern}, {"9b, its tiles", check_counts}});
}
