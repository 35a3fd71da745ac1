#include "flashtape/train/curriculum.h"

#include "flashtape/core/kernel.h"

namespace ft::detail {
namespace {

constexpr int kMostPieces = 4, kFewestTokensOfAPiece = 16;
constexpr int kProbedSteps = 8;
constexpr double kSampleToTargets = 1.4, kLargestSample = 0.6;  // the second as a share of the vocabulary
constexpr int64_t kColumnsOfATile = 256;

}  // namespace

// All samples have one size, as a CUDA graph needs. It follows from the first steps' targets.
Curriculum::Curriculum(const Model& model, BatchSource data, const TrainOptions& options)
    : data_(std::move(data)) {
  const auto* language_model = dynamic_cast<const LanguageModel*>(&model);
  if (language_model == nullptr || dry_run()) return;
  const bool can_cut =
      options.short_context > 0 && data_.facts().is_text && !data_.facts().is_packed && options.ring == 1;
  while (can_cut && most_pieces_ < kMostPieces && options.context % (2 * most_pieces_) == 0 &&
         options.context / (2 * most_pieces_) >= kFewestTokensOfAPiece)
    most_pieces_ *= 2;

  vocab_ = language_model->vocab();
  int64_t most_targets = 0;
  for (int step = 1; step <= kProbedSteps && options.sampled_softmax > 0; ++step) {
    const NamedTensors rows = rows_in_pieces(step, most_pieces_, options);
    if (rows.contains("targets"))
      most_targets = std::max(most_targets, ClassSample::distinct(rows["targets"], vocab_));
  }
  const int64_t size =
      round_up(static_cast<int64_t>(kSampleToTargets * static_cast<double>(most_targets)), kColumnsOfATile);
  if (static_cast<double>(size) <= kLargestSample * static_cast<double>(vocab_)) sample_size_ = size;
}

// Several steps share all of their rows, and each takes one piece of every row. So an epoch reads the same
// tokens however they are cut, and a step sees more different texts. The step is drawn as one batch, so that
// the same rows come however ranks and accumulation divide it.
NamedTensors Curriculum::rows_in_pieces(int step, int pieces, const TrainOptions& options) const {
  const int64_t rows = int64_t{options.batch} * options.accumulate * pieces;
  NamedTensors whole = data_.draw({rows, options.context, (step - 1) / pieces + 1, options.seed});
  if (pieces == 1) return whole;
  return whole.map([&](const Tensor& x) {
    return x.reshape({rows, pieces, -1}).select(1, (step - 1) % pieces).clone();
  });
}

Curriculum::Material Curriculum::draw(int step, const TrainOptions& options) const {
  // Steps that share rows must agree on the pieces, so the first of them decides.
  const double before = options.progress((step - 1) / kMostPieces * kMostPieces + 1);
  const int pieces = before < options.short_context / 2 ? 4 : before < options.short_context ? 2 : 1;
  Material material{rows_in_pieces(step, std::min(pieces, most_pieces_), options)};
  if (sample_size_ == 0 || options.progress(step) >= options.sampled_softmax) return material;
  const Tensor& targets = material.rows["targets"];
  if (ClassSample::distinct(targets, vocab_) < sample_size_)
    material.sample = ClassSample::choose(targets, vocab_, sample_size_, step);
  return material;
}

}  // namespace ft::detail
