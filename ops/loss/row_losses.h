#pragma once

#include <optional>

#include "flashtape/ops/arithmetic/formulas.h"
#include "flashtape/ops/loss/formulas.h"
#include "flashtape/ops/reduce/sum.h"

namespace ft::detail {

// The losses of the rows, gathered a chunk of logits at a time.
struct RowLosses {
  RowLosses(const char* op, const Shape& logits, const Tensor& like, const Tensor& targets,
            std::optional<int64_t> asked) {
    require(logits.rank() >= 1 && targets.defined() && targets.dtype() == DType::i32 &&
                targets.shape() == logits.without(-1),
            op, ": expected logits [..., C] and i32 targets [...], got ", logits, " and ", targets);
    require(1 <= asked.value_or(logits[-1]) && asked.value_or(1) <= logits[-1], op, ": ", asked.value_or(0),
            " classes do not fit logits ", logits);
    classes = static_cast<int>(asked.value_or(logits[-1]));
    ids = targets.to(like.device()).contiguous();
    log_sums = Tensor::empty({ids.numel()}, accumulator_of(like.dtype()), like.device());
    terms = Tensor::empty({ids.numel(), 2}, log_sums.dtype(), like.device());
  }

  IndexCheck class_check() const { return {"cross_entropy: target", classes, ids.device()}; }

  // Dense logits, of the rows from `first` on.
  void add(const Tensor& logits, int64_t first, bool overwrite_with_gradients, double softcap = 0) const {
    dispatch_floating(logits.dtype(), [&]<class T>() {
      const CrossEntropyForward<T> plain{classes,
                                         class_check(),
                                         logits.data<T>(),
                                         ids.data<int32_t>() + first,
                                         log_sums.mutable_data<Real<T>>() + first,
                                         terms.mutable_data<Real<T>>() + 2 * first,
                                         overwrite_with_gradients ? logits.mutable_data<T>() : nullptr};
      softcap == 0 ? for_each_row(logits, plain)
                   : for_each_row(logits, CappedCrossEntropyForward<T>{plain, static_cast<Real<T>>(softcap)});
    });
    IndexCheck::finish();
  }

  Tensor each() const { return terms.select(1, 0).clone().reshape(ids.shape()); }

  // The mean, and what it was divided by, which is at least 1.
  std::pair<Tensor, Tensor> mean() const {
    const Tensor totals = sum_to(terms, {2});
    const Tensor count = mapped(AtLeastOne(), totals.select(0, 1));
    return {mapped(Quotient(), totals.select(0, 0), count), count};
  }

  int classes;
  Tensor ids, log_sums;
  Tensor terms;  // [rows, 2]: the row's loss, and 1 if it counts
};

}  // namespace ft::detail
