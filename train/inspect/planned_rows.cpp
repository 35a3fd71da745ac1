#include "flashtape/train/inspect/planned_rows.h"

#include "flashtape/ops/view/view.h"

namespace ft::detail {
namespace {

constexpr int64_t kMostTokensDrawn = 1 << 24;
// A dry run of unfused attention takes time for each sequence. Past this size, a batch is planned by its
// layout.
constexpr int64_t kMostTokensOfABatch = 1 << 16;

// The two things in packed rows on which memory depends.
struct Load {
  Load(const NamedTensors& rows, const StepSetup& setup, int classes) : batch(rows) {
    if (setup.device == Device::cpu && batch.contains("targets"))
      scored =
          std::ranges::count_if(batch["targets"].to_vector<int32_t>(), [](int32_t id) { return id >= 0; });
    group = scored * classes / (batch["inputs"].numel() + 1);
    if (setup.attention() != Backend::unfused) return;
    const std::vector<int32_t> offsets = sequence_offsets(batch);
    for (size_t i = 1; i < offsets.size(); ++i)
      scores += int64_t{offsets[i] - offsets[i - 1]} * (offsets[i] - offsets[i - 1]);
  }
  bool covers(const Load& other) const {
    return group == other.group && scored >= other.scored && scores >= other.scores;
  }

  NamedTensors batch;
  int64_t group = 0;
  int64_t scored = 0;  // The CPU computes logits only for the rows that are scored.
  int64_t scores = 0;  // Unfused attention keeps a square of them for each sequence.
};

}  // namespace

// A plan may be for a context that is longer than a text, or for another than examples were packed for.
RowLayout::RowLayout(const BatchSource& source, int context) {
  const bool resizes = has_rows_of_any_length(source);
  for (const auto& [name, tensor] : resizes ? source.read(1, 0, 1) : source.draw({1, context}))
    items.push_back({name, resizes ? tensor.shape().with(1, context) : tensor.shape(), tensor.dtype()});
}

NamedTensors RowLayout::operator()(const BatchRequest& request) const {
  NamedTensors batch;
  for (const Item& item : items)
    batch.set(item.name, Tensor::empty(item.shape.with(0, request.rows), item.dtype));
  return batch;
}

std::vector<BatchSource> heaviest_rows(const StepSetup& setup, int classes) {
  const BatchSource source = setup.chosen_task().training;
  const TrainOptions& options = setup.training;
  const int context = setup.context();
  const int64_t batch = options.batch, rows = batch * options.accumulate;
  const BatchSource::Facts& facts = source.facts();
  if (classes == 0 || !facts.is_packed || batch * context > kMostTokensOfABatch ||
      rows * context > kMostTokensDrawn || (facts.is_text && facts.count <= context)) {
    RowLayout layout(source, context);
    // Unfused attention needs more for whole rows than for packed ones, and a dry run takes them all at once.
    if (facts.is_packed && setup.attention() == Backend::unfused)
      std::erase_if(layout.items, [](const RowLayout::Item& item) { return item.name == "positions"; });
    return {BatchSource::generated(layout)};
  }

  const bool can_differ = setup.device == Device::cpu || setup.attention() == Backend::unfused;
  const int64_t steps =
      can_differ ? std::min<int64_t>(options.steps, kMostTokensDrawn / (rows * context)) : 1;
  std::vector<Load> heaviest;  // of which none covers another
  for (int step = 1; step <= steps; ++step) {
    const NamedTensors all = source.draw({rows, context, step, options.seed});
    for (int64_t first = 0; first < rows; first += batch) {
      const Load load(all.slice(first, first + batch), setup, classes);
      if (std::ranges::any_of(heaviest, [&](const Load& other) { return other.covers(load); })) continue;
      std::erase_if(heaviest, [&](const Load& other) { return load.covers(other); });
      heaviest.push_back(load);
    }
  }
  std::vector<BatchSource> sources;
  for (const Load& load : heaviest) {
    const NamedTensors repeated = load.batch.map(
        [&](const Tensor& x) { return concat(std::vector<Var>(options.accumulate, x), 0).value(); });
    sources.push_back(BatchSource::generated(
        [repeated](const BatchRequest& request) { return repeated.slice(0, request.rows); }));
  }
  return sources;
}

}  // namespace ft::detail
