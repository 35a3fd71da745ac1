// The checks of lesson 3's exercises.
#pragma once

// The state after these keys, by the definitions of m, l and u.
inline Running by_definition(const Values& scores, const Values& values) {
  Running state{.m = std::ranges::max(scores)};
  for (size_t j = 0; j < scores.size(); ++j) {
    state.l += std::exp(scores[j] - state.m);
    state.u += std::exp(scores[j] - state.m) * values[j];
  }
  return state;
}

inline std::string check_tiles() {
  // The second tile raises m, and the third does not.
  const std::vector<Values> tiles{{-1002, -1001}, {-1003, -999, -1000}, {-1002}};
  Running state;
  Values scores, values;  // so far
  for (int number = 1; const Values& tile : tiles) {
    Values tile_values;
    for (const double score : tile) {
      scores.push_back(score);
      tile_values.push_back(values.emplace_back(10.0 * static_cast<double>(scores.size())));
    }
    const Running before = state, right = by_definition(scores, values);
    add_tile(state, tile, tile_values);

    const std::string when = " after tile " + std::to_string(number++);
    expect("m" + when, {state.m}, {right.m},
           {{{std::ranges::max(tile)}, "That is this tile's largest score, but m must never fall."},
            {{0}, "Scores can be negative, so a search for the largest cannot start at 0."}},
           "m is the largest score of all the tiles so far.");
    const double shrink = std::exp(before.m - right.m);
    for (const auto& [name, sum] : {std::pair{"l", &Running::l}, std::pair{"u", &Running::u}}) {
      const double of_tile = right.*sum - before.*sum * shrink;
      expect(
          name + when, {state.*sum}, {right.*sum},
          {{{of_tile}, "That is this tile's sum alone. Add it to the rescaled old sum."},
           {{before.*sum + of_tile},
            "The old sum was not rescaled. Compute shrink from the old m, before you overwrite it."},
           {{before.*sum / shrink + of_tile},
            "shrink is upside down. It is exp(m - m_new), which is at most 1."}},
          "Multiply the old sum by exp(m - m_new) once. Then add each key's term, with exp(score - m_new).");
    }
  }
  return "This is the step that a kernel takes for each tile of keys.";
}

inline std::string check_masked_keys() {
  const auto output_for = [](const Values& scores) {
    Running state;
    for (size_t j = 0; j < scores.size(); ++j) add_key(state, scores[j], 10.0 * static_cast<double>(j + 1));
    return output(state);
  };
  const char* const no_weight = "A hidden key must leave m, l and u as they were.";
  expect("the scores 1, -inf, 1 with the values 10, 20, 30", {output_for({1, -INFINITY, 1})}, {20}, {},
         no_weight);
  const double first_hidden = output_for({-INFINITY, -1000, -1000});
  expect("the scores -inf, -1000, -1000 with the values 10, 20, 30", {first_hidden}, {25}, {},
         std::isnan(first_hidden)
             ? "When the first key is hidden, m and m_new are both -inf, and -inf minus -inf is NaN."
             : no_weight);
  const double all_hidden = output_for({-INFINITY, -INFINITY});
  expect("the scores -inf, -inf", {all_hidden}, {0}, {},
         std::isnan(all_hidden) ? "With no visible key, l stays 0, so output() divides 0 by 0." : no_weight);
  return "Flashtape's kernels give zeros for such a query too.";
}

int main() {
  return check_exercises({{"3a, a tile at a time", check_tiles}, {"3b, masked keys", check_masked_keys}});
}
