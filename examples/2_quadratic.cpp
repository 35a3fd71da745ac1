// Lesson 2: what attention allocates and what it saves for backward, read from the ledger.
#include <string>
#include <utility>

#include "lesson.h"

constexpr int64_t D = 64;
constexpr size_t kKiB = 1024, kMiB = 1024 * kKiB;
constexpr ft::Device kCpu = ft::Device::cpu;

std::string text(size_t bytes) { return ft::memory::format_bytes(bytes); }

// Attention as a textbook writes it, with q, k and v [T, D].
void textbook(int64_t T) {
  const auto draw = [&] { return ft::random::normal({T, D}); };
  const ft::Tensor q = draw(), k = draw(), v = draw();
  size_t before = ft::memory::usage(kCpu).live;
  const auto growth = [&] {  // the bytes that tensors have gained since the last call
    const size_t live = ft::memory::usage(kCpu).live;
    return live - std::exchange(before, live);
  };

  const ft::Var s = ft::matmul(q, ft::transpose(k, 0, 1), 1 / std::sqrt(D));  // Q K^T, times 1 / sqrt(D)
  const size_t s_bytes = growth();
  const ft::Var p = ft::softmax(s);  // along each row
  const size_t p_bytes = growth();
  const ft::Var o = ft::matmul(p, v);
  const size_t o_bytes = growth();

  const ft::Shape shape{1, T, 1, D};  // [sequences, tokens, heads, D]
  const ft::AttentionState fused =
      ft::attention_forward(q.reshape(shape), k.reshape(shape), v.reshape(shape));
  const size_t m_l_bytes = growth() - o_bytes;

  std::printf("T = %ld, D = %ld\n", T, D);
  std::printf("Q %s, S %s, P %s, O %s, m and l %s\n", text(q.bytes()).c_str(), text(s_bytes).c_str(),
              text(p_bytes).c_str(), text(o_bytes).c_str(), text(m_l_bytes).c_str());
  check(s_bytes == 64 * kMiB && p_bytes == 64 * kMiB, "S and P are 64 MiB each");
  check(m_l_bytes == 32 * kKiB, "m and l together are 32 KiB");
  check(distance(o.value().to_vector<double>(), fused.o) < 1e-5, "the fused op gives the same O");
}

struct Cost {
  size_t saved, peak;
  double flops = 0;
};

// The cost of one forward and one backward pass.
Cost measure(int64_t T, ft::Backend backend) {
  const auto draw = [&] { return ft::random::normal({1, T, 1, D}); };
  const ft::Var q = ft::Var::parameter(draw()), k = ft::Var::parameter(draw()),
                v = ft::Var::parameter(draw());
  Cost cost{};
  const ft::Observer counter([&](const ft::OpEvent& op) { cost.flops += op.flops; });
  ft::memory::reset_peak(kCpu);
  ft::Tape tape;
  const ft::Var o = ft::attention(q, k, v, {.backend = backend});
  cost.saved = ft::attention_saved_bytes(kCpu);  // beyond q, k, v and o
  tape.backward(o, draw());
  cost.peak = ft::memory::usage(kCpu).peak;
  return cost;
}

// Prints the costs at three lengths, and checks by how much each doubling multiplies them.
bool grows_by(size_t factor, ft::Backend backend) {
  bool holds = true;
  Cost last{};
  for (const int T : {1024, 2048, 4096}) {
    const Cost cost = measure(T, backend);
    std::printf("%-8s %5d %9s %9s %6.1f\n", std::string(ft::name_of(backend)).c_str(), T,
                text(cost.saved).c_str(), text(cost.peak).c_str(), cost.flops / 1e9);
    if (T > 1024) holds = holds && cost.saved == factor * last.saved && cost.flops == 4 * last.flops;
    holds = holds && cost.saved > 0 && cost.flops > 0;
    last = cost;
  }
  return holds;
}

void lesson() {
  textbook(4096);
  std::printf("\n%-8s %5s %9s %9s %6s\n", "", "T", "saved", "peak", "GFLOP");
  const bool quadratic = grows_by(4, ft::Backend::unfused), linear = grows_by(2, ft::Backend::fused);
  check(quadratic, "unfused, doubling T multiplies the saved bytes by 4 and the work by 4");
  check(linear, "fused, doubling T multiplies the saved bytes by 2 and the work by 4");
}

int main() { return run_lesson(lesson); }
