#include "flashtape/ops/attention/rules/relative_bias.h"

#include "flashtape/ops/reduce/sum.h"

namespace ft::detail {

// Calls f(part of the table, the caller's entries for it): for the entries that the two share, and for what
// lies beyond each end of the caller's.
template <class F>
void RelativeTable::for_each_piece(const Tensor& table, const Tensor& given, const F& f) const {
  const int64_t shift = origin_ - p_.relative_centre, entries = given.dim(1);
  const int64_t begin = std::clamp<int64_t>(shift, 0, size_), end = std::clamp(shift + entries, begin, size_);
  if (entries == 0) return;
  if (begin < end) f(table.slice(1, begin, end), given.slice(1, begin - shift, end - shift));
  if (begin > 0) f(table.slice(1, 0, begin), given.slice(1, 0, 1));
  if (end < size_) f(table.slice(1, end, size_), given.slice(1, entries - 1, entries));
}

Tensor RelativeTable::expand(const Tensor& given) const {
  Tensor table = Tensor::empty({p_.heads, size_}, accumulator_of(p_.dtype), p_.device);
  for_each_piece(table, given, [](const Tensor& piece, const Tensor& entries) { piece.copy_from(entries); });
  return table;
}

Tensor RelativeTable::start_gradient(ScoreRules& rules) const {
  Tensor sums = Tensor::zeros({ExactSums::kBins, p_.heads, size_, 2}, DType::i32, p_.device);
  rules.drelative = ExactSums{static_cast<double*>(sums.mutable_raw()), p_.heads * size_}.from(origin_);
  return sums;
}

Tensor RelativeTable::finish_gradient(const Tensor& sums, const Shape& given) const {
  const Tensor table = Tensor::empty({p_.heads, size_}, accumulator_of(p_.dtype), p_.device);
  dispatch_floating(table.dtype(), [&]<class T>() {
    using R = Real<T>;
    const ExactSums all{static_cast<double*>(sums.mutable_raw()), table.numel()};
    run_as<R>(p_.device, Each<ReadExactSums<R>>{table.numel(), {all, table.mutable_data<R>()}});
  });
  Tensor gradient = Tensor::zeros(given, table.dtype(), p_.device);
  for_each_piece(table, gradient, [](const Tensor& piece, const Tensor& entries) {
    entries.add_from(sum_to(piece, entries.shape()));
  });
  return gradient;
}

}  // namespace ft::detail
