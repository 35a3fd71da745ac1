#include "flashtape/train/data/batch_source.h"

#include <bit>
#include <iomanip>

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

// Of the tensors' names, dtypes and shapes, and if asked for, of their values.
uint32_t fingerprint_of(int64_t all_rows, const NamedTensors& sample, bool with_values) {
  uint32_t crc = detail::crc32c(&all_rows, sizeof(all_rows));
  for (const auto& [name, tensor] : sample) {
    const std::string label = detail::join(name, tensor);
    crc = detail::crc32c(label.data(), label.size(), crc);
    if (with_values) crc = detail::crc32c(tensor.raw(), tensor.bytes(), crc);
  }
  return crc;
}

int64_t first_row_of(const BatchRequest& request) { return (request.step - 1) * request.rows; }

struct TextRows : BatchSource::Interface {
  explicit TextRows(Dataset tokens) : text(std::move(tokens)) {
    facts = {.count = text.size(), .unit = "tokens", .is_text = true};
  }
  NamedTensors draw(const BatchRequest& request) const override {
    return named(
        text.random_batch(static_cast<int>(request.rows), request.context, request.seed, request.step));
  }
  int64_t size(int context) const override { return text.window_count(context); }
  NamedTensors read(int context, int64_t first, int64_t count, int64_t every) const override {
    return named(text.windows(context, first, count, every));
  }
  uint32_t fingerprint(int /*context*/) const override { return text.fingerprint(); }

  Dataset text;
};

struct ShuffledTextRows : TextRows {
  using TextRows::TextRows;

  // The rows of an epoch run on around the end of the text. The one that would cross it is moved back to fit.
  NamedTensors draw(const BatchRequest& request) const override {
    const int64_t context = request.context, last_start = text.size() - 1 - context;
    require(context >= 1 && last_start >= 0, "too little text: a context of ", context, " needs at least ",
            context + 1, " tokens, but there are ", text.size());
    return named(text.gather(request.rows, request.context, [&](int64_t i) {
      const EpochPlace place(request.seed, first_row_of(request) + i, size(request.context));
      const int64_t start = place.row() * context + place.offset(context);
      return start < text.size() - 1 ? std::min(start, last_start) : 0;
    }));
  }
};

struct DocumentRows : BatchSource::Interface {
  DocumentRows(BatchSource whole_rows, int32_t start_token)
      : rows(std::move(whole_rows)), start(start_token) {
    facts = rows.facts();
    facts.is_packed = true;
  }
  NamedTensors with_positions(NamedTensors batch) const {
    batch.set("positions", document_positions(batch["inputs"], start));
    return batch;
  }
  NamedTensors draw(const BatchRequest& request) const override { return with_positions(rows.draw(request)); }
  int64_t size(int context) const override { return rows.size(context); }
  NamedTensors read(int context, int64_t first, int64_t count, int64_t every) const override {
    return with_positions(rows.read(context, first, count, every));
  }
  uint32_t fingerprint(int context) const override { return rows.fingerprint(context); }

  BatchSource rows;
  int32_t start;
};

struct PackedRows : BatchSource::Interface {
  explicit PackedRows(PackedExamples examples) : packed(std::move(examples)) {
    int64_t tokens = 0, scored = 0;
    for (const TokenExample& example : packed.examples()) {
      tokens += example.length();
      scored += std::ranges::count(example.is_scored, true);
    }
    facts = {.count = std::ssize(packed.examples()),
             .unit = packed.examples().size() == 1 ? "example" : "examples",
             .details = detail::join(tokens, " tokens, of which ", scored, " are scored; ", std::fixed,
                                     std::setprecision(1), 100 * packed.padding(), "% padding"),
             .is_packed = true,
             .padding = packed.padding()};
  }
  NamedTensors draw(const BatchRequest& request) const override {
    require(request.context == packed.context(), "the examples are packed for a context of ",
            packed.context(), ", and not of ", request.context);
    return packed.draw(request.seed, first_row_of(request), request.rows);
  }
  int64_t size(int /*context*/) const override { return packed.rows(); }
  NamedTensors read(int /*context*/, int64_t first, int64_t count, int64_t every) const override {
    return packed.read(first, count, every);
  }
  uint32_t fingerprint(int /*context*/) const override { return packed.fingerprint(); }
  double rows_in(double epochs, int /*context*/, uint64_t seed) const override {
    return packed.rows_of_epochs(seed, epochs);
  }

  PackedExamples packed;
};

