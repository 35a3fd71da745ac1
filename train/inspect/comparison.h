// Measures real training steps with each attention backend at each context, as `flashtape compare` does.
#pragma once

#include "flashtape/train/inspect/step.h"

namespace ft {

struct ComparisonRow {
  int context;
  Backend attention;
  Recompute recompute;
  std::optional<StepMeasurement> step;  // none if it ran out of memory
  size_t planned_peak_bytes = 0;        // if it ran out, the peak that a dry run predicts
  // The largest absolute difference between a gradient of this row and the same gradient in the first row
  // that ran at this context. That first row has none. `largest_gradient` gives the scale to judge it by.
  std::optional<double> gradient_difference{};
  double largest_gradient = 0;
};

struct Comparison {
  StepSetup setup;  // Each row replaces its context, attention backend and recompute mode.
  std::vector<int> contexts{256, 512, 1024, 2048, 4096};
  std::vector<Backend> attentions{Backend::fused, Backend::unfused};
  std::vector<Recompute> recomputes{Recompute::none};
  std::vector<std::string> data_names{};  // the names of the setup's data, for the reports

  // run() fills in these three.
  std::string device{};
  size_t limit_bytes = 0;
  std::vector<ComparisonRow> rows{};

  // Calls `on_start` before it measures a row, and `on_row` after.
  void run(const std::function<void(const ComparisonRow&)>& on_start = {},
           const std::function<void(const ComparisonRow&)>& on_row = {});

  // Returns the likes of "4 layers, 4 heads, width 128, batch 1, f32"
  std::string describe_model() const;
  // Returns the data's names as one line of UTF-8. Invalid bytes and control characters become U+FFFD.
  std::string describe_data() const;
  // Returns sentences that compare unfused attention with fused, in the first recompute mode. They cover the
  // shortest and the longest context at which both ran, and the first at which only fused attention did.
  std::vector<std::string> findings() const;
};

// Returns the backend's name, with any recompute mode: "fused" or "fused+qkv".
std::string name_of(const ComparisonRow& row);
// A row's figures as one JSON object.
std::string to_json(const ComparisonRow& row);

}  // namespace ft
