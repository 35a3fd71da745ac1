#include "flashtape/models/decoding_step.h"

namespace ft::detail {

const Tensor& DecodingStep::run(KvCache& cache, const std::vector<std::vector<int32_t>>& texts,
                                const std::vector<int>& chosen) {
  cache.extend(chosen, 1);
  const int64_t width = cache.rounded_length();
  const Tensor rows = Tensor::zeros({std::ssize(chosen), width}, DType::i32);
  for (auto* end = rows.mutable_data<int32_t>(); const int s : chosen)
    std::copy_backward(texts[s].begin(), texts[s].end(), end += width);

  if (!ids_.defined() || ids_.shape() != rows.shape()) {
    ids_ = Tensor::empty(rows.shape(), DType::i32, model_.device());
    logits_ = {};
    replay_ = {};
  }
  ids_.copy_from(rows);

  const auto work = [&] {
    const Pass pass = Pass().with_cache(cache, ids_.slice(1, 0, width - 1));
    const Var hidden = model_.hidden(ids_.slice(1, width - 1, width), pass);
    const Tensor logits = model_.logits_of(hidden).value().select(1, 0);
    if (!logits_.defined()) logits_ = Tensor::like(logits);
    logits_.copy_from(logits);
    // Some steps cannot be replayed: the unfused op is launched for the lengths of this one.
    graph_ = graph_ && cache.is_replayable_;
  };
  if (graph_ && Replay::is_possible(model_.device())) {
    replay_.run(work);
  } else {
    work();
  }
  return logits_;
}

}  // namespace ft::detail
