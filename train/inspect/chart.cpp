// Peak memory against context, as SVG. Both axes are logarithmic, so that the limit always has a place.
#include <cmath>
#include <map>
#include <set>

#include "flashtape/train/inspect/report.h"

namespace ft {
namespace {

using detail::join;
using memory::format_bytes;

// Mid tones, which stand out from white and from black. A page may set its own text colour.
constexpr const char* kInk = "#757d87";
constexpr const char* kLimit = "#e5484d";
constexpr const char* kUnfused = "#d9730d";
constexpr std::array kFused{"#2f81f7", "#2fb36b", "#a068e8", "#d6559c", "#1a9bb0"};
constexpr std::array kDashes{"none", "8 4", "2 4"};  // by Recompute
constexpr int kLeft = 66, kRight = 80, kTop = 78, kBottom = 338, kLetter = 7;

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
          all.insert(series, {name_of(row), kUnfused, kDashes.at(static_cast<size_t>(row.recompute)), 2});
      if (const auto place = fused.find(row.attention); place != fused.end()) {
        series->colour = kFused[place->second % kFused.size()];
        series->weight = 2 * (fused.size() - place->second);
      }
    }
    const size_t bytes = row.step ? row.step->peak_bytes : row.planned_peak_bytes;
    if (bytes > 0) series->points[row.context] = {bytes, !row.step};
  }
  return all;
}

std::string escaped(const std::string& text) {
  std::string result;
  for (const char c : text)
    result += c == '&' ? "&amp;" : c == '<' ? "&lt;" : c == '>' ? "&gt;" : std::string{c};
  return result;
}

class Chart {
 public:
  Chart(const Comparison& comparison, int width)
      : comparison_(comparison), series_(series_of(comparison.rows)), width_(width) {
    for (const ComparisonRow& row : comparison.rows) contexts_.insert(row.context);
    size_t least = std::max<size_t>(1, comparison.limit_bytes), most = least;
    for (const Series& series : series_) {
      for (const auto& [context, point] : series.points) {
        least = std::min(least, point.bytes);
        most = std::max(most, point.bytes);
        any_planned_ = any_planned_ || point.planned;
      }
    }
    low_ = std::max(0, static_cast<int>(std::log2(least) - 0.2));
    high_ = std::log2(most) + 0.4;
  }

  std::string draw() {
    const char* title = "Peak memory of a training step";
    text(0, 18, title, "font-size='17' font-weight='600'");
    text(0, 38, comparison_.describe_model());
    text(0, 55, comparison_.device + "; logarithmic axes");
    draw_axes();
    for (size_t i = 0; i < series_.size(); ++i) draw_series(i);
    const int height = draw_legend();
    return join("<svg xmlns='http://www.w3.org/2000/svg' width='", width_, "' height='", height,
                "' viewBox='0 0 ", width_, ' ', height, "' role='img' aria-label='", title,
                "' font-family='Helvetica, Arial, sans-serif' font-size='13' color='", kInk,
                "' fill='currentColor'>\n<desc>Data: ", escaped(comparison_.describe_data()), "</desc>\n",
                body_, "</svg>\n");
  }

 private:
  // At a single context the series stand side by side.
  int x_of(int context, double series) const {
    const double first = *contexts_.begin(), last = *contexts_.rbegin();
    const double share = first == last ? (series + 0.5) / static_cast<double>(series_.size())
                                       : std::log(context / first) / std::log(last / first);
    return static_cast<int>(std::lround(std::lerp(kLeft + 10, width_ - kRight, share)));
  }
  int y_of(size_t bytes) const {
    return static_cast<int>(
        std::lround(std::lerp(kBottom, kTop, (std::log2(bytes) - low_) / (high_ - low_))));
  }

