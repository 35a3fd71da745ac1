// BatchSource, which supplies training and evaluation batches from a text, from examples or from a function.
#pragma once

#include <optional>

#include "flashtape/models/model.h"
#include "flashtape/train/data/dataset.h"
#include "flashtape/train/data/packed_examples.h"

namespace ft {

struct BatchRequest {
  int64_t rows;  // the rows of the whole step, over all ranks and accumulated batches
  int context;   // the sequence length, for sources that can vary it
  int step = 1;  // counts from 1; step 0 asks a generated source for its evaluation rows
  uint64_t seed = 0;
};

// A step's batch depends only on the request. A source therefore has no state to save for a resume, and each
// rank can take its own rows. Batches are on the CPU. Copies of a source share its data.
class BatchSource {
 public:
  using Draw = std::function<NamedTensors(const BatchRequest&)>;

  // Gives sequences of a text as "inputs" and "targets". Training draws them at random offsets, and
  // evaluation reads them consecutively.
  BatchSource(const Dataset& text);
  // Like the constructor above, but each training epoch cuts the text into consecutive sequences from a new
  // offset, and shuffles them.
  static BatchSource shuffled(const Dataset& text);
  // Gives rows that are packed with whole examples. A request's context must equal examples.context().
  BatchSource(const PackedExamples& examples);
  // Gives the rows of these tensors. Training reshuffles them each epoch, and evaluation reads them in order.
  static BatchSource of_examples(const NamedTensors& examples);
  // Gives what `draw` returns. While `draw` runs, ft::random depends only on the seed and the step.
  // Evaluation uses `evaluation_rows` rows that are drawn apart from every training step's, so the source can
  // serve as its own validation data.
  static BatchSource generated(Draw draw, int64_t evaluation_rows = 256);

  // Returns the training batch of a step.
  NamedTensors draw(const BatchRequest& request) const;

  // For evaluation: size() is the number of rows, and read() returns `count` of them, starting at row `first`
  // with a stride of `every`.
  int64_t size(int context) const;
  NamedTensors read(int context, int64_t first, int64_t count, int64_t every = 1) const;

  // A checksum of a sample of the data, to detect changes without reading all of it. For a generated source
  // it covers names, dtypes and shapes, but no values.
  uint32_t fingerprint(int context) const;
  const std::optional<Dataset>& text() const { return text_; }             // set if made from a Dataset
  const std::optional<PackedExamples>& packed() const { return packed_; }  // set if made from PackedExamples
  bool is_generated() const { return is_generated_; }

 private:
  BatchSource() = default;

  Draw draw_;
  std::optional<Dataset> text_;
  std::optional<PackedExamples> packed_;
  // The evaluation rows of a source that has neither text_ nor packed_.
  int64_t rows_ = 0;
  std::function<const NamedTensors&(int context)> all_rows_;
  bool is_generated_ = false;
};

}  // namespace ft
