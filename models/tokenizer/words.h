// Cuts text into the words that BPE works within.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

struct pcre2_real_code_8;
struct pcre2_real_match_data_8;

namespace ft::detail {

// Finds the matches of one of the patterns below, in valid UTF-8. Each thread needs its own.
class WordFinder {
 public:
  enum class Pattern {
    gpt2,    // a contraction; or letters, digits or other signs, after one space at most; or white space
    llama3,  // like GPT-2's, but any one sign may precede letters, line ends stay with signs, and digits go
             // in threes
    qwen2,   // the same, with one digit at a time
    digit,   // one digit, or all up to the next
    digits,  // a run of digits, or all up to the next
    newer_marks,  // one combining mark that came after Unicode 9, or all up to the next
  };

  // The pattern that a tokenizer.json writes as this regular expression, if it is one of the above.
  static std::optional<Pattern> recognise(std::string_view expression);

  explicit WordFinder(Pattern pattern);

  // Calls f(word) for each. Together they are the whole text.
  template <class F>
  void for_each(std::string_view text, const F& f) {
    for (size_t at = 0, end = 0; at < text.size(); at = end) {
      end = pattern_ <= Pattern::qwen2 ? end_of_plain_word(text, at) : 0;
      if (end == 0) end = end_of_word(text, at);
      f(text.substr(at, end - at));
    }
  }

 private:
  // Most words are ASCII letters after at most one space, for which the first three patterns agree. For any
  // other word, this returns 0.
  static size_t end_of_plain_word(std::string_view text, size_t at) {
    const size_t first = at + (text[at] == ' ' ? 1 : 0);
    size_t end = first;
    // Eight bytes at a time: adding 0x80 - c sets the top bit of those that are at least c.
    constexpr uint64_t kEach = 0x0101010101010101;
    for (uint64_t eight = 0; end + 8 <= text.size(); end += 8) {
      std::memcpy(&eight, &text[end], 8);
      const uint64_t lower = (eight | 0x20 * kEach) & 0x7F * kEach;
      const uint64_t others =
          (eight | ~(lower + (0x80 - 'a') * kEach) | (lower + (0x7F - 'z') * kEach)) & 0x80 * kEach;
      if (others == 0) continue;
      end += std::countr_zero(others) / 8;
      return end > first && (text[end] & 0x80) == 0 ? end : 0;
    }
    while (end < text.size() && static_cast<unsigned char>((text[end] | 0x20) - 'a') < 26) ++end;
    return end > first && (end == text.size() || (text[end] & 0x80) == 0) ? end : 0;
  }
  size_t end_of_word(std::string_view text, size_t at);

  Pattern pattern_;
  const pcre2_real_code_8* code_;
  bool is_compiled_ = false;  // to machine code
  std::shared_ptr<pcre2_real_match_data_8> match_;
};

// Whether a word of GPT-2's pattern surely starts at this byte, which is not the text's first: no word runs
// from a visible sign into a space or a line end. The same holds for the spaces of the other two patterns of
// words.
bool follows_a_word(std::string_view text, size_t at, bool also_at_line_ends);

// Groups spans, each with a `text`, into jobs for threads. A long one is cut where can_cut(text, byte)
// allows, and its last piece keeps its other members.
template <class Span>
std::vector<std::vector<Span>> cut_into_jobs(
    const std::vector<Span>& spans, const std::function<bool(std::string_view, size_t)>& can_cut = {}) {
  constexpr size_t kJobBytes = 1 << 16;
  std::vector<std::vector<Span>> jobs(1);
  size_t bytes = 0;
  const auto add = [&](const Span& span) {
    if (bytes >= kJobBytes) jobs.emplace_back(), bytes = 0;
    jobs.back().push_back(span);
    bytes += span.text.size() + 1;
  };
  for (Span span : spans) {
    for (size_t at = kJobBytes; can_cut && at < span.text.size(); ++at) {
      if (!can_cut(span.text, at)) continue;
      add({span.text.substr(0, at)});
      span.text.remove_prefix(std::exchange(at, kJobBytes));
    }
    add(span);
  }
  return jobs;
}

}  // namespace ft::detail
