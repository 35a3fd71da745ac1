// The chart of peak memory against context.
#include <bit>
#include <cmath>
#include <map>
#include <set>

#include "flashtape/train/inspect/chart.h"
#include "flashtape/train/inspect/report.h"

namespace ft {
namespace {

using detail::Chart;
using detail::join;
using memory::format_bytes;

size_t peak_of(const ComparisonRow& row) { return row.step ? row.step->peak_bytes : row.planned_peak_bytes; }

// A limit that is more than twice the highest peak is left off the axis, since it would squeeze the curves.
Chart::Axis byte_axis(const Comparison& comparison, Axes axes) {
  std::set<size_t> shown;
  for (const ComparisonRow& row : comparison.rows) shown.insert(peak_of(row));
  shown.erase(0);
  if (shown.empty() || comparison.limit_bytes / 2 <= *shown.rbegin())
    shown.insert(std::max<size_t>(1, comparison.limit_bytes));
  const size_t most = *shown.rbegin();

  Chart::Axis axis{0, 1.05 * static_cast<double>(most)};
  const auto add_tick = [&](size_t bytes) {
    std::string label = format_bytes(bytes);
    if (const size_t zero = label.find(".0"); zero != std::string::npos) label.erase(zero, 2);
    axis.ticks.push_back({static_cast<double>(bytes), label});
  };
  if (axes == Axes::linear) {
    const size_t step = std::bit_ceil(most / 6 + 1);
    for (size_t index = 0; index <= most / step; ++index) add_tick(index * step);
    return axis;
  }
  const double low = std::max(0.0, std::floor(std::log2(*shown.begin()) - 0.2)), high = std::log2(most) + 0.4;
  axis = {std::exp2(low), std::exp2(high), /*is_logarithmic=*/true};
  for (auto power = static_cast<int>(low); power < std::min(high, 64.0);
       power += 1 + static_cast<int>(high - low) / 7)
    add_tick(size_t{1} << power);
  return axis;
}

// Fused backends often coincide, so each is thinner than the one under it.
Chart::Series empty_series(const ComparisonRow& row, const std::vector<ComparisonRow>& all) {
  constexpr std::array kDashes{"none", "8 4", "2 4"};  // by Recompute
  std::map<Backend, size_t> fused;                     // in the order of the rows
  for (const ComparisonRow& other : all) {
    if (other.attention != Backend::unfused) fused.emplace(other.attention, fused.size());
  }
  const bool is_fused = fused.contains(row.attention);
  const size_t place = is_fused ? fused.at(row.attention) : 0;
  return {name_of(row),
          is_fused ? Chart::kCoolColours.at(place % Chart::kCoolColours.size()) : Chart::kOrange,
          join("stroke-width='", is_fused ? 2 * (fused.size() - place) : 2, "' stroke-dasharray='",
               kDashes.at(static_cast<size_t>(row.recompute)), "'")};
}

// At a single context, the series stand side by side, each on a stem.
void stand_side_by_side(Chart& chart) {
  const auto count = static_cast<double>(chart.series.size());
  chart.across = {0, count, false, {{count / 2, chart.across.ticks.at(0).text}}};
  for (double x = -0.5; Chart::Series & series : chart.series) {
    ++x;
    for (Chart::Point& point : series.points) point.x = x;
    if (!series.points.empty()) series.points.insert(series.points.begin(), {x, chart.up.low});
  }
}

}  // namespace

std::string to_svg(const Comparison& comparison, int width, Axes axes) {
  require(!comparison.rows.empty(), "the comparison has no rows to draw: run it first");
  require(width >= 360, "a chart must be at least 360 wide, got ", width);
  const bool is_linear = axes == Axes::linear;
  Chart chart{.title = "Peak memory of a training step",
              .description = "Data: " + comparison.describe_data(),
              .subtitles = {comparison.describe_model(),
                            comparison.device + (is_linear ? "; linear axes" : "; logarithmic axes")},
              .x_name = "context, in tokens",
              .up = byte_axis(comparison, axes),
              .limit = {{static_cast<double>(std::max<size_t>(1, comparison.limit_bytes)),
                         "limit " + format_bytes(comparison.limit_bytes)}}};
  std::multimap<int, const ComparisonRow*> by_context;
  for (const ComparisonRow& row : comparison.rows) by_context.emplace(row.context, &row);
  for (const auto& [context, row] : by_context) {
    const auto x = static_cast<double>(context);
    if (chart.across.ticks.empty() || chart.across.ticks.back().value != x)
      chart.across.ticks.push_back({x, join(context)});
    auto series = std::ranges::find(chart.series, name_of(*row), &Chart::Series::name);
    if (series == chart.series.end())
      series = chart.series.insert(series, empty_series(*row, comparison.rows));
    if (peak_of(*row) == 0) continue;
    series->last_label = format_bytes(peak_of(*row));
    series->points.push_back(
        {x, static_cast<double>(peak_of(*row)),
         join(series->name, " at ", context, row->step ? ": " : " would take ", series->last_label),
         !row->step});
    if (!row->step) chart.cross_means = "out of memory: the peak is from a dry run";
  }
  chart.across = {is_linear ? 0 : chart.across.ticks.front().value, chart.across.ticks.back().value,
                  !is_linear, chart.across.ticks};
  if (chart.across.ticks.size() == 1) stand_side_by_side(chart);
  return chart.svg(width);
}

}  // namespace ft
