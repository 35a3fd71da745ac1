// An event is a protocol buffer of so few fields that they are written here directly.
#include <bit>

#include "flashtape/train/run/metrics.h"

namespace ft::detail {
namespace {

template <class T>
std::string raw(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof(value)};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 0x80; value >>= 7) bytes += static_cast<char>(value | 0x80);
  return bytes + static_cast<char>(value);
}

// A field starts with its number and its wire type.
std::string field(int number, uint64_t value) { return varint(number << 3) + varint(value); }
std::string field(int number, double value) { return varint(number << 3 | 1) + raw(value); }
std::string field(int number, float value) { return varint(number << 3 | 5) + raw(value); }
std::string field(int number, const std::string& bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + bytes;
}

// A record is its length and then its payload, each followed by a masked CRC.
std::string event(double time, uint64_t step, const std::string& what) {
  const auto checked = [](const std::string& bytes) {
    return bytes + raw<uint32_t>(std::rotr(crc32c(bytes.data(), bytes.size()), 15) + 0xA282EAD8);
  };
  const std::string payload = field(1, time) + field(2, step) + what;
  return checked(raw<uint64_t>(payload.size())) + checked(payload);
}

}  // namespace

std::string first_events(double time) {
  const std::string file_version = field(3, "brain.Event:2"), session_start = field(7, field(1, uint64_t{1}));
  return event(time, 0, file_version) + event(time, 0, session_start);
}

std::string events_of(const Json& row) {
  std::string summary;
  for (const auto& item : row.items()) {
    if (!item.value().is_number() || item.key() == "step" || item.key() == "time" || item.key() == "seconds")
      continue;
    summary += field(1, field(1, item.key()) + field(2, item.value().get<float>()));
  }
  const Json& time = member(row, "time");
  return event(time.is_number() ? time.get<double>() : 0, row["step"].get<uint64_t>(), field(5, summary));
}

}  // namespace ft::detail
