// Lesson 1: the gradients of one small function, from our own tape, by finite differences, and from
// Flashtape.
#include "1_tape.h"

#include <map>
#include <string>

#include "lesson.h"

constexpr double kW = 0.5, kX = 2, kB = -0.25;

std::vector<double> by_our_tape() {
  Tape tape;
  const Number w = tape.number(kW), x = tape.number(kX), b = tape.number(kB);
  const Number t1 = tape.multiply(w, x);
  const Number t2 = tape.add(t1, b);
  const Number t3 = tape.tanh(t2);
  const Number loss = tape.multiply(t3, w);
  tape.backward(loss);

  std::printf("%-6s %9s %9s\n", "number", "value", "gradient");
  const std::vector<std::pair<const char*, Number>> numbers{{"w", w},   {"x", x},   {"b", b},      {"t1", t1},
                                                            {"t2", t2}, {"t3", t3}, {"loss", loss}};
  for (const auto& [name, number] : numbers)
    std::printf("%-6s %9.4f %9.4f\n", name, number.value, tape.grads[number.slot]);
  return {tape.grads[w.slot], tape.grads[x.slot], tape.grads[b.slot]};
}

// Moves each input a little up and a little down, and divides the loss's change by the distance.
std::vector<double> by_finite_differences() {
  const auto loss = [](double w, double x, double b) { return std::tanh(w * x + b) * w; };
  constexpr double h = 1e-6;
  return {(loss(kW + h, kX, kB) - loss(kW - h, kX, kB)) / (2 * h),
          (loss(kW, kX + h, kB) - loss(kW, kX - h, kB)) / (2 * h),
          (loss(kW, kX, kB + h) - loss(kW, kX, kB - h)) / (2 * h)};
}

// While the result lives, each node that backward runs is printed, with our names for the values that it
// saved.
ft::Observer print_nodes(const std::map<std::string, ft::Var>& numbers) {
  std::printf("\nFlashtape's backward pass runs these nodes:\n");
  std::map<const void*, std::string> name_at;
  for (const auto& [name, number] : numbers) name_at[number.value().raw()] = name;
  return ft::Observer([name_at](const ft::OpEvent& node) {
    if (!node.backward) return;
    std::string names;
    for (const ft::Saved& saved : node.saved)
      names += (names.empty() ? "" : " and ") + name_at.at(saved.tensor.raw());
    std::printf("  %s, which saved %s\n", node.op, names.empty() ? "nothing" : names.c_str());
  });
}

std::vector<double> by_flashtape() {
  const auto parameter = [](double value) {
    return ft::Var::parameter(ft::Tensor::full({}, value, ft::DType::f64));
  };
  const ft::Var w = parameter(kW), x = parameter(kX), b = parameter(kB);
  ft::Tape tape;
  const ft::Var t1 = w * x;
  const ft::Var t2 = t1 + b;
  const ft::Var t3 = ft::tanh(t2);
  const ft::Var loss = t3 * w;

  const ft::Observer printer =
      print_nodes({{"w", w}, {"x", x}, {"b", b}, {"t1", t1}, {"t2", t2}, {"t3", t3}});
  tape.backward(loss);
  return {w.grad().item(), x.grad().item(), b.grad().item()};
}

void lesson() {
  const std::vector<double> ours = by_our_tape(), library = by_flashtape(), moved = by_finite_differences();
  std::printf("\n%-18s %9s %9s %9s\n", "", "dw", "dx", "db");
  const auto print = [](const char* name, const std::vector<double>& grads) {
    std::printf("%-18s %9.6f %9.6f %9.6f\n", name, grads[0], grads[1], grads[2]);
  };
  print("our tape", ours);
  print("Flashtape", library);
  print("finite differences", moved);
  check(distance(ours, ft::Tensor::from(library)) < 1e-12, "our tape agrees with Flashtape's");
  check(distance(ours, ft::Tensor::from(moved)) < 1e-8, "our tape agrees with finite differences");
}

int main() { return run_lesson(lesson); }
