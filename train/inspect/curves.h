// Runs' losses against their steps and their wall time, as the text of a file.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace ft::detail {

struct LossCurve {
  static constexpr size_t kMostRuns = 12;  // as many as a chart can tell apart

  struct Point {
    double step, seconds;
    std::optional<double> train_loss, val_loss, bits_per_byte;
  };

  // From a run's folder, or its metrics.jsonl.
  static LossCurve of_run(const std::filesystem::path& run);

  std::string name;
  std::filesystem::path file;
  std::vector<Point> points;  // at least one
};

// One page that needs nothing else: a table, and charts by time and by step.
std::string curves_to_html(const std::vector<LossCurve>& runs);
// The chart of the losses by time.
std::string curves_to_svg(const std::vector<LossCurve>& runs);

}  // namespace ft::detail
