// Lesson 9: a pattern of your own, and its tiles.
// Replace each todo() with your code, and then run: ./run exercise 9
#include "../checks/exercise.h"

// 9a. A text is cut into chunks of `chunk` tokens. A token sees its own chunk up to itself, and all of the
// chunk before. It also sees the text's first `header` tokens, but never a later token than itself. Return
// the intervals of token i. They may overlap.
std::vector<ft::Interval> keys_of(int i, int chunk, int header) {
  todo();  // Your code goes here.
}

// 9b. Count the pattern's hidden, whole and partial tiles of n queries and n keys, where n divides its
// length. pattern.intervals(i) gives query i's intervals, of which no two overlap. How many pairs does a tile
// keep?
ft::TileCounts count_tiles(const ft::Pattern& pattern, int n) {
  todo();  // Your code goes here.
}

// The checks, and main().
#include "../checks/9_patterns.h"
