#include "flashtape/train/dataset.h"

#include "flashtape/core/kernel.h"
#include "flashtape/core/philox.h"

namespace ft {

Dataset::Dataset(std::vector<int32_t> tokens)
    : tokens_(std::make_shared<std::vector<int32_t>>(std::move(tokens))), end_(std::ssize(*tokens_)) {}

std::pair<Dataset, Dataset> Dataset::split(double fraction) const {
  require(0 <= fraction && fraction <= 1, "split: the fraction must be from 0 to 1, got ", fraction);
  std::pair parts(*this, *this);
  parts.first.end_ = parts.second.begin_ =
      begin_ + static_cast<int64_t>(static_cast<double>(size()) * (1 - fraction));
  return parts;
}

Batch Dataset::random_batch(int batch, int context, uint64_t seed, int64_t step) const {
  require(batch >= 1 && context >= 1, "a batch needs a positive size and context, got ", batch, " and ",
          context);
  require(size() > context, "a context of ", context, " needs at least ", context + 1,
          " tokens, but there are ", size());
  const detail::Philox philox(detail::Philox(~seed).bits64(step));  // ~seed: apart from the model's numbers
  std::vector<int64_t> starts(batch);
  for (int b = 0; b < batch; ++b) starts[b] = static_cast<int64_t>(philox.bits64(b) % (size() - context));
  return gather(starts, context);
}

int64_t Dataset::window_count(int context) const {
  require(context >= 1, "a window needs a positive context, got ", context);
  return size() < 2 ? 0 : detail::ceil_div(size() - 1, context);
}

Batch Dataset::windows(int context, int64_t first, int64_t count, int64_t every) const {
  require(first >= 0 && count >= 1 && every >= 1 && first + (count - 1) * every < window_count(context),
          "windows: there are only ", window_count(context));
  std::vector<int64_t> starts(count);
  for (int64_t i = 0; i < count; ++i) starts[i] = (first + i * every) * context;
  return gather(starts, static_cast<int>(std::min<int64_t>(context, size() - 1)));
}

Batch Dataset::gather(const std::vector<int64_t>& starts, int context) const {
  const Shape shape{std::ssize(starts), context};
  Batch batch{Tensor::zeros(shape, DType::i32), Tensor::full(shape, -1, DType::i32)};
  for (int64_t b = 0; b < shape[0]; ++b) {
    const int32_t* from = tokens_->data() + begin_ + starts[b];
    const int64_t length = std::min<int64_t>(context, size() - 1 - starts[b]);
    std::copy_n(from, length, batch.inputs.mutable_data<int32_t>() + b * context);
    std::copy_n(from + 1, length, batch.targets.mutable_data<int32_t>() + b * context);
  }
  return batch;
}

}  // namespace ft
