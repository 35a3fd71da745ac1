// Real training steps with each attention, at each context.
#pragma once

#include "flashtape/train/inspect/step.h"

namespace ft {

struct ComparisonRow {
  int context;
  Backend attention;
  Recompute recompute;
  std::optional<StepMeasurement> step;  // none if it ran out of memory
  size_t planned_peak_bytes = 0;        // then, what it would have taken
  // The largest difference of any gradient from that of the context's first row, and the largest gradient.
  std::optional<double> gradient_difference{};
  double largest_gradient = 0;
};

struct Comparison {
  StepSetup setup;  // but for what the rows vary
  std::vector<int> contexts{256, 512, 1024, 2048, 4096};
  std::vector<Backend> attentions{Backend::fused, Backend::unfused};
  std::vector<Recompute> recomputes{Recompute::none};
  std::vector<std::string> data_names{};  // of the setup's data, to show

  // What run() finds.
  std::string device{};
  size_t limit_bytes = 0;
  std::vector<ComparisonRow> rows{};

  // Calls `on_start` before it measures a row, and `on_row` after.
  void run(const std::function<void(const ComparisonRow&)>& on_start = {},
           const std::function<void(const ComparisonRow&)>& on_row = {});

  // "4 layers, 4 heads, width 128, batch 1, f32"
  std::string describe_model() const;
  // The data's names as one line of UTF-8: other bytes, and control characters, become U+FFFD.
  std::string describe_data() const;
  // Sentences on unfused against fused attention, at the first recompute mode: for the shortest and the
  // longest context at which both ran, and the first at which only the fused one did.
  std::vector<std::string> findings() const;
};

// "fused", or with a recompute mode, "fused+qkv".
std::string name_of(const ComparisonRow& row);
// A row's figures as one JSON object.
std::string to_json(const ComparisonRow& row);

}  // namespace ft
