// From text to ids: added tokens are cut out, the rest is normalised and cut into words, and BPE merges each
// word.
#include <utf8proc.h>

#include <atomic>
#include <iomanip>
#include <list>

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

// The character that a text starts with, or ends with. An empty text gives 0.
Decoded at_edge(std::string_view text, bool at_end) {
  if (text.empty()) return {Decoded::invalid, 0, 0};
  size_t start = at_end ? text.size() - 1 : 0;
  while (start > 0 && (text[start] & 0xC0) == 0x80) --start;
  return decode_utf8(text.substr(start));
}

std::string_view without_spaces(std::string_view text, bool at_end) {
  for (;;) {
    const auto [status, code, bytes] = at_edge(text, at_end);
    if ((code < '\t' || code > '\r') && code != 0x85 &&
        *utf8proc_category_string(static_cast<int32_t>(code)) != 'Z')
      return text;
    at_end ? text.remove_suffix(bytes) : text.remove_prefix(bytes);
  }
}

bool has_letter_at_edge(std::string_view text, bool at_end) {
  const std::string_view category =
      utf8proc_category_string(static_cast<int32_t>(at_edge(text, at_end).code));
  return category[0] == 'L' || category[0] == 'M' || category == "Nd" || category == "Nl" || category == "Pc";
}

// Cuts out those of the tokens for which counts(id, its text in the span) holds: the leftmost, and of those
// the longest.
template <class Counts>
std::vector<Span> cut_out(const Model::AddedTokens& tokens, Span span, const Counts& counts) {
  std::vector<Span> result;
  const std::string_view text = span.text;
  size_t done = 0;
  for (size_t at = 0; (at = tokens.next_start(text, at)) < text.size(); ++at) {
    for (const Model::AddedToken& token : tokens.starting_with(text[at])) {
      const std::string_view found = text.substr(at, token.text.size());
      if (found != token.text || !counts(token.id, found)) continue;
      const std::string_view before = text.substr(done, at - done), after = text.substr(at + found.size());
      if (!token.single_word ||
          !(has_letter_at_edge(text.substr(0, at), true) || has_letter_at_edge(after, false))) {
        result.push_back({token.lstrip ? without_spaces(before, true) : before, token.id,
                          std::exchange(span.is_first, false)});
        done = text.size() - (token.rstrip ? without_spaces(after, false) : after).size();
      }
      at = std::max(done, at + found.size()) - 1;
      break;
    }
  }
  result.push_back({text.substr(done), span.token, span.is_first});
  return result;
}

// Spans as the BPE gets them.
struct Normalized {
  template <class Counts>
  void add(const Model& model, Span whole, const Counts& counts) {
    if (model.has_normalizer()) whole.text = rewritten.emplace_back(model.normalized(whole.text));
    for (Span& span : cut_out(model.added_after_normalizer, whole, counts)) {
      if (model.metaspace) {
        std::string& text = rewritten.emplace_back(replace_all(span.text, " ", kSpaceMark));
        const bool wants_prefix =
            model.prefix == Model::Prefix::always || (model.prefix == Model::Prefix::first && span.is_first);
        if (wants_prefix && !text.empty() && !text.starts_with(kSpaceMark)) text.insert(0, kSpaceMark);
        span.text = text;
      }
      spans.push_back(span);
    }
  }

  std::vector<Span> spans;
  std::list<std::string> rewritten;  // owns the spans' texts once a stage has changed them
};

// Whether a word surely starts at this byte, which is not the text's first.
bool starts_word(const Model& model, std::string_view text, size_t at) {
  const bool is_plain =
      model.bpe.merges().empty() && model.whole_words.empty() && model.prefix == Model::Prefix::never;
  if (is_plain) return (text[at] & 0xC0) != 0x80;  // Each character is encoded alone.
  if (!model.byte_level)
    return text.substr(at).starts_with(kSpaceMark) &&
           !model.joins_mark[static_cast<unsigned char>(text[at - 1])];
  return model.words &&
         follows_a_word(text, at,
                        model.words == WordFinder::Pattern::gpt2 && model.prefix == Model::Prefix::never);
}