  void text(int x, int y, const std::string& words, const std::string& style = "") {
    body_ += join("<text x='", x, "' y='", y, "' ", style, '>', escaped(words), "</text>\n");
  }
  void line(const std::string& points, const std::string& colour, const std::string& style) {
    body_ += join("<polyline points='", points, "' fill='none' stroke='", colour, "' ", style, "/>\n");
  }
  void rule(int y, const std::string& colour, const std::string& style) {
    line(join(kLeft, ',', y, ' ', width_, ',', y), colour, style);
  }
  void series_line(const std::string& points, const Series& series) {
    line(points, series.colour,
         join("stroke-width='", series.weight, "' stroke-dasharray='", series.dashes, "'"));
  }
  // A dot; or for what ran out of memory, a cross.
  void mark(int x, int y, bool planned, const std::string& colour, const std::string& tip) {
    body_ += join("<path d='M", x, ' ', y,
                  planned ? "m-5-5 10 10m0-10-10 10' stroke-width='2.5" : "h.1' stroke-width='8",
                  "' stroke='", colour, "' stroke-linecap='round'><title>", tip, "</title></path>\n");
  }

  void draw_axes() {
    for (int power = low_; power < std::min(high_, 64.0); power += 1 + static_cast<int>(high_ - low_) / 7) {
      const size_t bytes = size_t{1} << power;
      std::string label = format_bytes(bytes);
      if (const size_t zero = label.find(".0"); zero != std::string::npos) label.erase(zero, 2);
      rule(y_of(bytes), "currentColor", "opacity='.25'");
      text(kLeft - 8, y_of(bytes) + 4, label, "text-anchor='end'");
    }
    int taken = width_;  // from the right, so that the longest context always has its label
    for (auto context = contexts_.rbegin(); context != contexts_.rend(); ++context) {
      const std::string label = std::to_string(*context);
      const int x = x_of(*context, static_cast<double>(series_.size() - 1) / 2);
      const int half = kLetter * static_cast<int>(label.size() + 1) / 2;
      if (x + half > taken) continue;
      text(x, kBottom + 19, label, "text-anchor='middle'");
      taken = x - half;
    }
    text((kLeft + 10 + width_ - kRight) / 2, kBottom + 38, "context, in tokens", "text-anchor='middle'");
    const int y = y_of(comparison_.limit_bytes);
    rule(y, kLimit, "stroke-width='1.5'");
    text(kLeft + 2, y - 6, "limit " + format_bytes(comparison_.limit_bytes), join("fill='", kLimit, "'"));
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
      mark(x, y, point.planned, series.colour,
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
    const int above_limit = y_of(comparison_.limit_bytes) - y;
    const int shift = std::abs(above_limit) > 8 ? 4 : above_limit > 0 ? above_limit - 4 : above_limit + 13;
    text(x + 9, y + shift, format_bytes(series.points.rbegin()->second.bytes),
         join("font-weight='600' fill='", series.colour, "'"));
  }

  // Returns the height of the whole.
  int draw_legend() {
    int next = 0, y = kBottom + 62;
    const auto entry = [&](const std::string& words) {
      const int size = 46 + kLetter * static_cast<int>(words.size());
      if (next > 0 && next + size > width_) next = 0, y += 20;
      text(next + 30, y + 4, words);
      return std::exchange(next, next + size);
    };
    for (const Series& series : series_) {
      const int x = entry(series.name);
      series_line(join(x, ',', y, ' ', x + 24, ',', y), series);
    }
    if (any_planned_) {
      const int x = entry("out of memory: the peak is from a dry run");
      mark(x + 12, y, true, "currentColor", "out of memory");
    }
    return y + 12;
  }

  const Comparison& comparison_;
  std::vector<Series> series_;
  int width_;
  std::set<int> contexts_;
  int low_;  // the ends of the y axis, as powers of two
  double high_;
  bool any_planned_ = false;
  std::vector<std::pair<int, int>> values_;  // where they have been written
  std::string body_;
};

}  // namespace

std::string to_svg(const Comparison& comparison, int width) {
  require(!comparison.rows.empty(), "the comparison has no rows to draw: run it first");
  require(width >= 360, "a chart must be at least 360 wide, got ", width);
  return Chart(comparison, width).draw();
}

}  // namespace ft
