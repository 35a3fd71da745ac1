#pragma once

#include <optional>

#include "flashtape/models/model.h"
#include "flashtape/train/data/dataset.h"
#include "flashtape/train/data/packed_examples.h"

namespace ft {

struct BatchRequest {
  int64_t rows;  // of the whole step, over all ranks and accumulated batches
  int context;   // the tokens in a row, for sources that can choose
  int step = 1;  // 0 asks a generated source for its rows to evaluate on
  uint64_t seed = 0;
};

// Where batches come from. A step's batch is a function of the request alone, so a run resumes with no state
// of the source's, and each rank can take its own rows. Batches are on the CPU, and copies share their data.
class BatchSource {
 public:
  using Draw = std::function<NamedTensors(const BatchRequest&)>;

  // Windows of a text, as "inputs" and "targets": at random places to train, and one after another to
  // evaluate.
  BatchSource(const Dataset& text);
  // The same, but to train, each epoch cuts the text into windows from a new offset, and shuffles them.
  static BatchSource shuffled(const Dataset& text);
  // Rows that are packed with whole examples. The context must be theirs.
  BatchSource(const PackedExamples& examples);
  // The rows of these tensors: shuffled anew for each epoch to train, and in their order to evaluate.
  static BatchSource of_examples(const NamedTensors& examples);
  // What `draw` returns. While it runs, ft::random gives numbers that depend only on the seed and the step.
  // It is evaluated on `evaluation_rows` rows that no step has, so it can serve as its own held-out data.
  static BatchSource generated(Draw draw, int64_t evaluation_rows = 256);

  NamedTensors draw(const BatchRequest& request) const;

  // For evaluation: how many rows there are; and `count` of them, row `first` and then every `every`-th.
  int64_t size(int context) const;
  NamedTensors read(int context, int64_t first, int64_t count, int64_t every = 1) const;

  // Notices that the data has changed without reading all of it.
  uint32_t fingerprint(int context) const;
  const std::optional<Dataset>& text() const { return text_; }             // if it was made from one
  const std::optional<PackedExamples>& packed() const { return packed_; }  // likewise
  bool is_generated() const { return is_generated_; }

 private:
  BatchSource() = default;

  Draw draw_;
  std::optional<Dataset> text_;
  std::optional<PackedExamples> packed_;
  // For the other sources: the rows to evaluate on.
  int64_t rows_ = 0;
  std::function<const NamedTensors&(int context)> all_rows_;
  bool is_generated_ = false;
};

}  // namespace ft
