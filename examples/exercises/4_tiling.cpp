// Lesson 4: causal masks and unequal tiles.
// Replace each todo() with your code, and then run: ./run exercise 4
#include "../checks/exercise.h"

enum class TileKind {
  hidden,   // No query of the tile sees any of its keys, so a kernel skips it.
  mixed,    // Some pairs are hidden, so a kernel must mask their scores.
  visible,  // Every query sees every key, so the tile needs no mask.
};

// 4a. Under the causal mask, query i sees key j if j <= i. A tile has the queries from first_query to
// last_query and the keys from first_key to last_key, both ends included. Decide its kind without a loop.
TileKind kind_of_tile(int first_query, int last_query, int first_key, int last_key) {
  todo();  // Your code goes here.
}

// A tile has `query_rows` queries and `key_rows` keys, and both divide T.
struct Sizes {
  int T, D, query_rows, key_rows;
};

// 4b. How many numbers each of the lesson's two loop orders loads from HBM, with no mask. The lesson's
// formulas have one tile size, n. Work out which of the two sizes takes its place in each.
int loads_with_queries_outside(const Sizes& s) {
  todo();  // Your code goes here.
}

int loads_with_keys_outside(const Sizes& s) {
  todo();  // Your code goes here.
}

// The checks, and main().
#include "../checks/4_tiling.h"
