// Lesson 5: attention's gradients.
// Replace each todo() with your code, and then run: ./run exercise 5
#include "../5_backward.h"
#include "../checks/exercise.h"

using Row = Eigen::RowVectorXd;  // D numbers, as matrix.row(i) has

struct KeyGradients {
  Row dk = Row::Zero(D), dv = Row::Zero(D);
};

// 5a. The gradients of key j and value j alone. This is the inner loop of a backward pass with keys outside.
// As in the lesson, you have Tq, Tk, scale, dot() and saved.probability(), all from 5_backward.h.
KeyGradients gradients_of_key(const Saved& saved, const Matrix& d_o, int j) {
  KeyGradients grads;
  todo();  // Your code goes here.
  return grads;
}

// 5b. The gradient of query i, when the forward pass had dropout. Row i of o was then the sum over j of
// keep(i, j) * P(i, j) * v.row(j), where keep(i, j) is 0 for a dropped pair, and a constant above 1 for the
// others. saved.o is that output, and saved.probability() is P, before dropout.
//
// Derive equation (2) again, and find out whether (4) and (5) still hold.
Row gradient_of_query(const Saved& saved, const Matrix& d_o, const Matrix& keep, int i) {
  Row dq = Row::Zero(D);
  todo();  // Your code goes here.
  return dq;
}

// The checks, and main().
#include "../checks/5_backward.h"
