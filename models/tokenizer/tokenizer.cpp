#include "flashtape/models/tokenizer/tokenizer.h"

#include <exception>
#include <iomanip>

#include "flashtape/core/files/files.h"
#include "flashtape/core/files/json.h"
#include "flashtape/core/files/utf8.h"
#include "flashtape/core/kernel.h"
#include "flashtape/models/tokenizer/model.h"

namespace ft {
namespace {

using namespace detail;
using Model = Tokenizer::Model;

constexpr const char* kReplacement = "\uFFFD";

// Text between added tokens, and then the token that ended it, if one did.
struct Span {
  std::string_view text;
  std::optional<int32_t> token;
};

// Cuts out one kind of added token: the leftmost, and of those the longest.
std::vector<Span> cut_out(const Model& model, const Model::AddedTokens& tokens,
                          const std::vector<Span>& spans) {
  std::vector<Span> result;
  for (auto [text, last] : spans) {
    for (size_t at = 0; at < text.size();) {
      const std::vector<int32_t>& candidates = tokens[static_cast<unsigned char>(text[at])];
      const auto found = std::ranges::find_if(candidates, [rest = text.substr(at), &model](int32_t id) {
        return rest.starts_with(model.pieces[id]);
      });
      if (found == candidates.end()) {
        ++at;
        continue;
      }
      result.push_back({text.substr(0, at), *found});
      text.remove_prefix(std::exchange(at, 0) + model.pieces[*found].size());
    }
    result.push_back({text, last});
  }
  return result;
}

// Cuts spans into jobs for the threads. No word of GPT-2's runs from a visible sign into a space or a line
// end.
std::vector<std::vector<Span>> make_jobs(const Model& model, const std::vector<Span>& spans) {
  constexpr size_t kJobBytes = 1 << 16;
  std::vector<std::vector<Span>> jobs(1);
  size_t bytes = 0;
  const auto add = [&](const Span& span) {
    if (bytes >= kJobBytes) jobs.emplace_back(), bytes = 0;
    jobs.back().push_back(span);
    bytes += span.text.size() + 1;
  };
  for (auto [text, token] : spans) {
    for (size_t at = kJobBytes; model.split_words && at < text.size(); ++at) {
      if (text[at] != ' ' && (text[at] != '\n' || model.prefix_space)) continue;
      size_t start = at - 1;
      while ((text[start] & 0xC0) == 0x80) --start;
      const char32_t before = decode_utf8(text.substr(start)).code;  // all white space is under U+3001
      if ((before <= ' ' || before > '~') && before <= 0x3000) continue;
      add({text.substr(0, at), std::nullopt});
      text.remove_prefix(std::exchange(at, kJobBytes));
    }
    add({text, token});
  }
  return jobs;
}

class Encoder {
 public:
  explicit Encoder(const Model& model) : model_(model) {}

