// Solutions to the exercises of lesson 2.
#include "../checks/exercise.h"

// 2a. The bytes that one layer's attention saves for backward, beyond q, k, v and o. There is one sequence of
// T tokens, and the numbers are 4-byte floats.
int64_t saved_by_unfused(int64_t T, int64_t heads) {
  return heads * T * T * 4;  // P
}

int64_t saved_by_fused(int64_t T, int64_t heads) {
  return heads * 2 * T * 4;  // m and l
}

// 2b. Attention for `rows` queries at a time, so that only [rows, T] pieces of S and P exist at once.
// q, k and v are [T, D], and `rows` divides T.
ft::Var attention_in_pieces(const ft::Var& q, const ft::Var& k, const ft::Var& v, int64_t rows) {
  const int64_t T = q.dim(0), D = q.dim(1);
  std::vector<ft::Var> pieces;
  for (int64_t first = 0; first < T; first += rows) {
    const ft::Var queries = ft::slice(q, 0, first, first + rows);
    const ft::Var s = ft::matmul(queries, ft::transpose(k, 0, 1), 1 / std::sqrt(D));
    pieces.push_back(ft::matmul(ft::softmax(s), v));
  }
  return ft::concat(pieces, 0);
}

// The checks, and main().
#include "../checks/2_quadratic.h"
