#include "flashtape/train/data/batch_source.h"

#include <numeric>

#include "flashtape/core/files/files.h"
#include "flashtape/core/philox.h"

namespace ft {
namespace {

NamedTensors named(const Batch& batch) { return {{"inputs", batch.inputs}, {"targets", batch.targets}}; }

// The examples row_of(0) to row_of(count - 1).
NamedTensors take(const NamedTensors& examples, int64_t count,
                  const std::function<int64_t(int64_t)>& row_of) {
  NamedTensors taken =
      examples.map([&](const Tensor& all) { return Tensor::empty(all.shape().with(0, count), all.dtype()); });
  for (int64_t i = 0; i < count; ++i) {
    const int64_t row = row_of(i);
    for (const auto& [name, tensor] : taken) tensor.select(0, i).copy_from(examples[name].select(0, row));
  }
  return taken;
}

// The examples in an endless sequence of epochs, each in an order that depends on the seed and its number.
class EpochOrder {
 public:
  explicit EpochOrder(int64_t size) : order_(size) {}

  int64_t at(uint64_t seed, int64_t position) {
    const uint64_t key = detail::Philox(~seed).bits64(position / std::ssize(order_));
    if (key != key_) shuffle(key);
    return order_[position % std::ssize(order_)];
  }

 private:
  // std::shuffle's result differs between standard libraries, and a run must resume on any.
  void shuffle(uint64_t key) {
    key_ = key;
    std::iota(order_.begin(), order_.end(), 0);
    for (size_t i = 1; i < order_.size(); ++i)
      std::swap(order_[i], order_[detail::Philox(key).bits64(i) % (i + 1)]);
  }

  std::vector<int64_t> order_;
  std::optional<uint64_t> key_;
};

}  // namespace

BatchSource::BatchSource(const Dataset& text) : text_(text) {
  draw_ = [text](const BatchRequest& request) {
    return named(
        text.random_batch(static_cast<int>(request.rows), request.context, request.seed, request.step));
  };
}

BatchSource BatchSource::of_examples(const NamedTensors& examples) {
  require(examples.rows() >= 1, "a batch source needs at least one example");
  BatchSource source;
  const NamedTensors all = examples.to(Device::cpu);
  source.rows_ = all.rows();
  source.all_rows_ = [all](int /*context*/) -> const NamedTensors& { return all; };
  source.draw_ = [all, order = EpochOrder(all.rows())](const BatchRequest& request) mutable {
    return take(all, request.rows,
                [&](int64_t i) { return order.at(request.seed, (request.step - 1) * request.rows + i); });
  };
  return source;
}

BatchSource BatchSource::generated(Draw draw, int64_t evaluation_rows) {
  require(draw != nullptr && evaluation_rows >= 1,
          "a generated batch source needs a function, and a row to evaluate on");
  BatchSource source;
  source.is_generated_ = true;
  source.draw_ = [draw = std::move(draw)](const BatchRequest& request) {
    const random::ScopedState own_numbers(
        {.seed = ~request.seed, .step = request.step});  // apart from the model's
    NamedTensors batch = draw(request).to(Device::cpu);
    require(batch.rows() == request.rows, "the batch source was asked for ", request.rows, " rows, but gave ",
            batch.rows());
    return batch;
  };
  source.rows_ = evaluation_rows;
  // Training starts at step 1, so step 0 is free. Its rows are drawn once for each context.
  source.all_rows_ = [draw = source.draw_, evaluation_rows,
                      drawn = std::map<int, NamedTensors>()](int context) mutable -> const NamedTensors& {
    if (!drawn.contains(context))
      drawn[context] = draw({.rows = evaluation_rows, .context = context, .step = 0});
    return drawn[context];
  };
  return source;
}

NamedTensors BatchSource::draw(const BatchRequest& request) const {
  require(request.rows >= 1 && request.step >= 1, "a batch needs rows, and steps count from 1; got ",
          request.rows, " rows of step ", request.step);
  return draw_(request);
}

int64_t BatchSource::size(int context) const { return text_ ? text_->window_count(context) : rows_; }

NamedTensors BatchSource::read(int context, int64_t first, int64_t count, int64_t every) const {
  if (text_) return named(text_->windows(context, first, count, every));
  require(first >= 0 && count >= 1 && every >= 1 && first + (count - 1) * every < rows_,
          "read: there are only ", rows_, " rows");
  return take(all_rows_(context), count, [&](int64_t i) { return first + i * every; });
}

// Of examples, it covers their number and at most 1,024 rows from all over. Of a generated source, it covers
// the names, dtypes and shapes alone, since floats may be computed a little differently on the machine that
// resumes.
uint32_t BatchSource::fingerprint(int context) const {
  if (text_) return text_->fingerprint();
  const int64_t every = rows_ / 1024 + 1;
  uint32_t crc = detail::crc32c(&rows_, sizeof(rows_));
  for (const auto& [name, tensor] :
       is_generated_ ? draw({1, context}) : read(context, 0, (rows_ + every - 1) / every, every)) {
    const std::string label = detail::join(name, tensor);
    crc = detail::crc32c(label.data(), label.size(), crc);
    if (!is_generated_) crc = detail::crc32c(tensor.raw(), tensor.bytes(), crc);
  }
  return crc;
}

}  // namespace ft
