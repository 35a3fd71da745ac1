#include "flashtape/train/reward.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>

#include <array>
#include <memory>

#include "flashtape/core/files/json.h"

namespace ft {
namespace {

using namespace detail;

std::string_view without_outer_space(std::string_view text) {
  constexpr const char* kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(kSpace)));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

double exact_reward(const Answer& answer) {
  require(answer.reference.has_value(),
          "the reward 'exact' needs a reference, and the row has no reply of its own");
  return answer.matches_reference() ? 1 : 0;
}

double json_reward(const Answer& answer) try {
  return parse_json(answer.text, kMostOrderedDepth).is_structured() ? 1 : 0;
} catch (const std::exception&) {
  return 0;
}

std::string regex_error(int code) {
  std::array<char, 256> text{};
  pcre2_get_error_message(code, reinterpret_cast<PCRE2_UCHAR*>(text.data()), text.size());
  return text.data();
}

Reward regex_reward(const std::string& pattern) {
  int error = 0;
  size_t offset = 0;
  const std::shared_ptr<pcre2_code> code(
      pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(),
                    PCRE2_UTF | PCRE2_UCP | PCRE2_MATCH_INVALID_UTF, &error, &offset, nullptr),
      pcre2_code_free);
  if (!code) fail("the pattern is wrong at its byte ", offset, ": ", regex_error(error));
  return [code](const Answer& answer) {
    const std::shared_ptr<pcre2_match_data> match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    const int status = pcre2_match(code.get(), reinterpret_cast<PCRE2_SPTR>(answer.text.data()),
                                   answer.text.size(), 0, 0, match.get(), nullptr);
    if (status < PCRE2_ERROR_NOMATCH) fail("the pattern could not be matched: ", regex_error(status));
    return status >= 0 ? 1.0 : 0.0;
  };
}

}  // namespace

bool Answer::matches_reference() const {
  return reference && without_outer_space(text) == without_outer_space(*reference);
}

Reward make_reward(const std::string& name, double timeout) {
  if (name == "exact") return exact_reward;
  if (name == "json") return json_reward;
  const std::string kind = name.substr(0, name.find(':') + 1), rest = name.substr(kind.size());
  require((kind == "regex:" || kind == "command:") && !without_outer_space(rest).empty(),
          "expected exact, json, regex:PATTERN or command:PROGRAM, got ", excerpt(name));
  return kind == "regex:" ? regex_reward(rest) : program_reward(rest, timeout);
}

}  // namespace ft
