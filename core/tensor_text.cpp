// A tensor's values, for people to read.
#include <iomanip>

#include "flashtape/core/tensor.h"

namespace ft {
namespace {

constexpr int64_t kMostShownWhole = 1000;
constexpr int64_t kEdge = 3;  // how many are shown at each end of a dimension that is cut

// Calls write_value for each element that is shown, and writes the brackets and commas between them to `out`.
template <class Write>
void write_nested(std::ostream& out, const Tensor& x, int depth, bool cut, const Write& write_value) {
  if (x.rank() == 0) return write_value(x.item());
  std::string separator = ",";
  for (int line = 1; line < x.rank(); ++line) separator += '\n';
  for (int space = 0; space <= (x.rank() == 1 ? 0 : depth); ++space) separator += ' ';
  out << '[';
  for (int64_t i = 0; i < x.dim(0); ++i) {
    if (i > 0) out << separator;
    if (cut && i == kEdge && x.dim(0) > 2 * kEdge) {
      out << "..." << separator;
      i = x.dim(0) - kEdge;
    }
    write_nested(out, x.select(0, i), depth + 1, cut, write_value);
  }
  out << ']';
}

}  // namespace

std::string Tensor::to_string(int digits) const {
  if (!defined()) return detail::join(*this);
  if (numel() == 0) return detail::join(*this, "\n[]");
  const auto text_of = [&](double value) {
    if (dtype_ == DType::boolean) return std::string(value != 0 ? "true" : "false");
    return detail::join(std::setprecision(dtype_ == DType::i32 ? 10 : digits), value);
  };
  const Tensor host = to(Device::cpu);
  const bool cut = numel() > kMostShownWhole;

  // The first pass only finds the widest value, so that the second can align the columns.
  std::ostringstream discarded, text;
  size_t width = 0;
  write_nested(discarded, host, 0, cut,
               [&](double value) { width = std::max(width, text_of(value).size()); });
  text << *this << '\n';
  write_nested(text, host, 0, cut,
               [&](double value) { text << std::setw(static_cast<int>(width)) << text_of(value); });
  return text.str();
}

}  // namespace ft
