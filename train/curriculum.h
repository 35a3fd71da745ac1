#pragma once

#include "flashtape/train/trainer.h"

namespace ft::detail {

// What each step trains on, as TrainOptions::short_context and sampled_softmax shape it. That depends only on
// the step's number and the options, so a resumed run gets the same.
class Curriculum {
 public:
  struct Material {
    NamedTensors
        rows;  // of all ranks and all accumulated batches. Rows that are cut shorter are that many more.
    std::optional<ClassSample> sample{};
  };

  Curriculum(const Model& model, BatchSource data, const TrainOptions& options);
  Material draw(int step, const TrainOptions& options) const;

 private:
  NamedTensors rows_in_pieces(int step, int pieces, const TrainOptions& options) const;

  BatchSource data_;
  int most_pieces_ = 1;
  int64_t vocab_ = 0, sample_size_ = 0;  // 0 if nothing is sampled
};

}  // namespace ft::detail
