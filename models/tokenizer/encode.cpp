// From text to ids: added tokens are cut out, the rest is normalised and cut into words, and BPE merges each
// word.
#include <deque>
#include <exception>
#include <iomanip>

#include "flashtape/core/files/utf8.h"
#include "flashtape/core/kernel.h"
#include "flashtape/models/tokenizer/model.h"

namespace ft {
namespace {

using namespace detail;
using Model = Tokenizer::Model;

// Text between added tokens, and then the token that ended it, if one did.
struct Span {
  std::string_view text;
  std::optional<int32_t> token{};
  bool is_first = false;  // of its document
};

enum class Specials : bool { stay_text, count };

// Cuts out one kind of added token: the leftmost, and of those the longest.
std::vector<Span> cut_out(const Model& model, const Model::AddedTokens& tokens, Specials specials,
                          const std::vector<Span>& spans) {
  std::vector<Span> result;
  for (Span span : spans) {
    for (size_t at = 0; at < span.text.size();) {
      const auto& candidates = tokens[static_cast<unsigned char>(span.text[at])];
      const auto found = std::ranges::find_if(candidates, [&](const Model::AddedToken& token) {
        return span.text.substr(at).starts_with(token.text) &&
               (specials == Specials::count || model.kinds[token.id] != Model::Kind::special);
      });
      if (found == candidates.end()) {
        ++at;
        continue;
      }
      result.push_back({span.text.substr(0, at), found->id, std::exchange(span.is_first, false)});
      span.text.remove_prefix(std::exchange(at, 0) + found->text.size());
    }
    result.push_back(span);
  }
  return result;
}

std::string with_metaspace(const Model& model, const Span& span) {
  std::string text = replace_all(span.text, " ", kSpaceMark);
  const bool wants_prefix =
      model.prefix == Model::Prefix::always || (model.prefix == Model::Prefix::first && span.is_first);
  if (wants_prefix && !text.empty() && !text.starts_with(kSpaceMark)) text.insert(0, kSpaceMark);
  return text;
}

// Whether a word surely starts at this byte, which is not the text's first.
bool starts_word(const Model& model, std::string_view text, size_t at) {
  const bool is_plain =
      model.bpe.merges().empty() && model.whole_words.empty() && model.prefix == Model::Prefix::never;
  if (is_plain) return (text[at] & 0xC0) != 0x80;  // Each character is encoded alone.
  if (!model.byte_level)
    return text.substr(at).starts_with(kSpaceMark) &&
           !model.joins_mark[static_cast<unsigned char>(text[at - 1])];
  // No word runs from a visible sign into a space, and none of GPT-2's into a line end.
  const bool cuts_at_line_ends =
      model.words == WordFinder::Pattern::gpt2 && model.prefix == Model::Prefix::never;
  if (!model.words || !(text[at] == ' ' || (text[at] == '\n' && cuts_at_line_ends))) return false;
  size_t start = at - 1;
  while ((text[start] & 0xC0) == 0x80) --start;
  const char32_t before = decode_utf8(text.substr(start)).code;  // all white space is under U+3001
  return (' ' < before && before <= '~') || before > 0x3000;
}

// Cuts spans into jobs for the threads.
std::vector<std::vector<Span>> make_jobs(const Model& model, const std::vector<Span>& spans) {
  constexpr size_t kJobBytes = 1 << 16;
  std::vector<std::vector<Span>> jobs(1);
  size_t bytes = 0;
  const auto add = [&](const Span& span) {
    if (bytes >= kJobBytes) jobs.emplace_back(), bytes = 0;
    jobs.back().push_back(span);
    bytes += span.text.size() + 1;
  };
  for (Span span : spans) {
    for (size_t at = kJobBytes; at < span.text.size(); ++at) {
      if (!starts_word(model, span.text, at)) continue;
      add({span.text.substr(0, at)});
      span.text.remove_prefix(std::exchange(at, kJobBytes));
    }
    add(span);
  }
  return jobs;
}

class Encoder {
 public:
  explicit Encoder(const Model& model) : model_(model) {}

  void add(const Span& span) {
    if (!model_.byte_level) {
      add_characters(span.text);
    } else if (model_.digits) {
      digits_.for_each(span.text, [&](std::string_view part) { add_words(part); });
    } else if (!span.text.empty()) {
      add_words(span.text);
    }
    if (span.token) ids.push_back(*span.token);
  }

  std::vector<int32_t> ids;
  size_t dropped = 0;
  std::exception_ptr error;

 private:
  void add_characters(std::string_view text) {
    for_each_character(text, [&](char32_t code, std::string_view character) {
      if (!word_.empty() && starts_word(model_, text, character.data() - text.data())) finish_word();
      const auto found = model_.characters.find(code);
      if (found != model_.characters.end()) return word_.push_back(found->second);
      if (push_bytes(character) == 0) return;
      fail("the character '", code < 0x20 ? " " : character, "' (U+", std::hex, std::uppercase,
           std::setfill('0'), std::setw(4), static_cast<uint32_t>(code),
           ") is not in the vocabulary: the training text never had it. Only a model that was trained with "
           "the byte or bpe tokenizer takes any text");
    });
    finish_word();
  }

