// Lesson 1: reverse-mode differentiation on single numbers, and then the same function on Flashtape's tape.
#include <functional>
#include <iostream>

#include "lesson.h"

struct Number {
  double value;
  size_t slot;  // where the tape keeps d loss / d this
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
    nodes.emplace_back([this, a = a.slot, b = b.slot, y = y.slot] {
      grads[a] += grads[y];
      grads[b] += grads[y];
    });
    return y;
  }

  Number multiply(Number a, Number b) {
    const Number y = number(a.value * b.value);
    nodes.emplace_back([this, a, b, y = y.slot] {  // saves both inputs
      grads[a.slot] += grads[y] * b.value;
      grads[b.slot] += grads[y] * a.value;
    });
    return y;
  }

  Number tanh(Number x) {
    const Number y = number(std::tanh(x.value));
    nodes.emplace_back([this, x = x.slot, y] {  // saves its output
      grads[x] += grads[y.slot] * (1 - y.value * y.value);
    });
    return y;
  }

  void backward(Number loss) {
    grads[loss.slot] = 1;
    for (; !nodes.empty(); nodes.pop_back()) nodes.back()();
  }
};

constexpr double kW = 0.5, kX = 2, kB = -0.25;

std::vector<double> by_hand() {
  Tape tape;
  const Number w = tape.number(kW), x = tape.number(kX), b = tape.number(kB);
  const Number loss = tape.multiply(tape.tanh(tape.add(tape.multiply(w, x), b)), w);
  tape.backward(loss);
  return {tape.grads[w.slot], tape.grads[x.slot], tape.grads[b.slot]};
}

std::vector<double> by_nudging() {
  const auto loss = [](double w, double x, double b) { return std::tanh(w * x + b) * w; };
  constexpr double h = 1e-6;
  return {(loss(kW + h, kX, kB) - loss(kW - h, kX, kB)) / (2 * h),
          (loss(kW, kX + h, kB) - loss(kW, kX - h, kB)) / (2 * h),
          (loss(kW, kX, kB + h) - loss(kW, kX, kB - h)) / (2 * h)};
}

std::vector<double> by_flashtape() {
  const auto scalar = [](double value) {
    return ft::Var::parameter(ft::Tensor::full({}, value, ft::DType::f64));
  };
  const ft::Var w = scalar(kW), x = scalar(kX), b = scalar(kB);
  ft::Tape tape;
  const ft::Var loss = ft::tanh(w * x + b) * w;
  std::cout << tape << '\n';
  tape.backward(loss);
  return {w.grad().item(), x.grad().item(), b.grad().item()};
}

void lesson() {
  const std::vector<double> ours = by_hand(), nudged = by_nudging(), library = by_flashtape();
  std::printf("%-10s %9s %9s %9s\n", "", "dw", "dx", "db");
  const auto print = [](const char* name, const std::vector<double>& grads) {
    std::printf("%-10s %9.6f %9.6f %9.6f\n", name, grads[0], grads[1], grads[2]);
  };
  print("by hand", ours);
  print("nudged", nudged);
  print("Flashtape", library);
  check(distance(ours, ft::Tensor::from(nudged, {3})) < 1e-8, "our tape agrees with finite differences");
  check(distance(ours, ft::Tensor::from(library, {3})) < 1e-12, "our tape agrees with Flashtape's");
}

int main() { return run_lesson(lesson); }
