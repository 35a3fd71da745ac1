// Solutions to the exercises of lesson 4.
#include "../checks/exercise.h"

enum class TileKind {
  hidden,   // No query of the tile sees any of its keys, so a kernel skips it.
  mixed,    // Some pairs are hidden, so a kernel must mask their scores.
  visible,  // Every query sees every key, so the tile needs no mask.
};

// 4a. Under the causal mask, query i sees key j if j <= i. A tile has the queries from first_query to
// last_query and the keys from first_key to last_key, both ends included.
TileKind kind_of_tile(int first_query, int last_query, int first_key, int last_key) {
  if (first_key > last_query) return TileKind::hidden;
  return last_key <= first_query ? TileKind::visible : TileKind::mixed;
}

// A tile has `query_rows` queries and `key_rows` keys, and both divide T.
struct Sizes {
  int T, D, query_rows, key_rows;
};

// 4b. How many numbers each of the lesson's two loop orders loads from HBM, with no mask. Only the outer
// loop's tile size matters, because it sets the number of sweeps.
int loads_with_queries_outside(const Sizes& s) {
  const int sweeps = s.T / s.query_rows;
  return s.T * s.D + sweeps * 2 * s.T * s.D;
}

int loads_with_keys_outside(const Sizes& s) {
  const int sweeps = s.T / s.key_rows;
  return 2 * s.T * s.D + sweeps * (2 * s.T * s.D + 2 * s.T);
}

// The checks, and main().
#include "../checks/4_tiling.h"
