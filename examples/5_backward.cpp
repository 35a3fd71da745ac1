// Lesson 5: attention's gradients from q, k, v, o, m and l, with no Tq x Tk matrix anywhere.
#include "5_backward.h"

#include "lesson.h"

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

void print(const char* name, const Matrix& matrix) {
  std::printf("%s\n", name);
  for (int i = 0; i < matrix.rows(); ++i) {
    for (int j = 0; j < matrix.cols(); ++j) std::printf("%7.2f", matrix(i, j));
    std::puts("");
  }
}

// Builds P, dP and dS whole, which backward() never does, to show them and to check (4), (5) and (7).
void show_matrices(const Saved& saved, const Matrix& d_o) {
  const Matrix p = Matrix::NullaryExpr(Tq, Tk, [&](int i, int j) { return saved.probability(i, j); });
  const Matrix dp = d_o * saved.v.transpose();
  const Eigen::VectorXd delta = p.cwiseProduct(dp).rowwise().sum();
  const Matrix ds = p.cwiseProduct(dp.colwise() - delta);
  print("P", p);
  print("dS", ds);
  check(p.rowwise().sum().isOnes(1e-12), "each row of the rebuilt P sums to 1");
  check(ds.rowwise().sum().isZero(1e-12), "each row of dS sums to 0");
  check(delta.isApprox(d_o.cwiseProduct(saved.o).rowwise().sum(), 1e-12),
        "the sum of P dP along a row equals the dot product of d_o and o");
}

double difference(const Matrix& ours, const ft::Tensor& theirs) {
  return (ours - matrix_of(theirs)).cwiseAbs().maxCoeff<Eigen::PropagateNaN>();
}

void lesson() {
  const ft::Tensor q = random_tokens(Tq), k = random_tokens(Tk), v = random_tokens(Tk);
  const ft::Tensor d_o = random_tokens(Tq);
  const Saved saved = forward(q, k, v);
  show_matrices(saved, matrix_of(d_o));
  const Gradients ours = backward(saved, matrix_of(d_o));

  // The unfused op knows none of our formulas: its tape chains those of matmul and softmax.
  std::printf("\n%-24s %8s %8s %8s\n", "largest difference from", "dq", "dk", "dv");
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
  check(agree, "our gradients equal those of the library's unfused and fused ops");
}

int main() { return run_lesson(lesson); }
