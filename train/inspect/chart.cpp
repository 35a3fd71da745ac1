// Peak memory against context, as SVG.
#include <bit>
#include <cmath>
#include <map>
#include <set>

#include "flashtape/train/inspect/markup.h"
#include "flashtape/train/inspect/report.h"

namespace ft {
namespace {

using detail::join;
using detail::Svg;
using memory::format_bytes;

constexpr std::array kDashes{"none", "8 4", "2 4"};  // by Recompute
constexpr int kLeft = 66, kRight = 80, kTop = 78, kBottom = 338;
// A limit that is more than this many times the highest peak is not drawn, since it would squeeze the curves.
constexpr size_t kFarthestLimit = 2;

struct Point {
  size_t bytes;
  bool planned;
};

struct Series {
  std::string name, colour;
  const char* dashes;
  size_t weight;                  // fused backends often coincide, so each is thinner than the one under it
  std::map<int, Point> points{};  // by context
};

std::vector<Series> series_of(const std::vector<ComparisonRow>& rows) {
  std::map<Backend, size_t> fused;  // in the order of the rows
  for (const ComparisonRow& row : rows)
    if (row.attention != Backend::unfused) fused.emplace(row.attention, fused.size());
  std::vector<Series> all;
  for (const ComparisonRow& row : rows) {
    auto series = std::ranges::find(all, name_of(row), &Series::name);
    if (series == all.end()) {
      series =
          all.insert(series, {name_of(row), Svg::kOrange, kDashes.at(static_cast<size_t>(row.recompute)), 2});
      if (const auto place = fused.find(row.attention); place != fused.end()) {
        series->colour = Svg::kCoolColours[place->second % Svg::kCoolColours.size()];
        series->weight = 2 * (fused.size() - place->second);
      }
    }
    const size_t bytes = row.step ? row.step->peak_bytes : row.planned_peak_bytes;
    if (bytes > 0) series->points[row.context] = {bytes, !row.step};
  }
  return all;
}

// The vertical axis, for values from `least` to `most` bytes.
class ByteAxis {
 public:
  ByteAxis(Axes axes, size_t least, size_t most) : is_linear_(axes == Axes::linear) {
    if (is_linear_) {
      high_ = 1.05 * static_cast<double>(most);
      const size_t step = std::bit_ceil(most / 6 + 1);
      for (size_t index = 0; index <= most / step; ++index) ticks.push_back(index * step);
    } else {
      low_ = std::max(0.0, std::floor(std::log2(least) - 0.2));
      high_ = std::log2(most) + 0.4;
      const int step = 1 + static_cast<int>(high_ - low_) / 7;
      for (auto power = static_cast<int>(low_); power < std::min(high_, 64.0); power += step)
        ticks.push_back(size_t{1} << power);
    }
  }

  int y_of(size_t bytes) const {
    const double value = is_linear_ ? static_cast<double>(bytes) : std::log2(bytes);
    return static_cast<int>(std::lround(std::lerp(kBottom, kTop, (value - low_) / (high_ - low_))));
  }

  std::vector<size_t> ticks;

 private:
  bool is_linear_;
  double low_ = 0, high_;  // in bytes, or as powers of two
};

std::vector<size_t> peaks_of(const std::vector<Series>& all) {
  std::vector<size_t> peaks;
  for (const Series& series : all) {
    for (const auto& [context, point] : series.points) peaks.push_back(point.bytes);
  }
  return peaks;
}

bool is_near(size_t limit, const std::vector<size_t>& peaks) {
  return peaks.empty() || limit / kFarthestLimit <= std::ranges::max(peaks);
}

ByteAxis axis_for(Axes axes, size_t limit, std::vector<size_t> peaks) {
  if (is_near(limit, peaks)) peaks.push_back(std::max<size_t>(1, limit));
  return {axes, std::ranges::min(peaks), std::ranges::max(peaks)};
}

class Chart {
 public:
  Chart(const Comparison& comparison, int width, Axes axes)
      : comparison_(comparison),
        series_(series_of(comparison.rows)),
        width_(width),
        axes_(axes),
        shows_limit_(is_near(comparison.limit_bytes, peaks_of(series_))),
        bytes_(axis_for(axes, comparison.limit_bytes, peaks_of(series_))),
        svg_("Peak memory of a training step", width, kBottom + 62) {
    for (const ComparisonRow& row : comparison.rows) contexts_.insert(row.context);
  }

  std::string draw() {
    svg_.text(0, 38, comparison_.describe_model());
    svg_.text(0, 55, comparison_.device + (axes_ == Axes::linear ? "; linear axes" : "; logarithmic axes"));
    draw_axes();
    draw_limit();
    for (size_t i = 0; i < series_.size(); ++i) draw_series(i);
    draw_legend();
    return svg_.finished("Data: " + comparison_.describe_data());
  }

