#include <cctype>
#include <charconv>
#include <cmath>
#include <iomanip>

#include "flashtape/core/error.h"
#include "flashtape/core/memory.h"

namespace ft::memory {

std::string format_bytes(size_t bytes) {
  if (bytes < 1024) return detail::join(bytes, " B");
  auto value = static_cast<double>(bytes) / 1024;
  const char* prefix = "KMGTPE";
  for (; value >= 1024; ++prefix) value /= 1024;
  return detail::join(std::fixed, std::setprecision(1), value, ' ', *prefix, "iB");
}

size_t parse_bytes(std::string_view text) {
  double value = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  std::string unit;
  for (const char c : text.substr(static_cast<size_t>(rest - text.data()))) {
    if (c != ' ') unit += static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  }
  if (const size_t power = unit.empty() ? std::string::npos : std::string_view("KMGT").find(unit[0]);
      power != std::string::npos) {
    value *= std::pow(unit.substr(1) == "B" ? 1000 : 1024, power + 1);
    unit.erase(0, unit.substr(1) == "IB" ? 2 : 1);
  }
  require(error == std::errc() && (unit.empty() || unit == "B") && value >= 1 && value < 0x1p63, "'", text,
          "' is not a size: expected the likes of 8GiB, 500MB or 1048576");
  return static_cast<size_t>(value);
}

}  // namespace ft::memory
