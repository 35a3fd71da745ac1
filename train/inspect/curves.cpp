#include "flashtape/train/inspect/curves.h"

#include <cmath>
#include <iomanip>

#include "flashtape/train/inspect/chart.h"
#include "flashtape/train/inspect/markup.h"
#include "flashtape/train/run/metrics.h"

namespace ft::detail {
namespace {

using Sample = LossCurve::Point;
using Score = std::optional<double> Sample::*;

constexpr double kStartLeftOut = 0.1;  // The losses in this share of a run do not stretch the axis.
constexpr size_t kMostVertices = 400;

// A chart draws the held-out score as dots on a line, and the training loss, if it has one, as a faint line.
struct Plot {
  const char *title, *x_name;
  double Sample::*x;
  Score held_out, training;
};

constexpr Plot kByTime{"Loss by time", "wall time, in seconds", &Sample::seconds, &Sample::val_loss,
                       &Sample::train_loss};
constexpr Plot kByStep{"Loss by step", "steps", &Sample::step, &Sample::val_loss, &Sample::train_loss};
constexpr Plot kBitsByTime{"Bits per byte by time", kByTime.x_name, kByTime.x, &Sample::bits_per_byte,
                           nullptr};

std::string decimals(std::optional<double> value, int digits) {
  return value ? join(std::fixed, std::setprecision(digits), *value) : "";
}

// It covers the given values, and ends on ticks that are 1, 2 or 5 times a power of ten apart.
Chart::Axis decimal_axis(double least, double most, int ticks) {
  const double rough = std::max({most - least, 1e-3 * std::abs(most), 1e-3}) / ticks;
  const double power = std::pow(10, std::floor(std::log10(rough)));
  const double tick = power * (rough > 5 * power ? 10 : rough > 2 * power ? 5 : rough > power ? 2 : 1);
  const double low = tick * std::floor(least / tick);
  const int intervals = std::max(1, static_cast<int>(std::ceil((most - low) / tick)));
  Chart::Axis axis{low, low + intervals * tick};
  for (int i = 0; i <= intervals; ++i)
    axis.ticks.push_back(
        {low + i * tick,
         decimals(low + i * tick, std::max(0, -static_cast<int>(std::floor(std::log10(tick)))))});
  return axis;
}

// The (x, score) of a run's points that have the score. Of a long run, neighbours are averaged.
std::vector<std::pair<double, double>> vertices(const LossCurve& run, const Plot& plot, Score score) {
  std::vector<std::pair<double, double>> all, averaged;
  for (const Sample& point : run.points) {
    if (score != nullptr && point.*score) all.emplace_back(point.*plot.x, *(point.*score));
  }
  const size_t group = all.size() / kMostVertices + 1;
  for (size_t i = 0; i < all.size(); ++i) {
    if (i % group == 0) averaged.emplace_back(0, 0);
    const auto count = static_cast<double>(std::min(group, all.size() - i / group * group));
    averaged.back().first += all[i].first / count;
    averaged.back().second += all[i].second / count;
  }
  return averaged;
}

std::pair<Chart::Axis, Chart::Axis> axes_for(const std::vector<LossCurve>& runs, const Plot& plot,
                                             int width) {
  double last = 0, least = INFINITY, most = 0;
  for (const LossCurve& run : runs) {
    for (const Score score : {plot.held_out, plot.training}) {
      const auto points = vertices(run, plot, score);
      for (const auto& [x, y] : points) {
        last = std::max(last, x);
        least = std::min(least, y);
        if (x >= kStartLeftOut * points.back().first) most = std::max(most, y);
      }
    }
  }
  return {decimal_axis(0, last, width / 90), decimal_axis(std::min(least, most), most, 8)};
}

std::string chart(const std::vector<LossCurve>& runs, const Plot& plot, int width) {
  const char* subtitle = plot.training != nullptr ? "Dots are held-out losses; faint lines, training losses."
                                                  : "On the held-out text.";
  Chart result{plot.title, plot.title, {subtitle}, plot.x_name};
  std::tie(result.across, result.up) = axes_for(runs, plot, width);
  for (size_t index = 0; index < runs.size(); ++index) {
    const LossCurve& run = runs[index];
    const size_t hue = index % (Chart::kCoolColours.size() + 1);
    const char* colour = hue == 1 ? Chart::kOrange : Chart::kCoolColours.at(hue - (hue > 1 ? 1 : 0));
    Chart::Series faint{"", colour, "opacity='.4'"},
        bold{run.name, colour,
             join("stroke-width='2' stroke-dasharray='",
                  index > Chart::kCoolColours.size() ? "6 4'" : "none'")};
    for (const auto& [x, y] : vertices(run, plot, plot.training)) faint.points.push_back({x, y});
    for (const auto& [x, y] : vertices(run, plot, plot.held_out))
      bold.points.push_back({x, y, join(run.name, ": ", decimals(y, 4), " at ", x)});
    result.series.insert(result.series.end(), {faint, bold});
  }
  return result.svg(width);
}

std::optional<double> last_of(const LossCurve& run, Score score) {
  const auto found =
      std::find_if(run.points.rbegin(), run.points.rend(), [&](const Sample& point) { return point.*score; });
  return found == run.points.rend() ? std::nullopt : (*found).*score;
}

std::string table_row(const LossCurve& run) {
  const std::optional<double> loss = last_of(run, &Sample::val_loss);
  std::string row = "<tr>";
  for (const std::string& cell :
       {run.name, decimals(run.points.back().step, 0), decimals(run.points.back().seconds, 1),
        decimals(last_of(run, &Sample::train_loss), 4), decimals(loss, 4),
        loss ? decimals(std::exp(*loss), 2) : "", decimals(last_of(run, &Sample::bits_per_byte), 4)})
    row += "<td>" + escaped(cell) + "</td>";
  return row + "</tr>\n";
}

}  // namespace

LossCurve LossCurve::of_run(const Path& run) {
  const Path folder = run.filename() == kMetricsFile ? Path(run).replace_filename(".") : run;
  LossCurve curve{run.filename().empty() ? run.parent_path() : run, folder / kMetricsFile, {}};
  std::error_code ignored;
  require(std::filesystem::is_regular_file(curve.file, ignored), run.string(),
          " is not a run's folder: it has no ", kMetricsFile);
  for (const Json& row : read_metrics(folder)) {
    const auto number = [&](const char* key) {
      const Json& value = member(row, key);
      return value.is_number() ? std::optional(std::clamp(value.get<double>(), -1e15, 1e15)) : std::nullopt;
    };
    curve.points.push_back({row["step"], number("seconds").value_or(0), number("train_loss"),
                            number("val_loss"), number("bits_per_byte")});
  }
  require(!curve.points.empty(), curve.file.string(), " has no row of metrics");
  return curve;
}

std::string curves_to_html(const std::vector<LossCurve>& runs) {
  std::string rows, charts;
  for (const LossCurve& run : runs) rows += table_row(run);
  for (const Plot& plot : {kByTime, kByStep, kBitsByTime}) {
    const auto has_score = [&](const LossCurve& run) { return last_of(run, plot.held_out).has_value(); };
    if (plot.training == nullptr && std::ranges::none_of(runs, has_score)) continue;
    charts += join("<figure class='wide'>", chart(runs, plot, 880), "</figure>\n<figure class='narrow'>",
                   chart(runs, plot, 360), "</figure>\n");
  }
  return filled(curves_html(), {{"style", report_css()}, {"rows", rows}, {"charts", charts}});
}

std::string curves_to_svg(const std::vector<LossCurve>& runs) { return chart(runs, kByTime, 720); }

}  // namespace ft::detail