 private:
  // At a single context the series stand side by side.
  int x_of(int context, double series) const {
    const double first = *contexts_.begin(), last = *contexts_.rbegin();
    const double share = first == last           ? (series + 0.5) / static_cast<double>(series_.size())
                         : axes_ == Axes::linear ? context / last
                                                 : std::log(context / first) / std::log(last / first);
    return static_cast<int>(std::lround(std::lerp(kLeft + 10, width_ - kRight, share)));
  }
  int y_of(size_t bytes) const { return bytes_.y_of(bytes); }

  void rule(int y, const std::string& colour, const std::string& style) {
    svg_.line(join(kLeft, ',', y, ' ', width_, ',', y), colour, style);
  }
  void series_line(const std::string& points, const Series& series) {
    svg_.line(points, series.colour,
              join("stroke-width='", series.weight, "' stroke-dasharray='", series.dashes, "'"));
  }

  void draw_axes() {
    for (const size_t bytes : bytes_.ticks) {
      std::string label = format_bytes(bytes);
      if (const size_t zero = label.find(".0"); zero != std::string::npos) label.erase(zero, 2);
      rule(y_of(bytes), "currentColor", "opacity='.25'");
      svg_.text(kLeft - 8, y_of(bytes) + 4, label, "text-anchor='end'");
    }
    int taken = width_;  // from the right, so that the longest context always has its label
    for (auto context = contexts_.rbegin(); context != contexts_.rend(); ++context) {
      const std::string label = std::to_string(*context);
      const int x = x_of(*context, static_cast<double>(series_.size() - 1) / 2);
      const int half = Svg::kLetter * static_cast<int>(label.size() + 1) / 2;
      if (x + half > taken) continue;
      svg_.text(x, kBottom + 19, label, "text-anchor='middle'");
      taken = x - half;
    }
    svg_.text((kLeft + 10 + width_ - kRight) / 2, kBottom + 38, "context, in tokens", "text-anchor='middle'");
  }

  void draw_limit() {
    const std::string limit = "limit " + format_bytes(comparison_.limit_bytes),
                      red = join("fill='", Svg::kRed, "'");
    if (!shows_limit_) return svg_.text(kLeft + 2, kTop - 4, limit + ", far above this chart", red);
    const int y = y_of(comparison_.limit_bytes);
    rule(y, Svg::kRed, "stroke-width='1.5'");
    svg_.text(kLeft + 2, y - 6, limit, red);
  }

  void draw_series(size_t index) {
    const Series& series = series_[index];
    if (series.points.empty()) return;
    int x = x_of(series.points.begin()->first, static_cast<double>(index)), y = 0;
    std::string points = contexts_.size() == 1 ? join(x, ',', kBottom, ' ') : "";
    for (const auto& [context, point] : series.points) {
      x = x_of(context, static_cast<double>(index));
      y = y_of(point.bytes);
      points += join(x, ',', y, ' ');
      any_planned_ = any_planned_ || point.planned;
      svg_.mark(x, y, point.planned, series.colour,
                join(series.name, " at ", context, point.planned ? " would take " : ": ",
                     format_bytes(point.bytes)));
    }
    series_line(points, series);
    // The last point's value, unless it would lie on another's.
    const auto in_the_way = [&](const auto& at) {
      return std::abs(at.first - x) < kRight && std::abs(at.second - y) < 13;
    };
    if (std::ranges::any_of(values_, in_the_way)) return;
    values_.emplace_back(x, y);
    const int above_limit = (shows_limit_ ? y_of(comparison_.limit_bytes) : 0) - y;
    const int shift = std::abs(above_limit) > 8 ? 4 : above_limit > 0 ? above_limit - 4 : above_limit + 13;
    svg_.text(x + 9, y + shift, format_bytes(series.points.rbegin()->second.bytes),
              join("font-weight='600' fill='", series.colour, "'"));
  }

  void draw_legend() {
    for (const Series& series : series_) {
      const auto [x, y] = svg_.legend_entry(series.name);
      series_line(join(x, ',', y, ' ', x + 24, ',', y), series);
    }
    if (!any_planned_) return;
    const auto [x, y] = svg_.legend_entry("out of memory: the peak is from a dry run");
    svg_.mark(x + 12, y, true, "currentColor", "out of memory");
  }

  const Comparison& comparison_;
  std::vector<Series> series_;
  int width_;
  Axes axes_;
  bool shows_limit_;
  ByteAxis bytes_;
  Svg svg_;
  std::set<int> contexts_;
  bool any_planned_ = false;
  std::vector<std::pair<int, int>> values_;  // where they have been written
};

}  // namespace

std::string to_svg(const Comparison& comparison, int width, Axes axes) {
  require(!comparison.rows.empty(), "the comparison has no rows to draw: run it first");
  require(width >= 360, "a chart must be at least 360 wide, got ", width);
  return Chart(comparison, width, axes).draw();
}

}  // namespace ft
