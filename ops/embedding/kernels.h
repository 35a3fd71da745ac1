#pragma once

#include "flashtape/autograd/var.h"
#include "flashtape/core/index_fault.h"
#include "flashtape/core/rows.h"

namespace ft::detail {

// In these three, a table is [V, C], and `what` names an id that is not under `count` in the error. The first
// two take contiguous ids on the table's device.
Tensor gather_rows(const char* what, const Tensor& table, const Tensor& ids, int64_t count);
// Puts each of `rows` [..., C] into the row of the target that its id names. The ids must have been checked.
// It keeps the target's Leaf::used_rows up to date, if it is given them.
void scatter_rows(const Tensor& rows, const Tensor& ids, const GradTarget& target,
                  const Tensor& used_rows = {});
// gather_rows as an op on the tape.
Var take_rows(const char* op, const char* what, const Var& table, const Tensor& ids, int64_t count);

template <class T>
struct GatherRows {
  using Element = T;
  IndexCheck is_row;
  const T* table;
  const int32_t* ids;
  T* out;

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    const int64_t id = ids[row.index];
    if (!is_row(id)) return;
    row.map(
        out + row.index * row.width, [](int, Real<T> x) { return x; }, table + id * row.width);
  }
};

template <class R>
struct ClearRows {
  using Element = R;
  static constexpr bool kTakesFlags = true;
  R* x;

  template <class Row>
  FT_HOST_DEVICE void operator()(const Row& row) const {
    row.map(x + row.index * row.width, [](int) { return R{0}; });
  }
};

struct MarkRows {
  const int32_t* ids;
  int64_t rows;
  int32_t* is_used;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    if (0 <= ids[i] && ids[i] < rows) is_used[ids[i]] = 1;
  }
};

// dtable[ids[i]] += dy[i], in an order that repeats on the CPU, and in deterministic mode.
struct ScatterRows {
  Tensor ids;     // [N]
  Tensor dy;      // [N, C], dense
  Tensor dtable;  // [V, C], in dy's accumulator type
  Tensor spans;   // the GPU's workspace in deterministic mode: i32 [V, 2]

  void cpu() const;
  void cuda() const;
};

}  // namespace ft::detail