  void add_words(std::string_view text) {
    if (model_.prefix == Model::Prefix::always && text[0] != ' ')
      return add_words(std::string(1, ' ').append(text));
    if (!model_.words) return add_word(text);
    words_.for_each(text, [&](std::string_view word) { add_word(word); });
  }

  void add_word(std::string_view word) {
    if (!model_.whole_words.empty()) {
      const auto found = model_.whole_words.find(std::string(word));
      if (found != model_.whole_words.end()) return ids.push_back(found->second);
    }
    dropped += push_bytes(word);
    finish_word();
  }

  // Adds the bytes' tokens to the word, and returns how many have none.
  size_t push_bytes(std::string_view bytes) {
    size_t missing = 0;
    for (const char byte : bytes) {
      const int32_t id = model_.byte_ids[static_cast<unsigned char>(byte)];
      id == Bpe::kNone ? void(++missing) : word_.push_back(id);
    }
    return missing;
  }

  void finish_word() {
    model_.bpe.encode(word_, scratch_, ids);
    word_.clear();
  }

  const Model& model_;
  WordFinder words_{model_.words.value_or(WordFinder::Pattern::gpt2)},
      digits_{model_.digits.value_or(WordFinder::Pattern::digit)};
  std::vector<int32_t> word_;  // before merging
  Bpe::Scratch scratch_;
};

std::vector<int32_t> encode_in_parallel(const Model& model, const std::vector<Span>& spans,
                                        int64_t* dropped) {
  const std::vector<std::vector<Span>> jobs = make_jobs(model, spans);
  const int64_t threads = std::min<int64_t>(thread_count(), std::ssize(jobs));
  std::vector<Encoder> encoders;
  encoders.reserve(threads);
  while (std::ssize(encoders) < threads) encoders.emplace_back(model);
  parallel_for(threads, 1 << 16, [&](int64_t begin, int64_t end) {
    try {
      for (size_t job = jobs.size() * begin / threads; job < jobs.size() * end / threads; ++job) {
        for (const Span& span : jobs[job]) encoders[begin].add(span);
      }
    } catch (...) {
      encoders[begin].error = std::current_exception();
    }
  });
  std::vector<int32_t> ids;
  for (Encoder& encoder : encoders) {
    if (encoder.error) std::rethrow_exception(encoder.error);
    if (dropped != nullptr) *dropped += static_cast<int64_t>(encoder.dropped);
    if (ids.empty()) ids.swap(encoder.ids);
    ids.insert(ids.end(), encoder.ids.begin(), encoder.ids.end());
  }
  return ids;
}

std::vector<int32_t> encode_spans(const Model& model, std::vector<Span> spans, Specials specials,
                                  int64_t* dropped) {
  if (!model.byte_level || model.words || model.digits || model.nfc) {
    for (const Span& span : spans) require_utf8(span.text);
  }
  std::deque<std::string> rewritten;  // owns the spans' texts once a stage has changed them
  spans = cut_out(model, model.added_before_normalizer, specials, spans);
  if (model.has_normalizer()) {
    for (Span& span : spans) span.text = rewritten.emplace_back(model.normalized(span.text));
  }
  spans = cut_out(model, model.added_after_normalizer, specials, spans);
  if (model.metaspace) {
    for (Span& span : spans) span.text = rewritten.emplace_back(with_metaspace(model, span));
  }
  return encode_in_parallel(model, spans, dropped);
}

}  // namespace

std::vector<int32_t> Tokenizer::encode(std::string_view text, int64_t* dropped) const {
  return encode_spans(*model_, {{"", start_token()}, {text, std::nullopt, true}}, Specials::count, dropped);
}

std::vector<int32_t> Tokenizer::encode_documents(const std::vector<std::string_view>& documents,
                                                 int64_t* dropped) const {
  std::vector<Span> spans;
  for (const std::string_view document : documents) {
    if (start_token() && !document.empty()) spans.push_back({"", start_token()});
    spans.push_back({document, end_of_text(), true});
  }
  if (!spans.empty()) spans.back().token.reset();
  return encode_spans(*model_, spans, Specials::count, dropped);
}

std::vector<int32_t> Tokenizer::encode_parts(const std::vector<Part>& parts) const {
  std::deque<std::string> texts(1);  // between the special tokens, each of which may gather several parts
  std::vector<Span> spans;
  for (const Part& part : parts) {
    std::vector<Span> pieces{{part.text}};
    if (part.is_markup) pieces = cut_out(*model_, model_->special, Specials::count, pieces);
    for (const Span& piece : pieces) {
      texts.back() += piece.text;
      if (!piece.token) continue;
      spans.push_back({texts.back(), piece.token, spans.empty()});
      texts.emplace_back();
    }
  }
  spans.push_back({texts.back(), std::nullopt, spans.empty()});
  return encode_spans(*model_, spans, Specials::stay_text, nullptr);
}

}  // namespace ft
