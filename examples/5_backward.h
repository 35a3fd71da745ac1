// What attention's forward pass leaves for lesson 5's backward pass, as Eigen matrices.
#pragma once

#include <flashtape/eigen.h>
#include <flashtape/flashtape.h>

constexpr int Tq = 4, Tk = 6, D = 16;   // the numbers of queries and of keys, and the head size
const double scale = 1 / std::sqrt(D);  // the lesson's c

using Matrix = Eigen::MatrixXd;  // with a row for each token

inline Matrix matrix_of(const ft::Tensor& tensor, int columns = D) {
  return ft::as_eigen<double>(tensor.reshape({-1, columns}));
}

// The dot product of row i of a and row j of b.
inline double dot(const Matrix& a, int i, const Matrix& b, int j) { return a.row(i).dot(b.row(j)); }

struct Saved {
  Matrix q, k, v, o, m, l;

  double probability(int i, int j) const { return std::exp(scale * dot(q, i, k, j) - m(i)) / l(i); }
};

// Random numbers in the shape that the library's attention expects: [batch, tokens, heads, D].
inline ft::Tensor random_tokens(int tokens) {
  return ft::random::normal({1, tokens, 1, D}, 1, ft::DType::f64);
}

// Runs the library's fused forward pass.
inline Saved forward(const ft::Tensor& q, const ft::Tensor& k, const ft::Tensor& v) {
  const ft::AttentionState state = ft::attention_forward(q, k, v);
  return {matrix_of(q),       matrix_of(k),          matrix_of(v),
          matrix_of(state.o), matrix_of(state.m, 1), matrix_of(state.l, 1)};
}
