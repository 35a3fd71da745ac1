#include "flashtape/train/data/text_source.h"

namespace ft {
namespace {

using namespace detail;

constexpr int kMostDepth = 128;
constexpr size_t kMostJsonBytes = size_t{256} << 20;
// A wrong name for the field must not take a whole corpus to show.
constexpr int64_t kMostRowsBeforeTheField = 10'000;
constexpr const char* kBlank = " \t\n";

// Whether the text starts with the escape of a UTF-16 surrogate whose second digit is one of `digits`.
bool starts_with_surrogate(std::string_view text, std::string_view digits) {
  return text.size() >= 6 && (text.starts_with("\\ud") || text.starts_with("\\uD")) &&
         digits.find(text[3]) != std::string_view::npos;
}

// Python's json module writes some things that JSON does not allow. This turns NaN and Infinity into null,
// and half of a surrogate pair, as a cut through an emoji leaves, into U+FFFD.
std::string repair_python_json(std::string_view json) {
  std::string result;
  const auto replace = [&](size_t size, std::string_view with) {
    result += with;
    json.remove_prefix(std::min(size, json.size()));
  };
  const auto keep = [&](size_t size) { replace(size, json.substr(0, size)); };
  for (bool in_string = false; !json.empty();) {
    if (!in_string && json.starts_with("NaN")) {
      replace(3, "null");
    } else if (!in_string && (json.starts_with("Infinity") || json.starts_with("-Infinity"))) {
      replace(json.find('y') + 1, "null");
    } else if (starts_with_surrogate(json, "89abAB") && starts_with_surrogate(json.substr(6), "cdefCDEF")) {
      keep(12);
    } else if (starts_with_surrogate(json, "89abcdefABCDEF")) {
      replace(6, "\\ufffd");
    } else {
      if (json[0] == '"') in_string = !in_string;
      keep(json[0] == '\\' ? 2 : 1);
    }
  }
  return result;
}

Json parse_data(std::string_view text) {
  try {
    return parse_json(text, kMostDepth);
  } catch (const Json::parse_error&) {
    return parse_json(repair_python_json(text), kMostDepth);
  }
}

std::string cannot_read(const RowPlace& place) {
  return "cannot read " + place.file.native() +
         (place.is_in_array ? " as a JSON array, at item " : " as JSON Lines, at line ") +
         std::to_string(place.number);
}

}  // namespace

std::string RowPlace::to_string() const {
  return number == 0 ? file.string() : join(file.string(), is_in_array ? ", item " : ", line ", number);
}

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
              "Western languages, --encoding utf-16le, or another that iconv -l lists") {}

std::string_view TextSource::start() {
  if (text_.empty()) reader_.read(text_);
  return text_;
}

std::string TextSource::read_text() { return reader_.read_all(size_t{1} << 30, std::move(text_)); }

void TextSource::read_json(const OnRow& on_row) {
  const size_t first = start().find_first_not_of(kBlank);
  const bool is_array = first != std::string::npos && text_[first] == '[';
  is_array ? read_array(on_row) : read_lines(on_row);
}

int64_t TextSource::read_rows(const OnText& on_text) {
  read_json([&](const Json& row, const RowPlace& place) {
    take_row(row, place, on_text);
    return true;
  });
  require(field_seen_ || missing_field_message_.empty(), missing_field_message_);
  return rows_without_text_;
}

// Items are parsed one at a time, since a whole array takes many times its size as a tree. An item ends at a
// comma or a bracket that lies in no string and in no other brackets.
void TextSource::read_array(const OnRow& on_row) {
  RowPlace item{path_, 1, /*is_in_array=*/true};
  int64_t depth = 1;
  bool in_string = false, is_escaped = false;
  for (size_t start = text_.find('[') + 1, at = start; depth > 0; ++at) {
    while (at == text_.size()) {
      text_.erase(0, start);
      at -= std::exchange(start, 0);
      require(at <= kMostJsonBytes, item.to_string(), ": it is over 256 MiB");
      require(reader_.read(text_), cannot_read(item), ": the file ends before the array does");
    }
    const char c = text_[at];
    if (in_string) {
      in_string = is_escaped || c != '"';
      is_escaped = !is_escaped && c == '\\';
      continue;
    }
    in_string = c == '"';
    depth += c == '[' || c == '{' ? 1 : c == ']' || (c == '}' && depth > 1) ? -1 : 0;
    if (depth > 1 || (depth == 1 && c != ',')) continue;
    const std::string_view row = std::string_view(text_).substr(start, at - start);
    const bool is_empty_array =
        depth == 0 && item.number == 1 && row.find_first_not_of(kBlank) == std::string::npos;
    if (!is_empty_array && !on_row(explaining(cannot_read(item), [&] { return parse_data(row); }), item))
      return;
    ++item.number;
    start = at + 1;
    if (depth == 0) text_.erase(0, start);
  }
  do {
    require(text_.find_first_not_of(kBlank) == std::string::npos, "cannot read ", path_.native(),
            " as a JSON array: more text follows its closing bracket");
    text_.clear();
  } while (reader_.read(text_));
}

void TextSource::read_lines(const OnRow& on_row) {
  RowPlace place{path_};
  size_t searched = 0;
  for (bool more = true; more; searched = text_.size()) {
    size_t start = 0;
    require(searched <= kMostJsonBytes, path_.native(), ", line ", place.number + 1, ": it is over 256 MiB");
    if (more = reader_.read(text_); !more) text_ += '\n';
    for (size_t end = 0; (end = text_.find('\n', searched)) != std::string::npos;
         start = searched = end + 1) {
      const std::string_view line = std::string_view(text_).substr(start, end - start);
      ++place.number;
      if (line.find_first_not_of(kBlank) == std::string_view::npos) continue;
      if (!on_row(explaining(cannot_read(place), [&] { return parse_data(line); }), place)) return;
    }
    text_.erase(0, start);
  }
}

void TextSource::take_row(const Json& row, const RowPlace& where, const OnText& on_text) {
  const std::string place = cannot_read(where);
  if (!row.is_object()) fail(place, ": expected a JSON object with '", field_, "', got ", excerpt(row));
  const Json& value = member(row, field_.c_str());
  if (!value.is_string() && !value.is_null())
    fail(place, ": its '", field_, "' is ", excerpt(value), ", not a string");
  field_seen_ = field_seen_ || row.contains(field_);
  if (value.is_null() || value.get_ref<const std::string&>().empty()) ++rows_without_text_;
  if (value.is_string()) on_text(value.get_ref<const std::string&>(), where);
  if (field_seen_) return;
  if (missing_field_message_.empty()) {
    Json names = Json::array();
    for (const auto& item : row.items()) names.push_back(item.key());
    missing_field_message_ = join(place, ": it has no field '", field_, "'; name one of ", excerpt(names),
                                  " with --text-field. Only train and eval read chats, which have ",
                                  kChatFields, ", and are not mixed with text");
  }
  require(rows_without_text_ < kMostRowsBeforeTheField, missing_field_message_);
}

std::string read_text(const Path& path, const TextOptions& options) {
  return TextSource(path, options).read_text();
}

}  // namespace ft
