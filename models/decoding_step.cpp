#include "flashtape/models/decoding_step.h"

#include "flashtape/ops/matmul/gemm.h"

namespace ft::detail {

Pass DecodingStep::pass_with(KvCache& cache, const Tensor& preceding) {
  Pass pass = Pass().with_cache(cache, preceding);
  pass.history = [this, inner = pass.history](const Tensor& ids) {
    return needs_history_ = true, inner(ids);
  };
  return pass;
}

const Tensor& DecodingStep::run(KvCache& cache, std::span<const Text> texts, bool graph) {
  std::vector<int> sequences(common_size(std::ssize(texts), model_.device(), /*sizes=*/2), KvCache::kPadding);
  std::ranges::transform(texts, sequences.begin(), &Text::sequence);
  cache.extend(sequences, 1);
  const int64_t width = needs_history_ ? cache.rounded_length() : 1;
  const Tensor rows = Tensor::zeros({std::ssize(sequences), width}, DType::i32);
  for (auto* end = rows.mutable_data<int32_t>(); const Text& text : texts)
    std::ranges::copy_backward(text.ids.last(std::min<size_t>(width, text.ids.size())), end += width);

  if (!ids_.defined() || ids_.shape() != rows.shape() || cache.rounded_length() != length_) {
    ids_ = hidden_ = {};
    replay_ = {};
    length_ = cache.rounded_length();
    ids_ = Tensor::empty(rows.shape(), DType::i32, model_.device());
  }
  ids_.copy_from(rows);

  const auto work = [&] {
    FewRowsProduct::parameters_are_settled = true;
    const std::shared_ptr<void> on_exit(nullptr,
                                        [](void*) { FewRowsProduct::parameters_are_settled = false; });
    const Pass pass = pass_with(cache, ids_.slice(1, 0, width - 1));
    const Tensor hidden = model_.hidden(ids_.slice(1, width - 1, width), pass).value();
    if (!hidden_.defined()) hidden_ = Tensor::like(hidden);
    hidden_.copy_from(hidden);
    // Some steps cannot be replayed: the unfused op is launched for the lengths of this one.
    is_replayable_ = is_replayable_ && cache.is_replayable_;
  };
  if (graph && is_replayable_ && Replay::is_possible(model_.device())) {
    replay_.run(work);
  } else {
    work();
  }
  return hidden_;
}

}  // namespace ft::detail
