// Solutions to the exercises of lesson 3.
#include "../checks/exercise.h"

struct Running {
  double m = -INFINITY;  // the largest score
  double l = 0;          // the sum of exp(score - m)
  double u = 0;          // the sum of exp(score - m) * value
};

// 3a. Adds a whole tile of keys, which has at least one.
void add_tile(Running& state, const std::vector<double>& scores, const std::vector<double>& values) {
  const double m_new = std::max(state.m, std::ranges::max(scores));
  const double shrink = std::exp(state.m - m_new);
  state.l *= shrink;
  state.u *= shrink;
  for (size_t j = 0; j < scores.size(); ++j) {
    const double term = std::exp(scores[j] - m_new);
    state.l += term;
    state.u += term * values[j];
  }
  state.m = m_new;
}

// 3b. A mask hides a key by giving it the score -INFINITY. A query that sees no key has the output 0.
void add_key(Running& state, double score, double value) {
  if (score == -INFINITY) return;  // If m were -INFINITY too, their difference would be NaN.
  const double m_new = std::max(state.m, score);
  const double shrink = std::exp(state.m - m_new), term = std::exp(score - m_new);
  state.l = state.l * shrink + term;
  state.u = state.u * shrink + term * value;
  state.m = m_new;
}

double output(const Running& state) { return state.l == 0 ? 0 : state.u / state.l; }

// The checks, and main().
#include "../checks/3_online_softmax.h"
