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

std::string text_of_line(std::string_view line, const std::string& field) {
  const Json json = parse_json(line, 128);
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
  int64_t number = 0;
  for (bool more = true; more;) {
    size_t start = 0, searched = text.size();
    require(searched <= size_t{256} << 20, path.native(), ", line ", number + 1, ": it is over 256 MiB");
    if (more = reader.read(text); !more) text += '\n';
    for (size_t end = 0; (end = text.find('\n', searched)) != std::string::npos; start = searched = end + 1) {
      const std::string_view line = std::string_view(text).substr(start, end - start);
      ++number;
      if (line.find_first_not_of(" \t") == std::string_view::npos) continue;
      on_text(explaining("cannot read " + path.native() + " as JSON Lines, at line " + std::to_string(number),
                         [&] { return text_of_line(line, options.text_field); }));
    }
    text.erase(0, start);
  }
}

}  // namespace ft
