// Cuts text into the words that BPE works within.
#pragma once

#include <memory>
#include <optional>
#include <string_view>

struct pcre2_real_match_data_8;

namespace ft::detail {

// Finds the matches of one of the patterns below, in valid UTF-8. Each thread needs its own.
class WordFinder {
 public:
  enum class Pattern {
    gpt2,    // a contraction; or letters, digits or other signs, after one space at most; or white space
    digit,   // one digit, or all up to the next
    digits,  // a run of digits, or all up to the next
    llama3,  // like GPT-2's, but any one sign may precede letters, line ends stay with signs, and digits go
             // in threes
    qwen2,   // the same, with one digit at a time
    newer_marks,  // one combining mark that came after Unicode 9, or all up to the next
  };

  // The pattern that a tokenizer.json writes as this regular expression, if it is one of the above.
  static std::optional<Pattern> recognise(std::string_view expression);

  explicit WordFinder(Pattern pattern);

  // Calls f(word) for each. Together they are the whole text.
  template <class F>
  void for_each(std::string_view text, const F& f) {
    for (size_t at = 0, end = 0; at < text.size(); at = end) {
      end = end_of_word(text, at);
      f(text.substr(at, end - at));
    }
  }

 private:
  size_t end_of_word(std::string_view text, size_t at);

  Pattern pattern_;
  std::shared_ptr<pcre2_real_match_data_8> match_;
};

}  // namespace ft::detail