  void add(const Span& span) {
    if (!model_.byte_level) {
      for_each_character(span.text,
                         [&](char32_t code, std::string_view bytes) { add_character(code, bytes); });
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
  void add_character(char32_t code, std::string_view character) {
    const auto found = model_.characters.find(code);
    if (found == model_.characters.end()) {
      fail("the character '", code < 0x20 ? " " : character, "' (U+", std::hex, std::uppercase,
           std::setfill('0'), std::setw(4), static_cast<uint32_t>(code),
           ") is not in the vocabulary: the training text never had it. Only a model that was trained with "
           "the byte or bpe tokenizer takes any text");
    }
    ids.push_back(found->second);
  }

  void add_words(std::string_view text) {
    if (model_.prefix_space && text[0] != ' ') return add_words(std::string(1, ' ').append(text));
    if (!model_.split_words) return add_word(text);
    words_.for_each(text, [&](std::string_view word) { add_word(word); });
  }

  void add_word(std::string_view word) {
    if (!model_.whole_words.empty()) {
      const auto found = model_.whole_words.find(std::string(word));
      if (found != model_.whole_words.end()) return ids.push_back(found->second);
    }
    dropped += model_.bpe.encode(word, scratch_, ids);
  }

  const Model& model_;
  WordFinder words_{WordFinder::Pattern::gpt2}, digits_{model_.digits.value_or(WordFinder::Pattern::digit)};
  Bpe::Scratch scratch_;
};

void require_utf8(std::string_view text) {
  for_each_character(text, [](char32_t, std::string_view) {});
}

}  // namespace

Tokenizer Tokenizer::bytes(bool end_of_text) {
  std::vector<std::string> pieces;
  const std::vector<Merge> none = train_bpe("", 0, pieces);
  return from_json(tokenizer_json(TokenizerKind::bytes, pieces, none, end_of_text));
}

Tokenizer Tokenizer::characters(std::string_view text, bool end_of_text) {
  require(!text.empty(), "the text is empty");
  std::vector<bool> present(0x110000);
  for_each_character(text, [&](char32_t code, std::string_view) { present[code] = true; });
  std::vector<std::string> pieces;
  for (char32_t code = 0; code < present.size(); ++code) {
    if (present[code]) append_utf8(pieces.emplace_back(), code);
  }
  return from_json(tokenizer_json(TokenizerKind::characters, pieces, {}, end_of_text));
}

Tokenizer Tokenizer::bpe(std::string_view text, int size) {
  require(257 <= size && size <= 1 << 20, "a BPE vocabulary has from 257 to 2^20 tokens, not ", size);
  require_utf8(text);
  std::vector<std::string> pieces;
  const std::vector<Merge> merges = train_bpe(text, size - 257, pieces);
  return from_json(tokenizer_json(TokenizerKind::bpe, pieces, merges, true));
}

Tokenizer Tokenizer::from_json(std::string json) {
  return explaining("the tokenizer is unusable",
                    [&] { return Tokenizer(std::make_shared<Model>(parse_tokenizer(std::move(json)))); });
}

Tokenizer Tokenizer::load(const Path& path) {
  if (!present(path / "tokenizer.json") && present(path / "vocab.json"))
    return explaining("cannot load the tokenizer in " + path.string(),
                      [&] { return from_json(convert_vocab_and_merges(path)); });
  const Path file = present(path / "tokenizer.json") ? path / "tokenizer.json" : path;
  std::string json = read_small_file(file);
  return explaining("cannot load " + file.string(), [&] { return from_json(std::move(json)); });
}

const std::string& Tokenizer::json() const { return model_->json; }
bool Tokenizer::agrees_with(const Tokenizer& other) const { return model_->pieces == other.model_->pieces; }
int Tokenizer::size() const { return static_cast<int>(model_->pieces.size()); }
std::optional<int32_t> Tokenizer::end_of_text() const { return model_->end_of_text; }

std::vector<int32_t> Tokenizer::encode(std::string_view text, int64_t* dropped) const {
  const Model& model = *model_;
  if (model.split_words || model.digits) require_utf8(text);
  std::vector<Span> spans{{text, std::nullopt}};
  for (const Model::AddedTokens& kind : model.added) spans = cut_out(model, kind, spans);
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

const std::string& Tokenizer::piece(int32_t id) const {
  require(0 <= id && id < size(), "token ", id, " is outside the vocabulary of ", size());
  return model_->pieces[id];
}

std::vector<int> Tokenizer::byte_counts() const {
  std::vector<int> counts(size());
  for (int32_t id = 0; id < size(); ++id)
    counts[id] = id == end_of_text() ? 0 : static_cast<int>(piece(id).size());
  return counts;
}

std::string Tokenizer::decode(const std::vector<int32_t>& ids) const {
  StreamDecoder decoder(*this);
  std::string text;
  for (const int32_t id : ids) text += decoder.add(id);
  return text + decoder.finish();
}

std::string StreamDecoder::add(int32_t id) {
  pending_ += tokenizer_.piece(id);
  std::string text;
  std::string_view rest = pending_;
  while (!rest.empty()) {
    const Decoded next = decode_utf8(rest);
    if (next.status == Decoded::cut_short) break;
    text += next.status == Decoded::ok ? rest.substr(0, next.bytes) : kReplacement;
    rest.remove_prefix(next.bytes);
  }
  pending_.erase(0, pending_.size() - rest.size());
  return text;
}

std::string StreamDecoder::finish() { return std::exchange(pending_, "").empty() ? "" : kReplacement; }

}  // namespace ft
