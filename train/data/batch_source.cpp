#include "flashtape/train/data/batch_source.h"

#include <bit>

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

// Where the row at `position` lies in an endless sequence of epochs of `size` rows each.
class EpochPlace {
 public:
  EpochPlace(uint64_t seed, int64_t position, int64_t size)
      : epoch_(detail::Philox(~seed).bits64(position / size)), within_(position % size), size_(size) {}

  // Each epoch has an order of its own. A Feistel network permutes the numbers of some even count of bits,
  // and needs no table, however large the data. It is applied again until its result is one of the rows.
  int64_t row() const {
    const int half_bits = static_cast<int>(std::bit_width(size_) + 1) / 2;
    const uint64_t mask = (uint64_t{1} << half_bits) - 1;
    uint64_t index = within_;
    do {
      for (uint64_t round = 1; round <= 6; ++round) {
        const uint64_t low = index & mask, high = index >> half_bits;
        index = low << half_bits | ((high ^ epoch_.bits64(round << 32 | low)) & mask);
      }
    } while (index >= size_);
    return static_cast<int64_t>(index);
  }
  // A number under `bound` that is the same throughout an epoch.
  int64_t offset(int64_t bound) const { return static_cast<int64_t>(epoch_.bits64(0) % bound); }

 private:
  detail::Philox epoch_;
  uint64_t within_, size_;
};

}  // namespace

BatchSource::BatchSource(const Dataset& text) : text_(text) {
  draw_ = [text](const BatchRequest& request) {
    return named(
        text.random_batch(static_cast<int>(request.rows), request.context, request.seed, request.step));
  };
}

// The windows of an epoch run on around the end of the text. The one that would cross it is moved back to
// fit.
BatchSource BatchSource::shuffled(const Dataset& text) {
  BatchSource source(text);
  source.draw_ = [text](const BatchRequest& request) {
    const int64_t context = request.context, last_start = text.size() - 1 - context;
    require(context >= 1 && last_start >= 0, "a context of ", context, " needs at least ", context + 1,
            " tokens, but there are ", text.size());
    return named(text.gather(request.rows, request.context, [&](int64_t i) {
      const EpochPlace place(request.seed, (request.step - 1) * request.rows + i,
                             text.window_count(request.context));
      const int64_t start = place.row() * context + place.offset(context);
      return start < text.size() - 1 ? std::min(start, last_start) : 0;
    }));
  };
  return source;
}

BatchSource::BatchSource(const PackedExamples& examples) : packed_(examples), rows_(examples.rows()) {
  draw_ = [examples](const BatchRequest& request) {
    require(request.context == examples.context(), "the examples are packed for a context of ",
            examples.context(), ", and not of ", request.context);
    return examples.draw(request.seed, (request.step - 1) * request.rows, request.rows);
  };
}

BatchSource BatchSource::of_examples(const NamedTensors& examples) {
  require(examples.rows() >= 1, "a batch source needs at least one example");
  BatchSource source;
  const NamedTensors all = examples.to(Device::cpu);
  source.rows_ = all.rows();
  source.all_rows_ = [all](int /*context*/) -> const NamedTensors& { return all; };
  source.draw_ = [all](const BatchRequest& request) {
    return take(all, request.rows, [&](int64_t i) {
      return EpochPlace(request.seed, (request.step - 1) * request.rows + i, all.rows()).row();
    });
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
  if (packed_) return packed_->read(first, count, every);
  require(first >= 0 && count >= 1 && every >= 1 && first + (count - 1) * every < rows_,
          "read: there are only ", rows_, " rows");
  return take(all_rows_(context), count, [&](int64_t i) { return first + i * every; });
}

// Of examples, it covers their number and at most 1,024 rows from all over. Of a generated source, it covers
// the names, dtypes and shapes alone, since floats may be computed a little differently on the machine that
// resumes.
uint32_t BatchSource::fingerprint(int context) const {
  if (text_) return text_->fingerprint();
  if (packed_) return packed_->fingerprint();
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
