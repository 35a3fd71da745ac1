// The checks of lesson 5's exercises. The right answers come from the tape, through attention's definition.
#pragma once

inline Values values_of(const Row& row) { return {row.begin(), row.end()}; }

// Attention on random inputs, with each probability multiplied by its element of `keep`.
struct Example {
  explicit Example(const ft::Tensor& keep_tensor) : keep(matrix_of(keep_tensor, Tk)) {
    const ft::Tensor q0 = random_tokens(Tq), k0 = random_tokens(Tk), v0 = random_tokens(Tk);
    const auto parameter = [](const ft::Tensor& x) { return ft::Var::parameter(x.reshape({-1, D})); };
    const ft::Var q = parameter(q0), k = parameter(k0), v = parameter(v0);
    const ft::Tensor output_grad = random_tokens(Tq).reshape({Tq, D});
    ft::Tape tape;
    const ft::Var probabilities = ft::softmax(ft::matmul(q, ft::transpose(k, 0, 1), scale));
    const ft::Var o = ft::matmul(probabilities * keep_tensor, v);
    tape.backward(o, output_grad.clone());
    saved = forward(q0, k0, v0);
    saved.o = matrix_of(o.value());
    d_o = matrix_of(output_grad);
    p = matrix_of(probabilities.value(), Tk);
    dq = matrix_of(q.grad());
    dk = matrix_of(k.grad());
    dv = matrix_of(v.grad());
  }

  Saved saved;
  Matrix keep, d_o, p, dq, dk, dv;
};

inline const char* const kNoScale = "The factor c of equation (6) is missing. In the code it is `scale`.";
inline const char* const kNoDelta = "The row's delta is missing from equation (4).";

inline std::string check_key() {
  const Example e(ft::Tensor::full({Tq, Tk}, 1, ft::DType::f64));
  const Matrix without_delta = e.p.cwiseProduct(e.d_o * e.saved.v.transpose());
  for (int j = 0; j < Tk; ++j) {
    const KeyGradients found = gradients_of_key(e.saved, e.d_o, j);
    expect("dv for key " + std::to_string(j), values_of(found.dv), values_of(e.dv.row(j)), {},
           "Equation (1) sums P(i, j) times row i of d_o, over all Tq queries i.");
    expect("dk for key " + std::to_string(j), values_of(found.dk), values_of(e.dk.row(j)),
           {{values_of(e.dk.row(j) / scale), kNoScale},
            {values_of(scale * without_delta.col(j).transpose() * e.saved.q), kNoDelta}},
           "Equation (6) sums dS(i, j) times row i of q, over all queries. Each query has its own delta.");
  }
  return "dk and dv are complete after one sweep over the queries, so they can stay in SRAM until then.";
}

inline std::string check_dropout() {
  Values keep(Tq * Tk, 1.25);  // A rate of 0.2.
  for (size_t pair = 0; pair < keep.size(); pair += 5) keep[pair] = 0;
  const Example e(ft::Tensor::from(keep, {Tq, Tk}));
  const Matrix dp = e.d_o * e.saved.v.transpose();
  const Eigen::VectorXd delta = e.d_o.cwiseProduct(e.saved.o).rowwise().sum();
  const Matrix without_dropout = e.p.cwiseProduct(dp.colwise() - delta);
  for (int i = 0; i < Tq; ++i) {
    const auto dq_from = [&](const Matrix& ds) { return values_of(scale * ds.row(i) * e.saved.k); };
    expect("dq for query " + std::to_string(i), values_of(gradient_of_query(e.saved, e.d_o, e.keep, i)),
           values_of(e.dq.row(i)),
           {{values_of(e.dq.row(i) / scale), kNoScale},
            {dq_from(without_dropout),
             "That ignores dropout. P(i, j) now reaches o with the factor keep(i, j)."},
            {dq_from(without_dropout.cwiseProduct(e.keep)),
             "keep(i, j) must multiply only dP, and not delta: a dropped score still changed its row's sum."},
            {dq_from(e.p.cwiseProduct(dp).cwiseProduct(e.keep)), kNoDelta}},
           "Only equation (2) changes. Then use (5), (4) and (6) as in the lesson.");
  }
  return "Equation (5) still holds, because the saved o has the dropout in it.";
}

int main() {
  return check_exercises({{"5a, one key's gradients", check_key}, {"5b, dropout", check_dropout}});
}
