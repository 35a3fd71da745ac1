// Lesson 6: a plain FlashAttention-1 kernel, checked and then timed beside the library's kernels.
#include <string>

#include "6_gpu_ladder.cuh"
#include "lesson.h"

void lesson() {
  const ft::Tensor q = random_input(), k = random_input(), v = random_input();
  const ft::Var exact = ft::attention(q, k, v, {.backend = ft::Backend::tiled});
  std::printf("%s; forward, B %d, T %d, H %d, D %d\n", ft::describe(kGpu).c_str(), B, T, H, D);
  check(relative_error(flash1(q, k, v), exact) < 1e-4, "flash1 gives the library's result");

  std::printf("\n%-11s %-5s %8s %10s %8s\n", "rung", "dtype", "ms", "memory", "error");
  bool accurate = true;
  const auto rung = [&](const std::string& name, ft::DType dtype, double tolerance) {
    const ft::Tensor qs = q.to(dtype), ks = k.to(dtype), vs = v.to(dtype);
    std::function<ft::Tensor()> call = [&] { return flash1(qs, ks, vs); };
    std::printf("%-11s %-5s ", name.c_str(), std::string(ft::name_of(dtype)).c_str());
    if (name != "flash1") {
      const ft::AttentionOptions options{.backend = ft::parse_backend(name)};
      call = [&, options] { return ft::attention(qs, ks, vs, options).value(); };
      try {
        call();
      } catch (const ft::Error& error) {  // this GPU is too old, or too small
        std::printf("skipped: %s\n", error.what());
        return;
      }
    }
    const double error = relative_error(call(), exact);
    ft::memory::reset_peak(kGpu);
    const double ms = milliseconds(call);
    const ft::memory::Usage usage = ft::memory::usage(kGpu);
    std::printf("%8.2f %10s %8.0e\n", ms, ft::memory::format_bytes(usage.peak - usage.live).c_str(), error);
    accurate = accurate && error < tolerance;
  };
  for (const char* name : {"unfused", "flash1", "tiled"}) rung(name, ft::DType::f32, 1e-4);
  for (const char* name : {"unfused", "flash2", "flash3"}) rung(name, ft::DType::bf16, 0.02);
  rung("flash3-fp8", ft::DType::bf16, 0.1);
  check(accurate, "each rung is as exact as its number format allows");
}

int main() { return ft::cuda_available() ? run_lesson(lesson) : skip_for_lack_of_a_gpu(); }
