#include <utf8proc.h>

#include <cstdlib>

#include "flashtape/models/tokenizer/model.h"

namespace ft {
namespace {

using namespace detail;

// Hugging Face normalises by Unicode 9, for which a later mark neither moves nor combines. So each of those
// is normalised alone.
std::string to_nfc(std::string_view text) {
  if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0x80; })) return std::string(text);
  std::string result;
  WordFinder(WordFinder::Pattern::newer_marks).for_each(text, [&](std::string_view part) {
    utf8proc_uint8_t* bytes = nullptr;
    const auto size =
        utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(part.data()), std::ssize(part), &bytes,
                     static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
    const std::unique_ptr<void, void (*)(void*)> owner(bytes, std::free);
    if (size < 0) fail("cannot normalise the text: ", utf8proc_errmsg(size));
    result.append(reinterpret_cast<const char*>(bytes), size);
  });
  return result;
}

}  // namespace

std::string detail::replace_all(std::string_view text, std::string_view from, std::string_view to) {
  std::string result;
  for (size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    result.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return result.append(text);
}

std::string Tokenizer::Model::normalized(std::string_view text) const {
  std::string result = nfc ? to_nfc(text) : std::string(text);
  if (prepends_mark && !result.empty()) result.insert(0, kSpaceMark);
  return marks_spaces ? replace_all(result, " ", kSpaceMark) : result;
}

}  // namespace ft
