// What the reports share: a page's template, and the elements of an SVG chart.
#pragma once

#include <array>
#include <map>
#include <string>
#include <string_view>

namespace ft::detail {

// The files of this folder that the build embeds.
const char* report_html();
const char* report_css();
const char* report_js();
const char* curves_html();

// As the text of an HTML or SVG element. Control codes and bytes that are not UTF-8 become U+FFFD.
std::string escaped(std::string_view text);

// Each {{name}} is replaced in one pass, so that a part's own text is never taken for a name.
std::string filled(std::string_view page, const std::map<std::string_view, std::string>& parts);

// A chart has no background, so its colours are mid tones, which stand out from white and from black.
class Svg {
 public:
  static constexpr int kLetter = 7;  // the width of an average one
  static constexpr const char *kRed = "#e5484d", *kOrange = "#d9730d";
  static constexpr std::array kCoolColours{"#2f81f7", "#2fb36b", "#a068e8", "#d6559c", "#1a9bb0"};

  // The legend's first line will be at `legend_y`.
  Svg(const std::string& title, int width, int legend_y);

  void add(const std::string& elements) { body_ += elements; }
  void text(int x, int y, const std::string& words, const std::string& style = "");
  void line(const std::string& points, const std::string& colour, const std::string& style);
  // A dot or a cross, with a tip that shows when it is pointed at.
  void mark(int x, int y, bool cross, const std::string& colour, const std::string& tip);
  // Writes the words, and returns the left end of the 24 pixels that it leaves for their symbol.
  std::pair<int, int> legend_entry(const std::string& words);

  std::string finished(const std::string& description) const;

 private:
  std::string title_, body_;
  int width_, legend_x_ = 0, legend_y_;
};

}  // namespace ft::detail
