#include "flashtape/models/vocabulary.h"

#include <numeric>

#include "flashtape/ops/activation/activation.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/reduce/reduce.h"

namespace ft::detail {

std::vector<std::string> token_table_names(LanguageModel& model) {
  std::vector<std::string> names;
  for (const Embedding* table : token_tables(model)) {
    const std::string name = layer_name_of(table->weight);
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return names;
}

Tensor token_rows(const Model& model, const std::string& table, const std::vector<int32_t>& ids) {
  const Tensor all = model.parameters().entry(table + ".weight").unpadded();
  Tensor rows = Tensor::empty({std::ssize(ids), all.dim(1)});
  for (int64_t i = 0; i < std::ssize(ids); ++i) rows.select(0, i).copy_from(all.select(0, ids[i]));
  return rows;
}

void set_token_rows(LanguageModel& model, const std::string& table, const std::vector<int32_t>& ids,
                    const Tensor& rows) {
  model.grow_vocab(std::ranges::max(ids) + 1);
  const Tensor all = model.parameters().entry(table + ".weight").unpadded();
  for (int64_t i = 0; i < std::ssize(ids); ++i) all.select(0, ids[i]).copy_from(rows.select(0, i));
  model.parameters().refresh();
}

namespace {

bool has_twin(const Tensor& table, int32_t id) {
  constexpr int64_t kRowsAtATime = 4096;
  // Twins are closer than this share of the mean squared distance between rows. In SmolLM2, the nearest row
  // to an untrained chat token is within 0.001 of that, and to a trained one, beyond 0.01.
  constexpr double kTwinShare = 0.004;
  const Tensor own = table.select(0, id).to(DType::f32);
  std::vector<double> squares;
  for (int64_t first = 0; first < table.dim(0); first += kRowsAtATime) {
    const Var others = table.slice(0, first, std::min(table.dim(0), first + kRowsAtATime)).to(DType::f32);
    for (const double square : sum(pow(others - own, 2), 1).value().to_vector<double>())
      squares.push_back(square);
  }
  const double usual =
      std::accumulate(squares.begin(), squares.end(), 0.0) / static_cast<double>(table.dim(0));
  return std::ranges::count_if(squares, [&](double square) { return square <= kTwinShare * usual; }) > 1;
}

}  // namespace

bool looks_untrained(LanguageModel& model, int32_t id) {
  return !dry_run() && std::ranges::any_of(token_table_names(model), [&](const std::string& table) {
    return has_twin(model.parameters()[table + ".weight"].value().slice(0, 0, model.vocab()), id);
  });
}

// The mean keeps a new token's logit among the others. Each row also needs a direction of its own, as long as
// those of other tokens: under LoRA the rows are frozen, and the model can only learn to point at them.
void draw_token_rows(LanguageModel& model, const std::vector<int32_t>& ids) {
  constexpr int kMostSamples = 1024;
  if (ids.empty()) return;
  std::vector<int32_t> sample;
  for (int32_t id = 0; id < model.vocab(); id += model.vocab() / kMostSamples + 1) sample.push_back(id);
  model.grow_vocab(std::ranges::max(ids) + 1);
  for (const std::string& table : token_table_names(model)) {
    const Var others = token_rows(model, table, sample);
    const Var centre = mean(others, 0), deviation = sqrt(mean(pow(others - centre, 2), 0));
    const Tensor noise = random::normal({std::ssize(ids), others.dim(1)});
    set_token_rows(model, table, ids, (centre + deviation * noise).value());
  }
}

}  // namespace ft::detail