struct StoredRows : BatchSource::Interface {
  StoredRows(const NamedTensors& examples, const BatchSource::Facts& given) : all(examples.to(Device::cpu)) {
    facts = given;
    facts.count = all.rows();
  }
  NamedTensors draw(const BatchRequest& request) const override {
    return take(all, request.rows, [&](int64_t i) {
      return EpochPlace(request.seed, first_row_of(request) + i, all.rows()).row();
    });
  }
  int64_t size(int /*context*/) const override { return all.rows(); }
  NamedTensors read(int /*context*/, int64_t first, int64_t count, int64_t every) const override {
    return take(all, count, [&](int64_t i) { return first + i * every; });
  }
  // It covers at most 1,024 rows from all over.
  uint32_t fingerprint(int context) const override {
    const int64_t every = all.rows() / 1024 + 1;
    return fingerprint_of(all.rows(), read(context, 0, (all.rows() + every - 1) / every, every), true);
  }

  NamedTensors all;
};

struct GeneratedRows : BatchSource::Interface {
  GeneratedRows(BatchSource::Draw function, int64_t rows)
      : generate(std::move(function)), evaluation_rows(rows) {}
  NamedTensors draw(const BatchRequest& request) const override {
    const random::ScopedState apart_from_the_models({.seed = ~request.seed, .step = request.step});
    NamedTensors batch = generate(request).to(Device::cpu);
    require(batch.rows() == request.rows, "the batch source was asked for ", request.rows, " rows, but gave ",
            batch.rows());
    return batch;
  }
  int64_t size(int /*context*/) const override { return evaluation_rows; }
  // Training starts at step 1, so step 0 is free. Its rows are drawn once for each context.
  NamedTensors read(int context, int64_t first, int64_t count, int64_t every) const override {
    if (!drawn.contains(context))
      drawn[context] = draw({.rows = evaluation_rows, .context = context, .step = 0});
    return take(drawn[context], count, [&](int64_t i) { return first + i * every; });
  }
  // Floats may be computed a little differently on the machine that resumes, so it covers no values.
  uint32_t fingerprint(int context) const override {
    return fingerprint_of(evaluation_rows, draw({1, context}), false);
  }

  BatchSource::Draw generate;
  int64_t evaluation_rows;
  mutable std::map<int, NamedTensors> drawn;
};

}  // namespace

BatchSource::BatchSource(const Dataset& text) : kind_(std::make_shared<TextRows>(text)) {}

BatchSource BatchSource::shuffled(const Dataset& text) {
  return BatchSource(std::make_shared<ShuffledTextRows>(text));
}

BatchSource::BatchSource(const PackedExamples& examples) : kind_(std::make_shared<PackedRows>(examples)) {}

BatchSource BatchSource::of_examples(const NamedTensors& examples) { return of_examples(examples, {}); }

BatchSource BatchSource::of_examples(const NamedTensors& examples, const Facts& facts) {
  require(examples.rows() >= 1, "a batch source needs at least one example");
  return BatchSource(std::make_shared<StoredRows>(examples, facts));
}

BatchSource BatchSource::generated(Draw draw, int64_t evaluation_rows) {
  require(draw != nullptr && evaluation_rows >= 1,
          "a generated batch source needs a function, and a row to evaluate on");
  return BatchSource(std::make_shared<GeneratedRows>(std::move(draw), evaluation_rows));
}

BatchSource BatchSource::as_documents(int32_t start) const {
  require(!facts().is_packed, "the rows are packed already");
  return BatchSource(std::make_shared<DocumentRows>(*this, start));
}

const BatchSource::Interface& BatchSource::kind() const {
  if (kind_ == nullptr) fail("the batch source has no data");
  return *kind_;
}

NamedTensors BatchSource::draw(const BatchRequest& request) const {
  require(request.rows >= 1 && request.step >= 1, "a batch needs rows, and steps count from 1; got ",
          request.rows, " rows of step ", request.step);
  return kind().draw(request);
}

double BatchSource::rows_in(double epochs, int context, uint64_t seed) const {
  require(facts().count > 0, "generated data has no epochs; use --steps or --minutes");
  return kind().rows_in(epochs, context, seed);
}

NamedTensors BatchSource::read(int context, int64_t first, int64_t count, int64_t every) const {
  require(first >= 0 && count >= 1 && every >= 1 && first + (count - 1) * every < size(context),
          "read: there are only ", size(context), " rows");
  return kind().read(context, first, count, every);
}

}  // namespace ft
