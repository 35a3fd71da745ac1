#pragma once

#include <memory>

#include "flashtape/models/chat/example.h"
#include "flashtape/models/model.h"

namespace ft {

// Whole examples, packed into rows of `context` tokens. Each epoch shuffles them and packs them anew. A batch
// has "inputs", "targets" and "positions", by which attention stays within each example. Copies share the
// examples.
class PackedExamples {
 public:
  // Throws if an example is longer than the context, or has nothing to score.
  PackedExamples(std::vector<TokenExample> examples, int context);

  const std::vector<TokenExample>& examples() const { return *examples_; }
  int context() const { return context_; }
  uint32_t fingerprint() const;

  // To train: `count` rows from row `first` on, in the endless sequence of this seed's epochs.
  NamedTensors draw(uint64_t seed, int64_t first, int64_t count) const;
  // How many of those rows make this many epochs. Epochs can differ by a few rows.
  double rows_of_epochs(uint64_t seed, double epochs) const;

  // To evaluate: one packing that is always the same.
  int64_t rows() const { return std::ssize(*fixed_rows_); }
  NamedTensors read(int64_t first, int64_t count, int64_t every = 1) const;
  // The share of those rows' tokens that are padding.
  double padding() const { return padding_; }

 private:
  using Row = std::vector<int32_t>;  // the indices of its examples
  // What has been worked out for the last seed.
  struct Epochs {
    uint64_t seed = 0;
    std::vector<int64_t> starts{0};  // the first row of each
    int64_t current = -1;
    std::vector<Row> rows{};  // of the current one
  };

  std::vector<Row> pack(uint64_t seed, int64_t epoch) const;
  const std::vector<Row>& rows_of(uint64_t seed, int64_t epoch) const;
  int64_t start_of(uint64_t seed, int64_t epoch) const;
  NamedTensors batch_of(const std::vector<Row>& rows) const;

  std::shared_ptr<const std::vector<TokenExample>> examples_;
  int context_;
  std::shared_ptr<const std::vector<Row>> fixed_rows_;
  double padding_ = 0;
  mutable Epochs epochs_;
};

}  // namespace ft
