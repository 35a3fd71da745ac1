#include "flashtape/train/inspect/chart.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "flashtape/core/error.h"
#include "flashtape/train/inspect/markup.h"

namespace ft::detail {
namespace {

constexpr int kLeft = 66, kTop = 78, kBottom = 338, kLetter = 7;  // The last is the width of an average one.
constexpr int kLabelWidth = 80;
constexpr const char* kRed = "#e5484d";

std::string svg_text(int x, int y, const std::string& words, const std::string& style = "") {
  return join("<text x='", x, "' y='", y, "' ", style, '>', escaped(words), "</text>\n");
}

std::string svg_line(const std::string& points, const std::string& colour, const std::string& style) {
  return join("<polyline points='", points, "' fill='none' stroke='", colour, "' ", style, "/>\n");
}

std::string svg_mark(int x, int y, bool cross, const std::string& colour, const std::string& tip) {
  return join("<path d='M", x, ' ', y,
              cross ? "m-5-5 10 10m0-10-10 10' stroke-width='2.5" : "h.1' stroke-width='8", "' stroke='",
              colour, "' stroke-linecap='round'><title>", escaped(tip), "</title></path>\n");
}

// A value far off the axis still gets a pixel that an int holds.
int pixel_of(double value, const Chart::Axis& axis, int from, int to) {
  const double share = axis.is_logarithmic ? std::log(value / axis.low) / std::log(axis.high / axis.low)
                                           : (value - axis.low) / (axis.high - axis.low);
  return static_cast<int>(std::lround(std::lerp(from, to, std::clamp(share, -9.0, 9.0))));
}

class Drawing {
 public:
  Drawing(const Chart& chart, int width) : chart_(chart), width_(width) {
    const bool has_labels =
        std::ranges::any_of(chart.series, [](const auto& s) { return !s.last_label.empty(); });
    right_ = width - (has_labels ? kLabelWidth : 20);
    body = svg_text(0, 18, chart.title, "font-size='17' font-weight='600'");
    for (int y = 21; const std::string& subtitle : chart.subtitles) body += svg_text(0, y += 17, subtitle);
    draw_axes();
    for (const Chart::Series& series : chart.series) draw_series(series);
    if (chart.cross_means.empty()) return;
    const int x = add_to_legend(chart.cross_means);
    body += svg_mark(x + 12, legend_y, true, "currentColor", chart.cross_means);
  }

  std::string body;
  int legend_y = kBottom + 62;  // of its last line

 private:
  int x_of(double value) const { return pixel_of(value, chart_.across, kLeft + 10, right_); }
  int y_of(double value) const { return pixel_of(value, chart_.up, kBottom, kTop); }
  int limit_y() const {
    return chart_.limit && chart_.limit->value <= chart_.up.high ? y_of(chart_.limit->value) : 0;
  }
  std::string rule(int y) const { return join(kLeft, ',', y, ' ', width_, ',', y); }

  void draw_axes() {
    for (const auto& [value, text] : chart_.up.ticks) {
      body += svg_line(rule(y_of(value)), "currentColor", "opacity='.25'");
      body += svg_text(kLeft - 8, y_of(value) + 4, text, "text-anchor='end'");
    }
    int taken = INT32_MAX;  // from the right, so that the last tick always has its label
    for (auto tick = chart_.across.ticks.rbegin(); tick != chart_.across.ticks.rend(); ++tick) {
      const int half = kLetter * static_cast<int>(tick->text.size() + 1) / 2,
                x = std::min(x_of(tick->value), width_ - half);
      if (x + half > taken) continue;
      body += svg_text(x, kBottom + 19, tick->text, "text-anchor='middle'");
      taken = x - half;
    }
    body += svg_text((kLeft + 10 + right_) / 2, kBottom + 38, chart_.x_name, "text-anchor='middle'");
    if (!chart_.limit) return;
    const std::string red = join("fill='", kRed, "'");
    body += limit_y() == 0 ? svg_text(kLeft + 2, kTop - 4, chart_.limit->text + ", far above this chart", red)
                           : svg_line(rule(limit_y()), kRed, "stroke-width='1.5'") +
                                 svg_text(kLeft + 2, limit_y() - 6, chart_.limit->text, red);
  }

  void draw_series(const Chart::Series& series) {
    std::string vertices, hidden_marks, marks;
    for (const Chart::Point& point : series.points) {
      const int x = x_of(point.x), y = y_of(point.y);
      vertices += join(x, ',', y, ' ');
      if (!point.tip.empty())
        (y < kTop ? hidden_marks : marks) += svg_mark(x, y, point.is_cross, series.colour, point.tip);
    }
    // An inner SVG hides what lies above the axis.
    body += join("<svg y='", kTop - 5, "' height='999' viewBox='0 ", kTop - 5, ' ', width_, " 999'>\n",
                 svg_line(vertices, series.colour, series.style), hidden_marks, "</svg>\n", marks);
    if (!series.last_label.empty()) draw_last_label(series);
    if (series.name.empty()) return;
    const int x = add_to_legend(series.name);
    body += svg_line(join(x, ',', legend_y, ' ', x + 24, ',', legend_y), series.colour, series.style);
  }

  // It keeps clear of the limit's line, and is left out if it would lie on another.
  void draw_last_label(const Chart::Series& series) {
    const int x = x_of(series.points.back().x), y = y_of(series.points.back().y), above_limit = limit_y() - y;
    const auto in_the_way = [&](const auto& at) {
      return std::abs(at.first - x) < kLabelWidth && std::abs(at.second - y) < 13;
    };
    if (std::ranges::any_of(labels_, in_the_way)) return;
    labels_.emplace_back(x, y);
    const int shift = std::abs(above_limit) > 8 ? 4 : above_limit > 0 ? above_limit - 4 : above_limit + 13;
    body +=
        svg_text(x + 9, y + shift, series.last_label, join("font-weight='600' fill='", series.colour, "'"));
  }

  // Writes the words, and returns the left end of the 24 pixels that it leaves for their symbol.
  int add_to_legend(const std::string& words) {
    const int size = 46 + kLetter * static_cast<int>(words.size());
    if (legend_x_ > 0 && legend_x_ + size > width_) legend_x_ = 0, legend_y += 20;
    body += svg_text(legend_x_ + 30, legend_y + 4, words);
    return std::exchange(legend_x_, legend_x_ + size);
  }

  const Chart& chart_;
  int width_, right_, legend_x_ = 0;
  std::vector<std::pair<int, int>> labels_;  // where they have been written
};

}  // namespace

// A page may set a text colour of its own.
std::string Chart::svg(int width) const {
  const Drawing drawing(*this, width);
  const int height = drawing.legend_y + 12;
  return join("<svg xmlns='http://www.w3.org/2000/svg' width='", width, "' height='", height,
              "' viewBox='0 0 ", width, ' ', height, "' role='img' aria-label='", title,
              "' font-family='Helvetica, Arial, sans-serif' font-size='13' color='#757d87' "
              "fill='currentColor'>\n<desc>",
              escaped(description), "</desc>\n", drawing.body, "</svg>\n");
}

}  // namespace ft::detail
