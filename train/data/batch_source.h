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

  struct Facts {
    int64_t count = 0;  // of `unit`; 0 if the data has no end
    std::string unit = "rows";
    std::string details{};   // anything more to tell the user
    bool is_text = false;    // whether `count` tokens are cut into rows of any length
    bool is_packed = false;  // whether rows hold several sequences, and so have "positions"
    double padding = 0;      // the share of the tokens in a row that only fill it up
  };

  // What a kind of source provides. BatchSource's members of the same names describe these.
  struct Interface {
    virtual ~Interface() = default;
    virtual NamedTensors draw(const BatchRequest& request) const = 0;
    virtual int64_t size(int context) const = 0;
    virtual NamedTensors read(int context, int64_t first, int64_t count, int64_t every) const = 0;
    virtual uint32_t fingerprint(int context) const = 0;
    virtual double rows_in(double epochs, int context, uint64_t /*seed*/) const {
      return epochs * static_cast<double>(size(context));
    }

    Facts facts;
  };

  BatchSource() = default;  // has no data
  explicit BatchSource(std::shared_ptr<const Interface> kind) : kind_(std::move(kind)) {}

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
  static BatchSource of_examples(const NamedTensors& examples, const Facts& facts);  // which describe them
  // Gives what `draw` returns. While `draw` runs, ft::random depends only on the seed and the step.
  // Evaluation uses `evaluation_rows` rows that are drawn apart from every training step's, so the source can
  // serve as its own validation data.
  static BatchSource generated(Draw draw, int64_t evaluation_rows = 256);
  // Gives this source's rows as packed documents, each of which begins with the token `start`.
  BatchSource as_documents(int32_t start) const;

  bool defined() const { return kind_ != nullptr; }
  const Facts& facts() const { return kind().facts; }

  // Returns the training batch of a step.
  NamedTensors draw(const BatchRequest& request) const;
  // Returns how many training rows make up this many epochs. Throws if the data has no end.
  double rows_in(double epochs, int context, uint64_t seed) const;

  // For evaluation: size() is the number of rows, and read() returns `count` of them, starting at row `first`
  // with a stride of `every`.
  int64_t size(int context) const { return kind().size(context); }
  NamedTensors read(int context, int64_t first, int64_t count, int64_t every = 1) const;

  // A checksum of a sample of the data, to detect changes without reading all of it. For a generated source
  // it covers names, dtypes and shapes, but no values.
  uint32_t fingerprint(int context) const { return kind().fingerprint(context); }

 private:
  const Interface& kind() const;

  std::shared_ptr<const Interface> kind_;
};

}  // namespace ft
