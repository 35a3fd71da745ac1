// The checks of lesson 4's exercises.
#pragma once

inline void check_tile(int first_query, int last_query, int first_key, int last_key) {
  int pairs = 0, seen = 0;
  for (int i = first_query; i <= last_query; ++i) {
    for (int j = first_key; j <= last_key; ++j, ++pairs) seen += j <= i;
  }
  const TileKind right = seen == 0 ? TileKind::hidden : seen == pairs ? TileKind::visible : TileKind::mixed;
  const TileKind found = kind_of_tile(first_query, last_query, first_key, last_key);
  constexpr std::array kNames{"hidden", "mixed", "visible"};
  ft::require(found == right, "You call the tile of queries ", first_query, " to ", last_query, " and keys ",
              first_key, " to ", last_key, " ", kNames.at(static_cast<size_t>(found)), ", but it is ",
              kNames.at(static_cast<size_t>(right)), ".\nThe mask lets ", seen, " of its ", pairs,
              " pairs through. A query sees its own key, so compare the tile's corners with care.");
}

inline std::string check_kinds() {
  for (const int queries : {4, 2, 3, 1}) {
    for (const int keys : {4, 2, 3, 1}) {
      for (int query = 0; query < 12; query += queries) {
        for (int key = 0; key < 12; key += keys) check_tile(query, query + queries - 1, key, key + keys - 1);
      }
    }
  }
  int hidden = 0;
  for (int query = 0; query < 1024; query += 128) {
    for (int key = 0; key < 1024; key += 128)
      hidden += kind_of_tile(query, query + 127, key, key + 127) == TileKind::hidden;
  }
  return "With T = 1,024 and n = 128, a kernel skips " + std::to_string(hidden) +
         " of the 64 tiles. Only those on the diagonal need a mask.";
}

// Runs two loops, and counts the numbers that they load: so many for each row of a tile.
inline double count_loads(int T, int outer_rows, int per_outer_row, int inner_rows, int per_inner_row) {
  double loads = 0;
  for (int outer = 0; outer < T; outer += outer_rows) {
    loads += outer_rows * per_outer_row;
    for (int inner = 0; inner < T; inner += inner_rows) loads += inner_rows * per_inner_row;
  }
  return loads;
}

inline std::string check_loads() {
  const char* const other_size =
      "You used the inner loop's tile size. How many sweeps does the outer loop make?";
  for (const Sizes& s : {Sizes{256, 8, 64, 16}, Sizes{1024, 64, 32, 128}}) {
    const auto [T, D, queries, keys] = s;
    const std::string sizes = ", with T = " + std::to_string(T) + ", D = " + std::to_string(D) +
                              " and tiles of " + std::to_string(queries) + " queries and " +
                              std::to_string(keys) + " keys,";
    expect("queries outside" + sizes, {static_cast<double>(loads_with_queries_outside(s))},
           {count_loads(T, queries, D, keys, 2 * D)},
           {{{count_loads(T, keys, D, queries, 2 * D)}, other_size}},
           "Q is loaded once. All of K and V are loaded on every sweep. Do not count the stores.");
    expect(
        "keys outside" + sizes, {static_cast<double>(loads_with_keys_outside(s))},
        {count_loads(T, keys, 2 * D, queries, 2 * D + 2)},
        {{{count_loads(T, queries, 2 * D, keys, 2 * D + 2)}, other_size}},
        "K and V are loaded once. All of Q, O, m and l are loaded on every sweep. Do not count the stores.");
  }
  return "The inner loop's tile size does not change the traffic, so SRAM is best spent on the outer loop's "
         "tile.";
}

int main() {
  return check_exercises(
      {{"4a, tiles under a causal mask", check_kinds}, {"4b, unequal tiles", check_loads}});
}