// Each thread keeps one, which remembers the tokens of the short words that it has met.
class Encoder {
 public:
  static Encoder& of_this_thread(const Model& model) {
    thread_local std::optional<Encoder> encoder;
    if (!encoder || encoder->serial_ != model.serial) encoder.emplace(model);
    return *encoder;
  }

  explicit Encoder(const Model& model) : model_(model), serial_(model.serial) {}

  // Appends the spans' ids, and returns how many bytes have no token.
  size_t encode(const std::vector<Span>& spans, std::vector<int32_t>& ids) {
    ids_ = &ids;
    dropped_ = 0;
    for (const Span& span : spans) {
      if (!model_.byte_level) {
        add_marked_words(span.text);
      } else if (model_.digits) {
        digits_.for_each(span.text, [&](std::string_view part) { add_words(part); });
      } else if (!span.text.empty()) {
        add_words(span.text);
      }
      if (span.token) ids.push_back(*span.token);
    }
    return dropped_;
  }

 private:
  struct alignas(32) Known {
    ShortWord word;
    std::array<int32_t, 4> ids;  // filled up with Bpe::kNone
  };
  static constexpr size_t kMostKnown = 1 << 17;

  // Adds the words that for_each_word(a function) gives, which lie in `text`.
  template <class ForEachWord>
  void add(std::string_view text, const ForEachWord& for_each_word) {
    WordQueue queue([this](const ShortWord& word, uint64_t hash) {
      const Known& known = place_of(hash);
      if (!(known.word == word)) return merge_and_remember(word);
      for (size_t i = 0; i < known.ids.size() && known.ids[i] != Bpe::kNone; ++i)
        ids_->push_back(known.ids[i]);
    });
    for_each_word([&](std::string_view word) {
      if (word.size() > ShortWord::kMostBytes) return queue.finish(), merge(word);
      const ShortWord key(word, text.data() + text.size());
      const uint64_t hash = key.hash();
      queue.push(key, hash, &place_of(hash));
    });
    queue.finish();
  }

  void add_marked_words(std::string_view text) {
    add(text, [&](const auto& add_word) {
      for (size_t at = 0, end = 1; at < text.size(); ++end) {
        if (end < text.size() && !starts_word(model_, text, end)) continue;
        add_word(text.substr(at, end - at));
        at = end;
      }
    });
  }

  void add_words(std::string_view text) {
    if (model_.prefix == Model::Prefix::always && text[0] != ' ')
      return add_words(std::string(1, ' ').append(text));
    model_.words ? add(text, [&](const auto& add_word) { words_.for_each(text, add_word); }) : merge(text);
  }

  Known& place_of(uint64_t hash) { return known_[hash >> 40 & (known_.size() - 1)]; }

  // The table starts small, for short texts, and grows with the misses.
  void merge_and_remember(const ShortWord& word) {
    const size_t first = ids_->size(), dropped = dropped_;
    merge(word.text());
    if (ids_->size() - first > Known().ids.size() || dropped_ != dropped) return;
    if (++misses_ > known_.size() && known_.size() < kMostKnown)
      known_ = std::vector<Known>(8 * known_.size());
    Known& known = place_of(word.hash());
    known.word = word;
    known.ids.fill(Bpe::kNone);
    std::ranges::copy(std::span(*ids_).subspan(first), known.ids.begin());
  }

  void merge(std::string_view word) {
    if (!model_.whole_words.empty()) {
      const auto found = model_.whole_words.find(std::string(word));
      if (found != model_.whole_words.end()) return ids_->push_back(found->second);
    }
    symbols_.clear();
    model_.byte_level ? void(dropped_ += push_bytes(word)) : push_characters(word);
    model_.bpe.encode(symbols_, scratch_, *ids_);
  }

  void push_characters(std::string_view word) {
    for_each_character(word, [&](char32_t code, std::string_view character) {
      const auto found = model_.characters.find(code);
      if (found != model_.characters.end()) return symbols_.push_back(found->second);
      if (push_bytes(character) == 0) return;
      fail("the character '", code < 0x20 ? " " : character, "' (U+", std::hex, std::uppercase,
           std::setfill('0'), std::setw(4), static_cast<uint32_t>(code),
           ") is not in the vocabulary: the training text never had it. Only a model that was trained with "
           "the byte or bpe tokenizer takes any text");
    });
  }

