#include "flashtape/train/data/text_file.h"

#include "flashtape/models/files/json.h"
#include "flashtape/models/files/text_reader.h"

namespace ft {
namespace {

using namespace detail;

TextReader open_text(const Path& path, const TextOptions& options) {
  return {
      path, options.encoding,
      "If it is text, name its encoding: --encoding gbk for Chinese, --encoding latin1 or cp1252 for Western "
      "languages, --encoding utf-16le, or another that iconv -l lists"};
}

constexpr int kMostDepth = 128;
constexpr size_t kMostJsonBytes = size_t{256} << 20;

std::string text_of(const Json& json, const std::string& field) {
  const Json& text = member(json, field.c_str());
  if (text.is_string()) return text.get<std::string>();
  if (json.contains(field)) fail("its '", field, "' is ", excerpt(text), ", not a string");
  Json names = Json::array();
  for (const auto& item : json.items()) names.push_back(item.key());
  fail("it has no field '", field, "'; name one of ", excerpt(names), " with --text-field");
}

}  // namespace

std::string read_text(const Path& path, const TextOptions& options) {
  return open_text(path, options).read_all(size_t{1} << 30);
}

void read_json_lines(const Path& path, const TextOptions& options,
                     const std::function<void(std::string_view)>& on_text) {
  TextReader reader = open_text(path, options);
  std::string text;
  reader.read(text);
  if (const size_t first = text.find_first_not_of(" \t\n");
      first != std::string::npos && text[first] == '[') {
    text += reader.read_all(kMostJsonBytes);
    const std::string context = "cannot read " + path.string() + " as a JSON array";
    for (int64_t number = 1;
         const Json& row : explaining(context, [&] { return parse_json(text, kMostDepth); }))
      on_text(explaining(context + ", at item " + std::to_string(number++),
                         [&] { return text_of(row, options.text_field); }));
    return;
  }
  int64_t number = 0;
  size_t searched = 0;
  for (bool more = true; more; searched = text.size()) {
    size_t start = 0;
    require(searched <= kMostJsonBytes, path.native(), ", line ", number + 1, ": it is over 256 MiB");
    if (more = reader.read(text); !more) text += '\n';
    for (size_t end = 0; (end = text.find('\n', searched)) != std::string::npos; start = searched = end + 1) {
      const std::string_view line = std::string_view(text).substr(start, end - start);
      ++number;
      if (line.find_first_not_of(" \t") == std::string_view::npos) continue;
      on_text(explaining("cannot read " + path.native() + " as JSON Lines, at line " + std::to_string(number),
                         [&] { return text_of(parse_json(line, kMostDepth), options.text_field); }));
    }
    text.erase(0, start);
  }
}

}  // namespace ft
