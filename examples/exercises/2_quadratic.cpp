// Lesson 2: attention's memory.
// Replace each todo() with your code, and then run: ./run exercise 2
#include "../checks/exercise.h"

// 2a. The bytes that one layer's attention saves for backward, beyond q, k, v and o. There is one sequence of
// T tokens, and the numbers are 4-byte floats. The check compares your two formulas with the ledger.
int64_t saved_by_unfused(int64_t T, int64_t heads) {
  todo();  // Your code goes here.
}

int64_t saved_by_fused(int64_t T, int64_t heads) {
  todo();  // Your code goes here.
}

// 2b. Attention for `rows` queries at a time, so that only [rows, T] pieces of S and P exist at once.
// q, k and v are [T, D], and `rows` divides T.
//
// You need the lesson's ft::matmul and ft::softmax, and these:
//   ft::slice(x, 0, begin, end)   rows begin to end - 1 of x; dimension 0 is the rows
//   ft::transpose(x, 0, 1)        the transpose of a matrix
//   ft::concat(pieces, 0)         a std::vector<ft::Var> of matrices, stacked into one
ft::Var attention_in_pieces(const ft::Var& q, const ft::Var& k, const ft::Var& v, int64_t rows) {
  const int64_t T = q.dim(0), D = q.dim(1);
  todo();  // Your code goes here.
}

// The checks, and main().
#include "../checks/2_quadratic.h"