  // Returns how many of the bytes have no token.
  size_t push_bytes(std::string_view bytes) {
    size_t missing = 0;
    for (const char byte : bytes) {
      const int32_t id = model_.byte_ids[static_cast<unsigned char>(byte)];
      id == Bpe::kNone ? void(++missing) : symbols_.push_back(id);
    }
    return missing;
  }

  const Model& model_;
  uint64_t serial_;
  WordFinder words_{model_.words.value_or(WordFinder::Pattern::gpt2)},
      digits_{model_.digits.value_or(WordFinder::Pattern::digit)};
  std::vector<Known> known_ = std::vector<Known>(kMostKnown >> 9);  // A new word evicts the one in its place.
  size_t misses_ = 0, dropped_ = 0;
  std::vector<int32_t>* ids_ = nullptr;
  std::vector<int32_t> symbols_;  // of a word, before merging
  Bpe::Scratch scratch_;
};

// The stages before the BPE take whole documents, and the BPE any stretch of words.
std::vector<int32_t> encode_spans(const Model& model, const std::vector<Span>& documents, int64_t* dropped) {
  const auto always = [](int32_t, std::string_view) { return true; };
  const auto groups = cut_into_jobs(documents);
  std::vector<Normalized> normalized(groups.size());
  parallel_tasks(std::ssize(groups), [&](int64_t group, int /*thread*/) {
    for (const Span& document : groups[group]) {
      if (!model.byte_level || model.words || model.digits || model.nfc) require_utf8(document.text);
      for (const Span& span : cut_out(model.added_before_normalizer, document, always))
        normalized[group].add(model, span, always);
    }
  });
  std::vector<Span> spans;
  for (const Normalized& group : normalized)
    spans.insert(spans.end(), group.spans.begin(), group.spans.end());

  const auto jobs =
      cut_into_jobs(spans, [&](std::string_view text, size_t at) { return starts_word(model, text, at); });
  std::vector<std::vector<int32_t>> of_jobs(jobs.size());
  std::atomic<size_t> missing = 0, total = 0;
  parallel_tasks(std::ssize(jobs), [&](int64_t job, int /*thread*/) {
    std::vector<int32_t> ids;
    missing += Encoder::of_this_thread(model).encode(jobs[job], ids);
    total += ids.size();
    of_jobs[job] = std::move(ids);
  });
  if (dropped != nullptr) *dropped += static_cast<int64_t>(missing);
  std::vector<int32_t> ids;
  ids.reserve(total);
  for (std::vector<int32_t>& own : of_jobs)
    ids.insert(ids.end(), own.begin(), own.end()), own = std::vector<int32_t>();
  return ids;
}

// Encodes a text in parts, stretch by stretch between its added tokens.
struct PartEncoder {
  bool is_control(int32_t id) const {
    return model.kinds[id] == Model::Kind::special || std::ranges::count(more_controls, id) > 0;
  }
  size_t offset_of(std::string_view piece) const { return piece.data() - text.data(); }

  // The parts that overlap a piece of the text that is not empty.
  std::span<const TextPart> parts_of(std::string_view piece) const {
    const auto part_at = [&](size_t byte) {
      return std::ranges::upper_bound(parts, byte, {}, &TextPart::end);
    };
    return {part_at(offset_of(piece)), part_at(offset_of(piece) + piece.size() - 1) + 1};
  }

  std::vector<int32_t> ids_of(std::string_view stretch, bool is_first) const {
    Normalized normalized;
    normalized.add(model, {stretch, std::nullopt, is_first},
                   [&](int32_t id, std::string_view) { return !is_control(id); });
    std::vector<int32_t> ids;
    ids.reserve(stretch.size() / 2);
    Encoder::of_this_thread(model).encode(normalized.spans, ids);
    return ids;
  }

