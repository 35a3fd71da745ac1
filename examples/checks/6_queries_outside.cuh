// The check of lesson 6's second exercise.
#pragma once

inline std::string check_kernel() {
  const ft::Tensor q = random_input(), k = random_input(), v = random_input();
  const auto error_with = [&](const ft::Tensor& keys, const ft::Tensor& values) {
    return relative_error(queries_outside(q, keys, values), ft::attention(q, keys, values));
  };
  const double error = error_with(k, v);
  const cudaError_t status = cudaGetLastError();
  ft::require(status == cudaSuccess, "The kernel did not run: ", cudaGetErrorString(status));
  ft::require(std::isfinite(error), "The output has a NaN or an infinity.\nIs l updated for every tile?");
  if (error >= 1e-4) {
    // If all keys are 0, m never rises after the first tile, so the scores and shrink do not matter.
    const bool sums_are_right = error_with(ft::Tensor::zeros(k.shape(), k.dtype(), kGpu), v) < 1e-4;
    ft::fail("The output's relative error is ", error, ".\n",
             sums_are_right
                 ? "It is right when all scores are equal. Check the score's scale, that m is the whole "
                   "warp's maximum, and that both l and u are multiplied by shrink."
                 : "It is wrong even when all scores are equal. l needs the whole warp's sum, and u[c] "
                   "needs column lane + 32 c of all 32 values.");
  }
  const double ratio =
      milliseconds([&] { return flash1(q, k, v); }) / milliseconds([&] { return queries_outside(q, k, v); });
  std::ostringstream remark;
  remark << "Your kernel is " << std::fixed << std::setprecision(1) << ratio << " times as fast as flash1.";
  return remark.str();
}

int main() {
  return ft::cuda_available() ? check_exercises({{"6b, queries outside", check_kernel}})
                              : skip_for_lack_of_a_gpu();
}
