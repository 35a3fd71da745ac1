// Kernels that work along the rows of dense tensors, written once for both devices. The formula is a struct
// whose operator() takes a Row and calls, with pointers to that row's elements:
//   row.sum(f, in...), row.max(f, in...)   to reduce f(j, in[j]...) over the row
//   row.map(out, f, in...)                 to set out[j] = f(j, in[j]...)
// On the GPU many threads run the formula together (rows.cuh), so only row.leader() stores single values.
#pragma once

#include <algorithm>
#include <climits>

#include "flashtape/core/kernel.h"

#ifndef __CUDACC__
#include "flashtape/core/cpu_row.h"
#endif

namespace ft::detail {

template <class T>
struct CpuRow;

template <class Formula>
struct Rows {
  int64_t count;
  int width;
  Formula formula;
  int64_t passes = 1;                // roughly, over a row: whether threads are worth it
  const int32_t* is_used = nullptr;  // if it is given, the rows where it is 0 are skipped

  void cpu() const {
    parallel_for(count, width * passes, [&](int64_t begin, int64_t end) { run_range(begin, end); });
  }
  void cuda() const;

  [[gnu::flatten]] void run_range(int64_t begin, int64_t end) const {
    const Formula local = formula;  // a copy that no store can alias
    for (int64_t i = begin; i < end; ++i) {
      if (is_used == nullptr || is_used[i] != 0) local(CpuRow<typename Formula::Element>{i, width});
    }
  }
};

// Runs `formula` on each row (the last dimension) of a tensor like `x`.
template <class Formula>
void for_each_row(const Tensor& x, const Formula& formula, int64_t passes = 1,
                  const int32_t* is_used = nullptr) {
  require(x.dim(-1) <= INT_MAX / 2, "a row can have at most 2^30 elements, got ", x);
  const Rows<Formula> kernel{x.shape().numel(0, x.rank() - 1), static_cast<int>(x.dim(-1)), formula, passes,
                             is_used};
  run_as<typename Formula::Element>(x.device(), kernel);
}

// The same for the rows whose i32 flags are not 0, or for all if there are no flags. The formula must say
// that it `kTakesFlags`.
template <class Formula>
requires Formula::kTakesFlags void for_used_rows(const Tensor& x, const Tensor& flags,
                                                 const Formula& formula) {
  for_each_row(x, formula, 1, flags.defined() ? flags.data<int32_t>() : nullptr);
}

}  // namespace ft::detail
