// Solutions to the exercises of lesson 6.
#include "../checks/exercise.h"

// 6a. A tile of floats lies in shared memory, with rows of `row_length` floats. Lane i of a warp reads the
// first float of row i, for each of the 32 lanes. The float at index w of the tile is in bank w % 32, and the
// lanes that read from one bank must take turns. Returns the number of turns that the busiest bank needs.
int turns_to_read(int row_length) {
  std::vector<int> readers(32);  // of each bank
  for (int lane = 0; lane < 32; ++lane) ++readers[lane * row_length % 32];
  return std::ranges::max(readers);
}

// The checks, and main().
#include "../checks/6_banks.h"
