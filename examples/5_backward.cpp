// Lesson 5: attention's gradients from q, k, v, o, m and l, with no Tq x Tk matrix anywhere.
#include <numeric>

#include "lesson.h"

constexpr int Tq = 48, Tk = 80, D = 16;
const double scale = 1 / std::sqrt(D);

using Values = std::vector<double>;  // row after row

Values values_of(const ft::Tensor& tensor) { return tensor.to_vector<double>(); }

// Row i of a with row j of b.
double dot(const Values& a, int i, const Values& b, int j) {
  return std::inner_product(&a[i * D], &a[i * D] + D, &b[j * D], 0.0);
}

struct Saved {
  Values q, k, v, o, m, l;

  double probability(int i, int j) const { return std::exp(scale * dot(q, i, k, j) - m[i]) / l[i]; }
};

struct Gradients {
  Values dq = Values(Tq * D), dk = Values(Tk * D), dv = Values(Tk * D);
};

Gradients backward(const Saved& saved, const Values& d_o) {
  Gradients grads;
  for (int i = 0; i < Tq; ++i) {
    const double delta = dot(d_o, i, saved.o, i);  // (5)
    for (int j = 0; j < Tk; ++j) {
      const double p = saved.probability(i, j);   // (7)
      const double dp = dot(d_o, i, saved.v, j);  // (2)
      const double ds = p * (dp - delta);         // (4)
      for (int d = 0; d < D; ++d) {
        grads.dv[j * D + d] += p * d_o[i * D + d];               // (1)
        grads.dq[i * D + d] += scale * ds * saved.k[j * D + d];  // (6)
        grads.dk[j * D + d] += scale * ds * saved.q[i * D + d];  // (6)
      }
    }
  }
  return grads;
}

// Steps (5) and (7), the long way.
void check_identities(const Saved& saved, const Values& d_o) {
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

void lesson() {
  const auto draw = [](int tokens) { return ft::random::normal({1, tokens, 1, D}, 1, ft::DType::f64); };
  const ft::Tensor q = draw(Tq), k = draw(Tk), v = draw(Tk), d_o = draw(Tq);
  const ft::AttentionState state = ft::attention_forward(q, k, v);
  const Saved saved{values_of(q),       values_of(k),       values_of(v),
                    values_of(state.o), values_of(state.m), values_of(state.l)};
  check_identities(saved, values_of(d_o));
  const Gradients ours = backward(saved, values_of(d_o));

  // The unfused op knows none of our formulas: its tape chains those of matmul and softmax.
  std::printf("%-24s %8s %8s %8s\n", "largest difference from", "dq", "dk", "dv");
  bool agree = true;
  for (const char* backend : {"unfused", "fused"}) {
    const ft::Var qv = ft::Var::parameter(q), kv = ft::Var::parameter(k), vv = ft::Var::parameter(v);
    ft::Tape tape;
    tape.backward(ft::attention(qv, kv, vv, {.backend = ft::parse_backend(backend)}), d_o);
    const double dq = distance(ours.dq, qv.grad()), dk = distance(ours.dk, kv.grad()),
                 dv = distance(ours.dv, vv.grad());
    std::printf("%-24s %8.0e %8.0e %8.0e\n", backend, dq, dk, dv);
    agree = agree && dq + dk + dv < 1e-12;
  }
  check(agree, "our gradients are those of both ops");
}

int main() { return run_lesson(lesson); }
