#include "flashtape/train/inspect/markup.h"

#include <utility>

#include "flashtape/core/error.h"
#include "flashtape/core/files/utf8.h"

namespace ft::detail {

std::string escaped(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto [status, code, bytes] = decode_utf8(text);
    const bool is_text = status == Decoded::ok && (code >= ' ' || code == '\n' || code == '\t');
    result += !is_text      ? "\uFFFD"
              : code == '&' ? "&amp;"
              : code == '<' ? "&lt;"
              : code == '>' ? "&gt;"
                            : text.substr(0, bytes);
    text.remove_prefix(bytes);
  }
  return result;
}

std::string filled(std::string_view page, const std::map<std::string_view, std::string>& parts) {
  std::string result;
  for (size_t open = 0; (open = page.find("{{")) != std::string_view::npos;) {
    const size_t close = page.find("}}", open);
    result.append(page.substr(0, open)).append(parts.at(page.substr(open + 2, close - open - 2)));
    page.remove_prefix(close + 2);
  }
  return result.append(page);
}

Svg::Svg(const std::string& title, int width, int legend_y)
    : title_(title), width_(width), legend_y_(legend_y) {
  text(0, 18, title, "font-size='17' font-weight='600'");
}

void Svg::text(int x, int y, const std::string& words, const std::string& style) {
  add(join("<text x='", x, "' y='", y, "' ", style, '>', escaped(words), "</text>\n"));
}

void Svg::line(const std::string& points, const std::string& colour, const std::string& style) {
  add(join("<polyline points='", points, "' fill='none' stroke='", colour, "' ", style, "/>\n"));
}

void Svg::mark(int x, int y, bool cross, const std::string& colour, const std::string& tip) {
  add(join("<path d='M", x, ' ', y,
           cross ? "m-5-5 10 10m0-10-10 10' stroke-width='2.5" : "h.1' stroke-width='8", "' stroke='", colour,
           "' stroke-linecap='round'><title>", escaped(tip), "</title></path>\n"));
}

std::pair<int, int> Svg::legend_entry(const std::string& words) {
  const int size = 46 + kLetter * static_cast<int>(words.size());
  if (legend_x_ > 0 && legend_x_ + size > width_) legend_x_ = 0, legend_y_ += 20;
  text(legend_x_ + 30, legend_y_ + 4, words);
  return {std::exchange(legend_x_, legend_x_ + size), legend_y_};
}

// A page may set a text colour of its own.
std::string Svg::finished(const std::string& description) const {
  const int height = legend_y_ + 12;
  return join("<svg xmlns='http://www.w3.org/2000/svg' width='", width_, "' height='", height,
              "' viewBox='0 0 ", width_, ' ', height, "' role='img' aria-label='", title_,
              "' font-family='Helvetica, Arial, sans-serif' font-size='13' color='#757d87' "
              "fill='currentColor'>\n<desc>",
              escaped(description), "</desc>\n", body_, "</svg>\n");
}

}  // namespace ft::detail
