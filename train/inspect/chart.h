// A line chart, as SVG.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

namespace ft::detail {

// A chart has no background, so its colours are mid tones, which stand out from white and from black.
struct Chart {
  static constexpr const char* kOrange = "#d9730d";
  static constexpr std::array kCoolColours{"#2f81f7", "#2fb36b", "#a068e8", "#d6559c", "#1a9bb0"};

  struct Label {
    double value;
    std::string text;
  };
  struct Axis {
    double low = 0, high = 1;
    bool is_logarithmic = false;
    std::vector<Label> ticks{};  // in rising order
  };
  struct Point {
    double x, y;
    std::string tip{};  // If there is one, the point gets a mark, which shows it when it is pointed at.
    bool is_cross = false;
  };
  struct Series {
    std::string name;  // for the legend, unless it is empty
    std::string colour, style;
    std::vector<Point> points{};
    std::string last_label{};  // written beside the last point
  };

  std::string svg(int width) const;

  std::string title, description;
  std::vector<std::string> subtitles;  // at most two
  std::string x_name;
  Axis across{}, up{};  // What lies above `up` is hidden.
  std::vector<Series> series{};
  std::optional<Label> limit{};  // a red line, or only its text if it lies above the chart
  std::string cross_means{};
};

}  // namespace ft::detail
