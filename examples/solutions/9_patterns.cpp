// Solutions to the exercises of lesson 9.
#include "../checks/exercise.h"

// 9a. A text is cut into chunks of `chunk` tokens. A token sees its own chunk up to itself, and all of the
// chunk before. It also sees the text's first `header` tokens, but never a later token than itself.
std::vector<ft::Interval> keys_of(int i, int chunk, int header) {
  const int start = std::max(0, i / chunk - 1) * chunk;
  return {{0, std::min(header, i + 1)}, {start, i + 1}};
}

// 9b. The number of pairs that the pattern keeps in the tile of n queries from `query` and n keys from `key`.
// Each interval counts with the part of it that lies in the tile.
int pairs_in_tile(const ft::Pattern& pattern, int query, int key, int n) {
  int pairs = 0;
  for (int i = query; i < query + n; ++i) {
    for (const ft::Interval keys : pattern.intervals(i))
      pairs += std::max(0, std::min(keys.end, key + n) - std::max(keys.begin, key));
  }
  return pairs;
}

ft::TileCounts count_tiles(const ft::Pattern& pattern, int n) {
  ft::TileCounts counts;
  for (int query = 0; query < pattern.queries(); query += n) {
    for (int key = 0; key < pattern.keys(); key += n) {
      const int pairs = pairs_in_tile(pattern, query, key, n);
      ++(pairs == 0 ? counts.hidden : pairs == n * n ? counts.whole : counts.partial);
    }
  }
  return counts;
}

// The checks, and main().
#include "../checks/9_patterns.h"
