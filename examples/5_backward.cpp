// Lesson 5: attention's gradients from q, k, v, o, m and l, with no Tq x Tk matrix anywhere.
#include <flashtape/eigen.h>

#include "lesson.h"

constexpr int Tq = 48, Tk = 80, D = 16;
const double scale = 1 / std::sqrt(D);

using Matrix = Eigen::MatrixXd;  // with a row for each token

Matrix matrix_of(const ft::Tensor& tensor, int columns = D) {
  return ft::as_eigen<double>(tensor.reshape({-1, columns}));
}

// Row i of a with row j of b.
double dot(const Matrix& a, int i, const Matrix& b, int j) { return a.row(i).dot(b.row(j)); }

struct Saved {
  Matrix q, k, v, o, m, l;

  double probability(int i, int j) const { return std::exp(scale * dot(q, i, k, j) - m(i)) / l(i); }
};

struct Gradients {
  Matrix dq = Matrix::Zero(Tq, D), dk = Matrix::Zero(Tk, D), dv = Matrix::Zero(Tk, D);
};

Gradients backward(const Saved& saved, const Matrix& d_o) {
  Gradients grads;
  for (int i = 0; i < Tq; ++i) {
    const double delta = dot(d_o, i, saved.o, i);  // (5)
    for (int j = 0; j < Tk; ++j) {
      const double p = saved.probability(i, j);        // (7)
      const double dp = dot(d_o, i, saved.v, j);       // (2)
      const double ds = p * (dp - delta);              // (4)
      grads.dv.row(j) += p * d_o.row(i);               // (1)
      grads.dq.row(i) += scale * ds * saved.k.row(j);  // (6)
      grads.dk.row(j) += scale * ds * saved.q.row(i);  // (6)
    }
  }
  return grads;
}

// Steps (5) and (7), the long way.
void check_identities(const Saved& saved, const Matrix& d_o) {
  bool sums_to_one = true, same_delta = true;
  for (int i = 0; i < Tq; ++i) {
    double total = 0, delta = 0;
    for (int j = 0; j < Tk; ++j) {
      total += saved.probability(i, j);
      delta += saved.probability(i, j) * dot(d_o, i, saved.v, j);
    }
    sums_to_one = sums_to_one && std::abs(total - 1) < 1e-12;
    same_delta = same_delta && std::abs(delta - dot(d_o, i, saved.o, i)) < 1e-12;
  }
  check(sums_to_one, "each rebuilt row of P sums to 1");
  check(same_delta, "the sum of P dP along a row is dO . O");
}

double difference(const Matrix& ours, const ft::Tensor& theirs) {
  return (ours - matrix_of(theirs)).cwiseAbs().maxCoeff<Eigen::PropagateNaN>();
}

void lesson() {
  const auto draw = [](int tokens) { return ft::random::normal({1, tokens, 1, D}, 1, ft::DType::f64); };
  const ft::Tensor q = draw(Tq), k = draw(Tk), v = draw(Tk), d_o = draw(Tq);
  const ft::AttentionState state = ft::attention_forward(q, k, v);
  const Saved saved{matrix_of(q),       matrix_of(k),          matrix_of(v),
                    matrix_of(state.o), matrix_of(state.m, 1), matrix_of(state.l, 1)};
  check_identities(saved, matrix_of(d_o));
  const Gradients ours = backward(saved, matrix_of(d_o));

  // The unfused op knows none of our formulas: its tape chains those of matmul and softmax.
  std::printf("%-24s %8s %8s %8s\n", "largest difference from", "dq", "dk", "dv");
  bool agree = true;
  for (const char* backend : {"unfused", "fused"}) {
    const ft::Var qv = ft::Var::parameter(q), kv = ft::Var::parameter(k), vv = ft::Var::parameter(v);
    ft::Tape tape;
    tape.backward(ft::attention(qv, kv, vv, {.backend = ft::parse_backend(backend)}), d_o);
    const double dq = difference(ours.dq, qv.grad()), dk = difference(ours.dk, kv.grad()),
                 dv = difference(ours.dv, vv.grad());
    std::printf("%-24s %8.0e %8.0e %8.0e\n", backend, dq, dk, dv);
    agree = agree && dq + dk + dv < 1e-12;
  }
  check(agree, "our gradients are those of both ops");
}

int main() { return run_lesson(lesson); }
