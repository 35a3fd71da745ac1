#include "flashtape/train/text_file.h"

#include <array>

#include "flashtape/core/error.h"
#include "flashtape/models/files.h"
#include "flashtape/train/utf8.h"

namespace ft {
namespace {

constexpr size_t kMaxBytes = size_t{1} << 30;

// It may be a pipe, whose size is known only at its end.
std::string read_bytes(const std::filesystem::path& path) {
  const detail::File file = detail::open_for_reading(path);
  std::error_code unknown;
  const uintmax_t size = std::filesystem::file_size(path, unknown);
  std::string bytes;
  std::array<char, 1 << 16> chunk{};
  for (size_t got = chunk.size(); got == chunk.size(); bytes.append(chunk.data(), got)) {
    require((unknown ? bytes.size() : size) <= kMaxBytes, path.string(),
            " is over 1 GiB, the limit for a text");
    got = std::fread(chunk.data(), 1, chunk.size(), file.get());
  }
  require(std::ferror(file.get()) == 0, "cannot read ", path.string(), " to its end");
  return bytes;
}

detail::Decoded decode_utf16(std::string_view text, bool big_endian) {
  const auto unit = [&](size_t at) {
    const auto byte = [&](size_t i) { return char32_t{static_cast<unsigned char>(text[at + i])}; };
    return big_endian ? byte(0) << 8 | byte(1) : byte(1) << 8 | byte(0);
  };
  if (text.size() >= 2 && unit(0) >> 11 != 0xD800 >> 11) return {detail::Decoded::ok, unit(0), 2};
  if (text.size() < 4 || unit(0) >= 0xDC00 || unit(2) >> 10 != 0xDC00 >> 10)
    return {detail::Decoded::invalid, 0, 0};
  return {detail::Decoded::ok, 0x10000 + ((unit(0) & 0x3FF) << 10 | (unit(2) & 0x3FF)), 4};
}

}  // namespace

std::string read_text(const std::filesystem::path& path) {
  const std::string bytes = read_bytes(path);
  const bool big_endian = bytes.starts_with("\xFE\xFF");
  const bool utf16 = big_endian || bytes.starts_with("\xFF\xFE");
  std::string text;
  text.reserve(bytes.size());
  char32_t previous = 0;
  for (size_t at = 0; at < bytes.size();) {
    const std::string_view rest = std::string_view(bytes).substr(at);
    const auto [status, code, length] = utf16 ? decode_utf16(rest, big_endian) : detail::decode_utf8(rest);
    if (status != detail::Decoded::ok || code == 0) {
      fail(path.string(), " is not ", utf16 ? "UTF-16" : "UTF-8", " text: it has ",
           status == detail::Decoded::ok ? "a zero" : "an invalid", " byte at offset ", at,
           ". Convert it to UTF-8, as with iconv -f ENCODING -t UTF-8");
    }
    const bool skipped = (code == 0xFEFF && text.empty()) || (code == '\n' && previous == '\r');
    if (!skipped) detail::append_utf8(text, code == '\r' ? '\n' : code);
    previous = code;
    at += length;
  }
  return text;
}

}  // namespace ft
