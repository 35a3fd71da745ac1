// Solutions to the exercises of lesson 1.
#include "../1_tape.h"
#include "../checks/exercise.h"

// 1a. y = exp(x). Its derivative is y itself.
Number exp(Tape& tape, Number x) {
  const Number y = tape.number(std::exp(x.value));
  tape.nodes.emplace_back([&tape, x, y] { tape.grads[x.slot] += tape.grads[y.slot] * y.value; });
  return y;
}

// 1b. y = a / b. Its derivatives are 1 / b and -a / b^2, which is -y / b.
Number divide(Tape& tape, Number a, Number b) {
  const Number y = tape.number(a.value / b.value);
  tape.nodes.emplace_back([&tape, a, b, y] {
    tape.grads[a.slot] += tape.grads[y.slot] / b.value;
    tape.grads[b.slot] -= tape.grads[y.slot] * y.value / b.value;
  });
  return y;
}

// The checks, and main().
#include "../checks/1_tape.h"
