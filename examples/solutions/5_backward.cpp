// Solutions to the exercises of lesson 5.
#include "../5_backward.h"
#include "../checks/exercise.h"

using Row = Eigen::RowVectorXd;  // D numbers, as matrix.row(i) has

struct KeyGradients {
  Row dk = Row::Zero(D), dv = Row::Zero(D);
};

// 5a. The gradients of key j and value j alone. This is the inner loop of a backward pass with keys outside.
KeyGradients gradients_of_key(const Saved& saved, const Matrix& d_o, int j) {
  KeyGradients grads;
  for (int i = 0; i < Tq; ++i) {
    const double p = saved.probability(i, j);
    const double ds = p * (dot(d_o, i, saved.v, j) - dot(d_o, i, saved.o, i));
    grads.dv += p * d_o.row(i);
    grads.dk += scale * ds * saved.q.row(i);
  }
  return grads;
}

// 5b. The gradient of query i, when the forward pass had dropout. Row i of o was then the sum over j of
// keep(i, j) * P(i, j) * v.row(j), where keep(i, j) is 0 for a dropped pair, and a constant above 1 for the
// others. saved.o is that output, and saved.probability() is P, before dropout.
//
// Only equation (2) changes: dP gains the factor keep(i, j). The sum of P dP along the row is then the dot
// product of do with the sum of keep P v, which is the saved o. So (5) still holds.
Row gradient_of_query(const Saved& saved, const Matrix& d_o, const Matrix& keep, int i) {
  Row dq = Row::Zero(D);
  const double delta = dot(d_o, i, saved.o, i);
  for (int j = 0; j < Tk; ++j) {
    const double dp = keep(i, j) * dot(d_o, i, saved.v, j);
    dq += scale * saved.probability(i, j) * (dp - delta) * saved.k.row(j);
  }
  return dq;
}

// The checks, and main().
#include "../checks/5_backward.h"
