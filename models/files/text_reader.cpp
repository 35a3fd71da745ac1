#include "flashtape/models/files/text_reader.h"

#include <cerrno>
#include <utility>

#include "flashtape/core/error.h"
#include "flashtape/core/memory.h"
#include "flashtape/models/files/utf8.h"

namespace ft::detail {
namespace {

using namespace std::string_view_literals;

constexpr size_t kChunk = 1 << 16;
constexpr std::string_view kMark = "\xEF\xBB\xBF";

iconv_t open_converter(const std::string& encoding) {
  std::string plain = encoding;  // people write latin-1 and shift_jis, too
  std::erase_if(plain, [](char c) { return c == '-' || c == '_'; });
  for (const std::string& name : {encoding, plain}) {
    iconv_t converter = iconv_open("UTF-8", name.c_str());
    if (reinterpret_cast<intptr_t>(converter) != -1) return converter;
  }
  fail("unknown encoding '", encoding, "'; iconv -l lists them");
}

}  // namespace

std::string TextReader::marked_encoding(std::string_view start) {
  if (start.starts_with(kMark)) return "UTF-8";
  if (start.starts_with("\xFF\xFE\0\0"sv)) return "UTF-32LE";
  if (start.starts_with("\0\0\xFE\xFF"sv)) return "UTF-32BE";
  return start.starts_with("\xFF\xFE") ? "UTF-16LE" : start.starts_with("\xFE\xFF") ? "UTF-16BE" : "";
}

TextReader::TextReader(Path path, std::string encoding, std::string advice)
    : path_(std::move(path)),
      encoding_(std::move(encoding)),
      advice_(std::move(advice)),
      file_(open_for_reading(path_)) {
  fill();
  for (const std::string_view magic : {"\x1F\x8B"sv, "PK\3\4"sv, "\x28\xB5\x2F\xFD"sv,
                                       "\xFD"
                                       "7zXZ"sv})
    require(!bytes_.starts_with(magic), path_.string(), " is compressed, or an archive; unpack it first");
  if (const std::string marked = marked_encoding(bytes_); !marked.empty()) {
    encoding_ = marked;
    advice_ = "Its byte-order mark says that it is, so it may be damaged";
  }
  if (encoding_.empty()) encoding_ = "UTF-8";
  if (encoding_ != "UTF-8") converter_.reset(open_converter(encoding_));
}

void TextReader::fill() {
  const size_t kept = bytes_.size();
  bytes_.resize(kept + kChunk);
  const size_t got = std::fread(bytes_.data() + kept, 1, kChunk, file_.get());
  require(std::ferror(file_.get()) == 0, "cannot read ", path_.string(), " to its end");
  bytes_.resize(kept + got);
  ended_ = got < kChunk;
}

void TextReader::refuse(const char* what, size_t at) const {
  fail(path_.string(), " is not ", encoding_, " text: it has ", what, " at offset ", offset_ + at, ". ",
       advice_);
}

// These two decode all but a last character that is cut short, and return the bytes that they took.
size_t TextReader::convert(std::string& text) {
  text.resize(16 * bytes_.size());
  char *in = bytes_.data(), *out = text.data();
  size_t in_left = bytes_.size(), out_left = text.size();
  const bool stopped = iconv(converter_.get(), &in, &in_left, &out, &out_left) == static_cast<size_t>(-1);
  if (stopped && (errno == EILSEQ || ended_)) refuse("an invalid byte", bytes_.size() - in_left);
  if (ended_) iconv(converter_.get(), nullptr, nullptr, &out, &out_left);
  text.resize(text.size() - out_left);
  if (text.find('\0') != std::string::npos) refuse("a zero soon after the byte", 0);
  return bytes_.size() - in_left;
}

size_t TextReader::validate(std::string& text) const {
  size_t at = 0;
  while (at < bytes_.size()) {
    const Decoded next = decode_utf8(std::string_view(bytes_).substr(at));
    if (next.status == Decoded::cut_short && !ended_) break;
    if (next.status != Decoded::ok) refuse("an invalid byte", at);
    if (next.code == 0) refuse("a zero byte", at);
    at += next.bytes;
  }
  text.assign(bytes_, 0, at);
  return at;
}

bool TextReader::read(std::string& text) {
  if (bytes_.empty() && ended_) return false;
  std::string decoded;
  const size_t taken = converter_ ? convert(decoded) : validate(decoded);
  bytes_.erase(0, taken);
  offset_ += taken;
  if (!ended_) fill();

  std::string_view rest = decoded;
  while (at_start_ && rest.starts_with(kMark)) rest.remove_prefix(kMark.size());
  at_start_ = false;
  while (!rest.empty()) {
    if (std::exchange(after_return_, false) && rest[0] == '\n') rest.remove_prefix(1);
    const size_t end = rest.find('\r');
    text += rest.substr(0, end);
    if (end == std::string_view::npos) break;
    text += '\n';
    rest.remove_prefix(end + 1);
    after_return_ = true;
  }
  return true;
}

std::string TextReader::read_all(size_t most_bytes) {
  std::error_code unknown;  // a pipe's size is known only at its end
  const uintmax_t size = std::filesystem::file_size(path_, unknown);
  std::string text;
  if (!unknown && size <= most_bytes) text.reserve(size);
  do {
    if ((unknown ? text.size() : size) > most_bytes)
      fail(path_.string(), " is over ", memory::format_bytes(most_bytes), ", the limit for such a file");
  } while (read(text));
  return text;
}

}  // namespace ft::detail
