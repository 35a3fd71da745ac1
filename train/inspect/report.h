// A comparison that has run, as the text of a file.
#pragma once

#include "flashtape/train/inspect/comparison.h"

namespace ft {

// One page that needs nothing else: the chart, live bytes op by op, the largest saved tensors and step time.
std::string to_html(const Comparison& comparison);
// Peak memory against context, with the limit. It has no background, and reads on white and on black.
std::string to_svg(const Comparison& comparison, int width = 720);
// A line for each row, with the keys of to_json and then the data's names.
std::string to_csv(const Comparison& comparison);

}  // namespace ft
