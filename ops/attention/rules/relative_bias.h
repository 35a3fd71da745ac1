// Kernels read a relative bias from a table that has an entry for every distance in the call, and a margin on
// each side for the tiles that overhang it, so they check no bounds. This is the way to that table and back.
#pragma once

#include "flashtape/ops/attention/problem.h"

namespace ft::detail {

class RelativeTable {
 public:
  explicit RelativeTable(const Problem& p)
      : p_(p),
        size_(int64_t{p.queries} + p.keys + 2 * kCell),
        origin_(kCell + p.keys - 1 + p.part_diagonal) {}

  int64_t size() const { return size_; }
  int64_t origin() const { return origin_; }  // the entry for the key at a query's own position

  // From the caller's [Hq, L] to [Hq, size()], in f32 (or f64).
  Tensor expand(const Tensor& given) const;
  // Zeros for the kernels to add the table's gradient to, which `rules` is given.
  Tensor start_gradient(ScoreRules& rules) const;
  // From those sums to the gradient of a caller's table of this shape.
  Tensor finish_gradient(const Tensor& sums, const Shape& given) const;

 private:
  template <class F>
  void for_each_piece(const Tensor& table, const Tensor& given, const F& f) const;

  Problem p_;
  int64_t size_, origin_;
};

}  // namespace ft::detail