  std::string bytes_of(const std::vector<int32_t>& ids) const {
    std::string bytes;
    for (const int32_t id : ids) bytes += model.pieces[id];
    return bytes;
  }

  // A stretch's tokens nearly always spell it, perhaps after a space. If not, a place among their bytes is
  // found by encoding the text up to it.
  void add_stretch(const Span& span, TokenExample& example) const {
    const std::vector<int32_t> ids = ids_of(span.text, span.is_first);
    const size_t first = example.ids.size();
    for (const int32_t id : ids) example.append(id, false);
    const std::span<const TextPart> own = parts_of(span.text);
    if (std::ranges::none_of(own, &TextPart::is_scored)) return;
    const std::string spelled = bytes_of(ids);
    const bool is_verbatim = spelled.ends_with(span.text);
    size_t begin = 0, token = 0, token_begin = 0;  // among the spelled bytes
    for (const TextPart& part : own) {
      const std::string_view so_far = span.text.substr(0, part.end - offset_of(span.text));
      const size_t rest = span.text.size() - so_far.size();
      const size_t end =
          is_verbatim || rest == 0 ? spelled.size() - rest : bytes_of(ids_of(so_far, span.is_first)).size();
      for (; token < ids.size() && token_begin < end; token_begin += model.pieces[ids[token++]].size()) {
        if (part.is_scored && begin < end && first + token > 0) example.is_scored[first + token] = true;
        if (token_begin + model.pieces[ids[token]].size() > end) break;  // It reaches into the next part.
      }
      if (seam == Seam::changed_tokens && rest > 0 && !part.is_scored && (&part)[1].is_scored) {
        const size_t same = std::ranges::mismatch(ids, ids_of(so_far, span.is_first)).in1 - ids.begin();
        for (size_t i = same; i < token; ++i) example.is_scored[first + i] = first + i > 0;
      }
      begin = end;
    }
  }

  TokenExample run() const {
    TokenExample example;
    std::vector<std::string_view> spellings;  // of the tokens that were cut out
    const auto counts = [&](int32_t id, std::string_view found) {
      if (is_control(id) && !std::ranges::all_of(parts_of(found), &TextPart::is_markup)) return false;
      return spellings.push_back(found), true;
    };
    size_t next = 0;
    for (const Span& span : cut_out(model.added_to_markup, {text, std::nullopt, true}, counts)) {
      if (!span.text.empty()) add_stretch(span, example);
      if (!span.token) continue;
      while (offset_of(spellings[next]) < offset_of(span.text) + span.text.size()) ++next;  // within a word
      example.append(*span.token, std::ranges::any_of(parts_of(spellings[next++]), &TextPart::is_scored));
    }
    return example;
  }

  const Model& model;
  std::string_view text;
  const std::vector<TextPart>& parts;
  const std::vector<int32_t>& more_controls;
  Seam seam;
};

}  // namespace

std::vector<int32_t> Tokenizer::encode(std::string_view text, int64_t* dropped) const {
  return encode_spans(*model_, {{"", start_token()}, {text, std::nullopt, true}}, dropped);
}

std::vector<int32_t> Tokenizer::encode_documents(const std::vector<std::string_view>& documents,
                                                 int64_t* dropped) const {
  const std::optional<int32_t> appended = model_->appended_token;
  std::vector<Span> spans;
  for (const std::string_view document : documents) {
    if (start_token() && !document.empty()) spans.push_back({"", start_token()});
    if (!appended || !document.empty())
      spans.push_back({document, appended ? appended : end_of_text(), true});
  }
  if (!spans.empty() && !appended) spans.back().token.reset();
  return encode_spans(*model_, spans, dropped);
}

TokenExample detail::encode_parts(const Tokenizer& tokenizer, std::string_view text,
                                  const std::vector<TextPart>& parts,
                                  const std::vector<int32_t>& more_controls, Seam seam) {
  require((parts.empty() ? 0 : parts.back().end) == text.size(), "the parts are not those of the text");
  require_utf8(text);
  return PartEncoder{tokenizer.model(), text, parts, more_controls, seam}.run();
}

}  // namespace ft
