#include "flashtape/models/tokenizer/words.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>

#include "flashtape/core/files/utf8.h"

namespace ft::detail {
namespace {

// The ranges are what Unicode added after version 14, which is all that PCRE2 10.42 knows. Hugging Face's
// tokenizers has version 16 in GPT-2's pattern, and version 17 for isolating digits.
constexpr std::string_view kLetter =
    R"(\p{L}\x{1C89}\x{1C8A}\x{A7CB}-\x{A7CD}\x{A7DA}-\x{A7DC}\x{105C0}-\x{105F3}\x{10D4A}-\x{10D65})"
    R"(\x{10D6F}-\x{10D85}\x{10EC2}-\x{10EC4}\x{1123F}\x{11240}\x{11380}-\x{11389}\x{1138B}\x{1138E})"
    R"(\x{11390}-\x{113B5}\x{113B7}\x{113D1}\x{113D3}\x{11BC0}-\x{11BE0}\x{11F02}\x{11F04}-\x{11F10})"
    R"(\x{11F12}-\x{11F33}\x{1342F}\x{13441}-\x{13446}\x{13460}-\x{143FA}\x{16100}-\x{1611D})"
    R"(\x{16D40}-\x{16D6C}\x{18CFF}\x{1B132}\x{1B155}\x{1DF25}-\x{1DF2A}\x{1E030}-\x{1E06D})"
    R"(\x{1E4D0}-\x{1E4EB}\x{1E5D0}-\x{1E5ED}\x{1E5F0}\x{2B739}\x{2EBF0}-\x{2EE5D}\x{31350}-\x{323AF})";
constexpr std::string_view kNumber =
    R"(\p{N}\x{10D40}-\x{10D49}\x{116D0}-\x{116E3}\x{11BF0}-\x{11BF9}\x{11F50}-\x{11F59}\x{16130}-\x{16139})"
    R"(\x{16D70}-\x{16D79}\x{1CCF0}-\x{1CCF9}\x{1D2C0}-\x{1D2D3}\x{1E4F0}-\x{1E4F9}\x{1E5F1}-\x{1E5FA})";
constexpr std::string_view kNewestNumber = R"(\x{11DE0}-\x{11DE9}\x{16FF4}-\x{16FF6})";
constexpr std::string_view kSpace = R"(\t-\r \x{85}\p{Z})";  // Unicode's White_Space
constexpr std::string_view kNewerMark =
    R"(\x{7FD}\x{898}-\x{89F}\x{8CA}-\x{8D3}\x{9FE}\x{C3C}\x{D3B}\x{D3C}\x{EBA}\x{1715}\x{1ABF}-\x{1ACE})"
    R"(\x{1DF6}-\x{1DFA}\x{A82C}\x{10D24}-\x{10D27}\x{10EAB}\x{10EAC}\x{10EFD}-\x{10EFF})"
    R"(\x{10F46}-\x{10F50}\x{10F82}-\x{10F85}\x{11070}\x{1133B}\x{1145E}\x{11839}\x{1183A}\x{11930})"
    R"(\x{1193D}\x{1193E}\x{11943}\x{119E0}\x{11A34}\x{11A47}\x{11A99}\x{11D42}\x{11D44}\x{11D45}\x{11D97})"
    R"(\x{11F41}\x{11F42}\x{16FF0}\x{16FF1}\x{1E08F}\x{1E130}-\x{1E136}\x{1E2AE}\x{1E2EC}-\x{1E2EF})"
    R"(\x{1E4EC}-\x{1E4EF})";

std::string llama3_pattern(std::string_view digit_count) {
  return join("'(?i:[stmd]|re|ve|ll)|[^\\r\\n", kLetter, kNumber, "]?[", kLetter, "]++|[", kNumber, "]",
              digit_count, "| ?[^", kSpace, kLetter, kNumber, "]++[\\r\\n]*+|[", kSpace, "]*[\\r\\n]|[",
              kSpace, "]+(?![^", kSpace, "])|[", kSpace, "]++");
}

pcre2_code* compile(const std::string& pattern) {
  int error = 0;
  size_t offset = 0;
  pcre2_code* code = pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                                   PCRE2_UTF | PCRE2_ANCHORED, &error, &offset, nullptr);
  require(code != nullptr, "PCRE2 cannot compile the tokenizer's pattern (error ", error,
          "); it needs Unicode support");
  pcre2_jit_compile(code, PCRE2_JIT_COMPLETE);  // where it cannot, matching is only slower
  return code;
}

const pcre2_code* code_of(WordFinder::Pattern pattern) {
  static const std::string digit = join(kNumber, kNewestNumber);
  static const std::array codes{
      compile(join("'(?:[stmd]|re|ve|ll)| ?[", kLetter, "]++| ?[", kNumber, "]++| ?[^", kSpace, kLetter,
                   kNumber, "]++|[", kSpace, "]+(?![^", kSpace, "])|[", kSpace, "]++")),
      compile(llama3_pattern("{1,3}")),
      compile(llama3_pattern("")),
      compile(join("[^", digit, "]++|[", digit, "]")),
      compile(join("[^", digit, "]++|[", digit, "]++")),
      compile(join("[^", kNewerMark, "]++|[", kNewerMark, "]"))};
  return codes[static_cast<size_t>(pattern)];
}

}  // namespace

std::optional<WordFinder::Pattern> WordFinder::recognise(std::string_view expression) {
  const auto with_digits = [](const char* count) {
    return join(R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N})", count,
                R"(| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)");
  };
  if (expression == with_digits("{1,3}")) return Pattern::llama3;
  if (expression == with_digits("")) return Pattern::qwen2;
  return std::nullopt;
}

WordFinder::WordFinder(Pattern pattern)
    : pattern_(pattern),
      code_(code_of(pattern)),
      match_(pcre2_match_data_create(1, nullptr), pcre2_match_data_free) {
  if (!match_) throw std::bad_alloc();
  size_t machine_code = 0;
  pcre2_pattern_info(code_, PCRE2_INFO_JITSIZE, &machine_code);
  is_compiled_ = machine_code > 0;
}

size_t WordFinder::end_of_word(std::string_view text, size_t at) {
  const int status = (is_compiled_ ? pcre2_jit_match : pcre2_match)(
      code_, reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), at, PCRE2_NO_UTF_CHECK, match_.get(),
      nullptr);
  require(status > 0, "PCRE2 failed to cut the text into words (error ", status, ")");
  return pcre2_get_ovector_pointer(match_.get())[1];
}

bool follows_a_word(std::string_view text, size_t at, bool also_at_line_ends) {
  if (text[at] != ' ' && !(text[at] == '\n' && also_at_line_ends)) return false;
  size_t start = at - 1;
  while (start > 0 && (text[start] & 0xC0) == 0x80) --start;
  const char32_t before = decode_utf8(text.substr(start)).code;  // all white space is under U+3001
  return (' ' < before && before <= '~') || before > 0x3000;
}

}  // namespace ft::detail
