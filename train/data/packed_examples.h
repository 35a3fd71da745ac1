// PackedExamples, which packs whole examples, such as chats, into rows of `context` tokens.
#pragma once

#include <memory>

#include "flashtape/models/chat/example.h"
#include "flashtape/models/model.h"

namespace ft {

// Each epoch shuffles the examples and packs them again. A batch has "inputs", "targets" and "positions", and
// the positions mark where examples start, so that attention stays within each. Copies share the examples.
class PackedExamples {
 public:
  // Throws if an example is longer than the context, or has nothing to score.
  PackedExamples(std::vector<TokenExample> examples, int context);

  const std::vector<TokenExample>& examples() const { return *examples_; }
  int context() const { return context_; }
  uint32_t fingerprint() const;  // a checksum, to detect changed data

  // For training: returns `count` rows, starting at row `first` of the endless series of this seed's epochs.
  NamedTensors draw(uint64_t seed, int64_t first, int64_t count) const;
  // Returns how many training rows make up this many epochs. Epochs can differ in length by a few rows.
  double rows_of_epochs(uint64_t seed, double epochs) const;

  // For evaluation, there is one fixed packing. rows() is its number of rows, and read() returns `count` of
  // them, starting at row `first` with a stride of `every`.
  int64_t rows() const { return std::ssize(*fixed_rows_); }
  NamedTensors read(int64_t first, int64_t count, int64_t every = 1) const;
  // The fraction of the fixed packing's tokens that are padding.
  double padding() const { return padding_; }

 private:
  using Row = std::vector<int32_t>;  // the indices of its examples
  // A cache of the packing for the most recent seed.
  struct Epochs {
    uint64_t seed = 0;
    std::vector<int64_t> starts{0};  // the first row of each epoch
    int64_t current = -1;
    std::vector<Row> rows{};  // the rows of the current epoch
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
