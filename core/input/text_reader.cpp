#include "flashtape/core/input/text_reader.h"

#include <cerrno>
#include <utility>

#include "flashtape/core/error.h"
#include "flashtape/core/files/foreign.h"
#include "flashtape/core/files/utf8.h"
#include "flashtape/core/memory.h"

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

TextReader::TextReader(const InputFile& file, std::string encoding, std::string advice)
    : input_(file), encoding_(std::move(encoding)), advice_(std::move(advice)) {
  ended_ = !input_.read(bytes_, kChunk);
  start_ = bytes_.substr(0, 512);
  if (const ForeignFormat* format = foreign_format(start_); format != nullptr && format->decodes_as_text)
    refuse_foreign(input_.path(), start_);
  if (const std::string marked = marked_encoding(bytes_); !marked.empty()) {
    encoding_ = marked;
    advice_ = "Its byte-order mark says that it is, so it may be damaged";
  }
  if (encoding_.empty()) encoding_ = "UTF-8";
  converter_.reset(open_converter(encoding_));
}

void TextReader::refuse(const char* what, size_t at) const {
  refuse_foreign(input_.path(), start_);
  fail(input_.path().string(), " is not ", encoding_, " text: it has ", what, " at offset ", offset_ + at,
       ". ", advice_);
}

// Takes from bytes_ all but a last character that is cut short. UTF-8 only needs checking, which is ten times
// faster.
std::string TextReader::decode() {
  const bool is_utf8 = encoding_ == "UTF-8";
  size_t taken = is_utf8 ? valid_utf8_bytes(bytes_) : 0, in_left = bytes_.size() - taken,
         out_left = 4 * in_left + 16;
  std::string text;
  text.reserve(taken + out_left);
  text.append(bytes_, 0, taken).append(out_left, '\0');
  char *in = &bytes_[taken], *out = &text[taken];
  const int error =
      iconv(converter_.get(), &in, &in_left, &out, &out_left) == static_cast<size_t>(-1) ? errno : 0;
  taken = bytes_.size() - in_left;
  if (ended_ && error == 0) iconv(converter_.get(), nullptr, nullptr, &out, &out_left);
  text.resize(text.size() - out_left);
  if (const size_t zero = text.find('\0'); zero != std::string::npos)
    is_utf8 ? refuse("a zero byte", zero) : refuse("a zero soon after the byte", 0);
  if (error == EILSEQ || (error == EINVAL && ended_)) refuse("an invalid byte", taken);
  bytes_.erase(0, taken);
  offset_ += taken;
  return text;
}

bool TextReader::read(std::string& text) {
  if (bytes_.empty() && ended_) return false;
  const std::string decoded = decode();
  if (!ended_) ended_ = !input_.read(bytes_, kChunk);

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

std::string TextReader::read_all(size_t most_bytes, std::string text) {
  std::error_code unknown;  // the size of a pipe, or of compressed text, is known only at its end
  const uintmax_t size = std::filesystem::file_size(input_.path(), unknown);
  const size_t stored = unknown ? 0 : size;
  if (stored <= most_bytes) text.reserve(stored);
  do {
    if (std::max(stored, text.size()) > most_bytes)
      fail(input_.path().string(), " is over ", memory::format_bytes(most_bytes),
           ", the limit for such a file");
  } while (read(text));
  return text;
}

std::string read_small_file(const Path& path) {
  return TextReader(path, "", "Save it as UTF-8").read_all(size_t{256} << 20);
}

}  // namespace ft::detail
