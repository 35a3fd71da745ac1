// Lesson 3: one query's attention in one pass over the keys, with three numbers of state.
#include "lesson.h"

const std::vector<double> scores{1001, 1002, 1000, 1003, 1002, 1001}, values{10, 20, 30, 40, 50, 60};

double by_definition() {
  double sum = 0, weighted = 0;
  for (size_t j = 0; j < scores.size(); ++j) {
    sum += std::exp(scores[j]);
    weighted += std::exp(scores[j]) * values[j];
  }
  return weighted / sum;
}

// What we know of the keys so far.
struct Running {
  double m = -INFINITY;  // the largest score
  double l = 0;          // the sum of exp(score - m)
  double u = 0;          // the sum of exp(score - m) * value

  void add(double score, double value) {
    const double m_new = std::max(m, score);
    const double shrink = std::exp(m - m_new), term = std::exp(score - m_new);
    l = l * shrink + term;
    u = u * shrink + term * value;
    m = m_new;
  }

  double output() const { return u / l; }
};

Running merge(const Running& a, const Running& b) {
  const double m = std::max(a.m, b.m);
  const double shrink_a = std::exp(a.m - m), shrink_b = std::exp(b.m - m);
  return {m, a.l * shrink_a + b.l * shrink_b, a.u * shrink_a + b.u * shrink_b};
}

Running over_keys(size_t begin, size_t end) {
  Running running;
  for (size_t j = begin; j < end; ++j) running.add(scores[j], values[j]);
  return running;
}

void lesson() {
  const size_t count = scores.size();
  std::printf("%5s %5s %5s %7s %8s %8s\n", "score", "value", "m", "l", "u", "u / l");
  Running all;
  for (size_t j = 0; j < count; ++j) {
    all.add(scores[j], values[j]);
    std::printf("%5.0f %5.0f %5.0f %7.4f %8.4f %8.4f\n", scores[j], values[j], all.m, all.l, all.u,
                all.output());
  }
  check(std::isnan(by_definition()), "the formula without m overflows, and gives NaN");

  std::vector<double> p(count);
  for (size_t j = 0; j < count; ++j) p[j] = std::exp(scores[j] - all.m) / all.l;
  const ft::Tensor s = ft::Tensor::from(scores, {std::ssize(scores)});
  check(distance(p, ft::softmax(s).value()) < 1e-12, "exp(score - m) / l equals the library's softmax");

  const Running merged = merge(over_keys(0, 2), over_keys(2, count));
  check(std::abs(merged.output() - all.output()) < 1e-12,
        "merging the results of two parts of the keys gives the same output");

  // With D = 1 and q = 1, each key is its own score.
  const ft::Tensor q = ft::Tensor::full({1, 1, 1, 1}, 1, ft::DType::f64), k = s.reshape({1, -1, 1, 1});
  const ft::AttentionState fused = ft::attention_forward(q, k, ft::Tensor::from(values, k.shape()));
  check(std::abs(fused.o.item() - all.output()) < 1e-10, "the library's fused op gives the same output");
  check(std::abs(fused.m.item() + std::log(fused.l.item()) - (all.m + std::log(all.l))) < 1e-10,
        "the library's fused op gives the same m + log l, which the lesson explains below");
}

int main() { return run_lesson(lesson); }
