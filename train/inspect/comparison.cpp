#include "flashtape/train/inspect/comparison.h"

#include <cmath>

#include "flashtape/models/files/json.h"

namespace ft {
namespace {

void measure(ComparisonRow& row, const StepSetup& setup, std::vector<float>& first_gradients) {
  try {
    row.step = measure_step(setup);
  } catch (const OutOfMemory&) {
    row.planned_peak_bytes = plan_step(setup).value_or(StepMeasurement()).peak_bytes;
    return;
  }
  std::vector<float> gradients = std::move(row.step->gradients);
  double difference = 0;
  for (size_t i = 0; i < gradients.size(); ++i) {
    row.largest_gradient = std::max<double>(row.largest_gradient, std::abs(gradients[i]));
    if (!first_gradients.empty())
      difference = std::max<double>(difference, std::abs(gradients[i] - first_gradients[i]));
  }
  if (first_gradients.empty()) {
    first_gradients = std::move(gradients);
  } else {
    row.gradient_difference = difference;
  }
}

}  // namespace

void Comparison::run(const std::function<void(const ComparisonRow&)>& on_start,
                     const std::function<void(const ComparisonRow&)>& on_row) {
  device = describe(setup.device);
  limit_bytes = memory::limit(setup.device);
  rows.clear();
  StepSetup one = setup;
  one.keep_gradients = true;
  for (const int context : contexts) {
    std::vector<float> first_gradients;
    for (const Recompute recompute : recomputes) {
      for (const Backend attention : attentions) {
        ComparisonRow& row = rows.emplace_back(ComparisonRow{context, attention, recompute, {}});
        one.model.context = one.training.context = context;
        one.model.attention = attention;
        one.model.recompute = recompute;
        if (on_start) on_start(row);
        measure(row, one, first_gradients);
        if (on_row) on_row(row);
      }
    }
  }
}

std::string to_json(const ComparisonRow& row) {
  using detail::Json;
  const auto field = [&](auto member) { return row.step ? Json((*row.step).*member) : Json(); };
  return nlohmann::ordered_json{
      {"attention", name_of(row.attention)},
      {"recompute", name_of(row.recompute)},
      {"context", row.context},
      {"status", row.step ? "ok" : "out_of_memory"},
      {"loss", field(&StepMeasurement::loss)},
      {"attention_saved_bytes", field(&StepMeasurement::attention_saved_bytes)},
      {"saved_bytes", field(&StepMeasurement::saved_bytes)},
      {"logit_bytes", field(&StepMeasurement::logit_bytes)},
      {"model_bytes", field(&StepMeasurement::model_bytes)},
      {"peak_bytes", field(&StepMeasurement::peak_bytes)},
      {"reserved_bytes", field(&StepMeasurement::reserved_bytes)},
      {"planned_peak_bytes", row.step ? Json() : Json(row.planned_peak_bytes)},
      {"step_ms", field(&StepMeasurement::step_ms)},
      {"gradient_difference", row.gradient_difference ? Json(*row.gradient_difference) : Json()},
      {"largest_gradient", row.step ? Json(row.largest_gradient) : Json()}}
      .dump();
}

}  // namespace ft
