#include "flashtape/train/data/text_source.h"

namespace ft {
namespace {

using namespace detail;

constexpr int kMostDepth = 128;
constexpr size_t kMostJsonBytes = size_t{256} << 20;
constexpr int64_t kMostRowsBeforeTheField =
    10'000;  // a wrong name for the field must not take a whole corpus to show
constexpr const char* kBlank = " \t\n";

// Python writes NaN and Infinity, which JSON does not have. This makes them null.
std::string without_python_numbers(std::string_view json) {
  std::string result;
  bool in_string = false;
  for (size_t at = 0; at < json.size();) {
    size_t number_size = 0;
    for (const std::string_view number : {"NaN", "Infinity", "-Infinity"}) {
      if (!in_string && json.substr(at).starts_with(number)) number_size = number.size();
    }
    const size_t size = number_size > 0 ? number_size : json[at] == '\\' ? 2 : 1;
    if (json[at] == '"') in_string = !in_string;
    result += number_size > 0 ? "null" : json.substr(at, size);
    at += size;
  }
  return result;
}

Json parse_data(std::string_view text) {
  const bool plain =
      text.find("NaN") == std::string_view::npos && text.find("Infinity") == std::string_view::npos;
  return plain ? parse_json(text, kMostDepth) : parse_json(without_python_numbers(text), kMostDepth);
}

}  // namespace

bool detail::starts_like_json(std::string_view text) {
  std::string signs;
  for (size_t at = 0; signs.size() < 3 && (at = text.find_first_not_of(kBlank, at)) != std::string::npos;
       ++at)
    signs += text[at];
  return signs.starts_with("{\"") || signs == "[{\"";
}

TextSource::TextSource(const Path& path, const TextOptions& options)
    : path_(path),
      field_(options.text_field),
      reader_(path, options.encoding,
              "If it is text, name its encoding: --encoding gbk for Chinese, --encoding latin1 or cp1252 for "
              "Western "
              "languages, --encoding utf-16le, or another that iconv -l lists") {}

std::string_view TextSource::start() {
  if (text_.empty()) reader_.read(text_);
  return text_;
}

std::string TextSource::read_text() { return reader_.read_all(size_t{1} << 30, std::move(text_)); }

int64_t TextSource::read_rows(const OnText& on_text) {
  const size_t first = start().find_first_not_of(kBlank);
  first != std::string::npos&& text_[first] == '[' ? read_array(on_text) : read_lines(on_text);
  require(field_seen_ || missing_field_message_.empty(), missing_field_message_);
  return rows_without_text_;
}

void TextSource::read_array(const OnText& on_text) {
  const std::string text = reader_.read_all(kMostJsonBytes, std::move(text_));
  const std::string place = "cannot read " + path_.string() + " as a JSON array";
  for (int64_t number = 1; const Json& row : explaining(place, [&] { return parse_data(text); }))
    take_row(row, place + ", at item " + std::to_string(number++), on_text);
}

void TextSource::read_lines(const OnText& on_text) {
  int64_t number = 0;
  size_t searched = 0;
  for (bool more = true; more; searched = text_.size()) {
    size_t start = 0;
    require(searched <= kMostJsonBytes, path_.native(), ", line ", number + 1, ": it is over 256 MiB");
    if (more = reader_.read(text_); !more) text_ += '\n';
    for (size_t end = 0; (end = text_.find('\n', searched)) != std::string::npos;
         start = searched = end + 1) {
      const std::string_view line = std::string_view(text_).substr(start, end - start);
      ++number;
      if (line.find_first_not_of(kBlank) == std::string_view::npos) continue;
      const std::string place =
          "cannot read " + path_.native() + " as JSON Lines, at line " + std::to_string(number);
      take_row(explaining(place, [&] { return parse_data(line); }), place, on_text);
    }
    text_.erase(0, start);
  }
}

void TextSource::take_row(const Json& row, const std::string& place, const OnText& on_text) {
  if (!row.is_object()) fail(place, ": expected a JSON object with '", field_, "', got ", excerpt(row));
  const Json& value = member(row, field_.c_str());
  if (!value.is_string() && !value.is_null())
    fail(place, ": its '", field_, "' is ", excerpt(value), ", not a string");
  field_seen_ = field_seen_ || row.contains(field_);
  if (value.is_null() || value.get_ref<const std::string&>().empty()) ++rows_without_text_;
  if (value.is_string()) on_text(value.get_ref<const std::string&>());
  if (field_seen_) return;
  if (missing_field_message_.empty()) {
    Json names = Json::array();
    for (const auto& item : row.items()) names.push_back(item.key());
    missing_field_message_ =
        join(place, ": it has no field '", field_, "'; name one of ", excerpt(names), " with --text-field");
  }
  require(rows_without_text_ < kMostRowsBeforeTheField, missing_field_message_);
}

std::string read_text(const Path& path, const TextOptions& options) {
  return TextSource(path, options).read_text();
}

void read_json_lines(const Path& path, const TextOptions& options,
                     const std::function<void(std::string_view)>& on_text) {
  TextSource(path, options).read_rows(on_text);
}

}  // namespace ft
