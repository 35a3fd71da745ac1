// Turns a Comparison that has run into the text of an HTML, SVG or CSV file.
#pragma once

#include "flashtape/train/inspect/comparison.h"

namespace ft {

// Linear axes show quadratic growth as a curve. Logarithmic ones keep the short contexts readable.
enum class Axes : uint8_t { logarithmic, linear };

// A page that works offline. It charts peak memory, the live bytes after each op, the largest saved tensors
// and the step times.
std::string to_html(const Comparison& comparison);
// A chart of peak memory against context, `width` pixels wide. It shows the memory limit, if that is near the
// peaks. It has no background, and is readable on both white and black.
std::string to_svg(const Comparison& comparison, int width = 720, Axes axes = Axes::logarithmic);
// A line for each row. The columns are the keys of to_json, and then the data's names.
std::string to_csv(const Comparison& comparison);

}  // namespace ft
