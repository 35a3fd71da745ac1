// Lesson 3: online softmax for tiles and masks.
// Replace each todo() with your code, and then run: ./run exercise 3
#include "../checks/exercise.h"

struct Running {
  double m = -INFINITY;  // the largest score
  double l = 0;          // the sum of exp(score - m)
  double u = 0;          // the sum of exp(score - m) * value
};

// 3a. Adds a whole tile of keys, which has at least one. Find the new m first, so that l and u are rescaled
// once for the tile, and not once for each key.
void add_tile(Running& state, const std::vector<double>& scores, const std::vector<double>& values) {
  todo();  // Your code goes here.
}

// 3b. A mask hides a key by giving it the score -INFINITY. The next two functions are the lesson's, and they
// can give NaN for such keys. Delete the todo(), see what the check says, and mend them. A query that sees no
// key at all should have the output 0.
void add_key(Running& state, double score, double value) {
  todo();  // Delete this line.
  const double m_new = std::max(state.m, score);
  const double shrink = std::exp(state.m - m_new), term = std::exp(score - m_new);
  state.l = state.l * shrink + term;
  state.u = state.u * shrink + term * value;
  state.m = m_new;
}

double output(const Running& state) { return state.u / state.l; }

// The checks, and main().
#include "../checks/3_online_softmax.h"
