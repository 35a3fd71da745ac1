#include "flashtape/models/vocabulary.h"

#include <numeric>

#include "flashtape/ops/activation/activation.h"
#include "flashtape/ops/arithmetic/arithmetic.h"
#include "flashtape/ops/reduce/reduce.h"

namespace ft::detail {

Gpt enlarged(const Gpt& model, int vocab, int context) {
  model.require_as_configured("enlarge");
  GptConfig config = model.config();
  config.vocab = vocab;
  config.context = context;
  const std::vector<Parameters::Entry>& entries = model.parameters().entries();
  Gpt larger = Gpt::blank(config, model.device(), model.dtype(),
                          /*frozen=*/std::ranges::all_of(entries, &Parameters::Entry::frozen));
  for (const Parameters::Entry& entry : entries) {
    const Tensor values = entry.unpadded();
    larger.parameters().entry(entry.name).master.slice(0, 0, values.dim(0)).copy_from(values);
  }
  larger.parameters().refresh();
  return larger;
}

std::vector<std::string> token_tables(const GptConfig& config) {
  return config.tied ? std::vector<std::string>{"tokens"} : std::vector<std::string>{"tokens", "head"};
}

Tensor token_rows(const Gpt& model, const std::string& table, const std::vector<int32_t>& ids) {
  const Tensor all = model.parameters().entry(table + ".weight").unpadded();
  Tensor rows = Tensor::empty({std::ssize(ids), all.dim(1)});
  for (int64_t i = 0; i < std::ssize(ids); ++i) rows.select(0, i).copy_from(all.select(0, ids[i]));
  return rows;
}

void set_token_rows(Gpt& model, const std::string& table, const std::vector<int32_t>& ids,
                    const Tensor& rows) {
  if (const int32_t last = std::ranges::max(ids); last >= model.vocab())
    model = enlarged(model, last + 1, model.context());
  const Tensor all = model.parameters().entry(table + ".weight").unpadded();
  for (int64_t i = 0; i < std::ssize(ids); ++i) all.select(0, ids[i]).copy_from(rows.select(0, i));
  model.parameters().refresh();
}

bool looks_untrained(const Gpt& model, int32_t id) {
  constexpr int64_t kRowsAtATime = 4096;
  // Twins are closer than this share of the mean squared distance between rows. In SmolLM2, the nearest row
  // to an untrained chat token is within 0.001 of that, and to a trained one, beyond 0.01.
  constexpr double kTwinShare = 0.004;
  const Tensor head = model.head.weight.value().slice(0, 0, model.vocab()),
               own = head.select(0, id).to(DType::f32);
  std::vector<double> squares;
  for (int64_t first = 0; first < head.dim(0); first += kRowsAtATime) {
    const Var others = head.slice(0, first, std::min(head.dim(0), first + kRowsAtATime)).to(DType::f32);
    for (const double square : sum(pow(others - own, 2), 1).value().to_vector<double>())
      squares.push_back(square);
  }
  const double usual = std::accumulate(squares.begin(), squares.end(), 0.0) / model.vocab();
  return std::ranges::count_if(squares, [&](double square) { return square <= kTwinShare * usual; }) > 1;
}

// The mean keeps a new token's logit among the others. Each row also needs a direction of its own, as long as
// those of other tokens: under LoRA the rows are frozen, and the model can only learn to point at them.
void draw_token_rows(Gpt& model, const std::vector<int32_t>& ids) {
  constexpr int kMostSamples = 1024;
  if (ids.empty()) return;
  std::vector<int32_t> sample;
  for (int32_t id = 0; id < model.vocab(); id += model.vocab() / kMostSamples + 1) sample.push_back(id);
  for (const std::string& table : token_tables(model.config())) {
    const Var others = token_rows(model, table, sample);
    const Var centre = mean(others, 0), deviation = sqrt(mean(pow(others - centre, 2), 0));
    const Tensor noise = random::normal({std::ssize(ids), model.config().width});
    set_token_rows(model, table, ids, (centre + deviation * noise).value());
  }
}

}  // namespace ft::detail
