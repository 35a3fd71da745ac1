// Lesson 1's tape: it finds the gradients of single numbers, in one backward pass.
#pragma once

#include <cmath>
#include <functional>
#include <vector>

struct Number {
  double value;
  size_t slot;  // the index of this number's gradient in Tape::grads
};

struct Tape {
  std::vector<double> grads;                 // one for each number
  std::vector<std::function<void()>> nodes;  // one for each op, in the order in which they ran

  Number number(double value) {
    grads.push_back(0);
    return {value, grads.size() - 1};
  }

  Number add(Number a, Number b) {
    const Number y = number(a.value + b.value);
    nodes.emplace_back([this, a, b, y] {  // needs no values
      grads[a.slot] += grads[y.slot];
      grads[b.slot] += grads[y.slot];
    });
    return y;
  }

  Number multiply(Number a, Number b) {
    const Number y = number(a.value * b.value);  // a new Number, with the gradient 0
    nodes.emplace_back([this, a, b, y] {         // needs the values of both inputs
      grads[a.slot] += grads[y.slot] * b.value;
      grads[b.slot] += grads[y.slot] * a.value;
    });
    return y;
  }

  Number tanh(Number x) {
    const Number y = number(std::tanh(x.value));
    nodes.emplace_back([this, x, y] {  // needs the value of its result
      grads[x.slot] += grads[y.slot] * (1 - y.value * y.value);
    });
    return y;
  }

  void backward(Number loss) {
    grads[loss.slot] = 1;
    while (!nodes.empty()) {
      nodes.back()();
      nodes.pop_back();
    }
  }
};
