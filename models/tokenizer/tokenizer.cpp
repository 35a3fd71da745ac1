#include "flashtape/models/tokenizer/tokenizer.h"

#include "flashtape/core/files/utf8.h"
#include "flashtape/core/input/text_reader.h"
#include "flashtape/models/tokenizer/model.h"

namespace ft {

using namespace detail;

constexpr const char* kReplacement = "\uFFFD";

Tokenizer Tokenizer::bytes(bool end_of_text) {
  return from_json(tokenizer_json(TokenizerKind::bytes, pieces_of({}), {}, end_of_text));
}

Tokenizer Tokenizer::characters(std::string_view text, bool end_of_text) {
  TokenizerTrainer trainer;
  trainer.add(text);
  return trainer.characters(end_of_text);
}

Tokenizer Tokenizer::bpe(std::string_view text, int size) {
  TokenizerTrainer trainer;
  trainer.add(text);
  return trainer.bpe(size);
}

TokenizerTrainer::TokenizerTrainer() : words_(std::make_shared<WordCounts>()) {}

void TokenizerTrainer::add(std::string_view text) {
  std::vector<std::string_view> documents;
  for (size_t at = 0; at <= text.size(); at += documents.back().size() + kEndOfText.size())
    documents.push_back(text.substr(at, text.find(kEndOfText, at) - at));
  words_->add(documents);
  bytes_ += std::ssize(text);
  has_end_of_text_ = has_end_of_text_ || documents.size() > 1;
}

Tokenizer TokenizerTrainer::characters(bool end_of_text) const {
  require(bytes_ > 0, "the text is empty");
  std::vector<bool> present(0x110000);
  const auto add = [&](std::string_view word, int64_t /*count*/) {
    for_each_character(word, [&](char32_t code, std::string_view) { present[code] = true; });
  };
  words_->for_each(add);
  if (has_end_of_text_) add(kEndOfText, 1);
  std::vector<std::string> pieces;
  for (char32_t code = 0; code < present.size(); ++code) {
    if (present[code]) append_utf8(pieces.emplace_back(), code);
  }
  return Tokenizer::from_json(tokenizer_json(TokenizerKind::characters, pieces, {}, end_of_text));
}

Tokenizer TokenizerTrainer::bpe(int size) const {
  require(257 <= size && size <= 1 << 20, "a BPE vocabulary has from 257 to 2^20 tokens, not ", size);
  const std::vector<Merge> merges = train_bpe(*words_, size - 257);
  return Tokenizer::from_json(tokenizer_json(TokenizerKind::bpe, pieces_of(merges), merges, true));
}

Tokenizer Tokenizer::from_json(std::string json) {
  return explaining("the tokenizer is unusable",
                    [&] { return Tokenizer(std::make_shared<Model>(parse_tokenizer(std::move(json)))); });
}

Tokenizer Tokenizer::load(const Path& path) {
  if (present(path / "tokenizer.json") || present(path / "vocab.json"))
    return explaining("cannot load the tokenizer in " + path.string(),
                      [&] { return from_json(tokenizer_json_of_folder(path)); });
  std::string json = read_small_file(path);
  return explaining("cannot load " + path.string(), [&] { return from_json(std::move(json)); });
}

Tokenizer Tokenizer::with_special_tokens(const std::vector<std::string>& texts) const {
  Json changed = parse_json(json());
  std::vector<std::string> spellings = model_->spellings;
  for (const std::string& text : texts) {
    if (added_token(text)) continue;
    const int64_t id = std::ranges::find(spellings, text) - spellings.begin();
    if (id == std::ssize(spellings)) spellings.push_back(text);
    changed["added_tokens"].push_back(special_token_json(id, text));
  }
  return from_json(to_text(changed));
}

const std::string& Tokenizer::json() const { return model_->json; }
bool Tokenizer::agrees_with(const Tokenizer& other) const { return model_->pieces == other.model_->pieces; }
int Tokenizer::size() const { return static_cast<int>(model_->pieces.size()); }
std::optional<int32_t> Tokenizer::end_of_text() const { return model_->end_of_text; }
std::optional<int32_t> Tokenizer::start_token() const { return model_->start_token; }
bool Tokenizer::fits(int vocab) const { return model_->size_before_added <= vocab; }
bool Tokenizer::adds_space() const { return model_->prepends_mark || model_->prefix != Model::Prefix::never; }

bool Tokenizer::is_special(int32_t id) const {
  return 0 <= id && id < size() && model_->kinds[id] == Model::Kind::special;
}

std::optional<int32_t> Tokenizer::added_token(std::string_view text) const {
  const auto found = model_->added_ids.find(std::string(text));
  return found == model_->added_ids.end() ? std::nullopt : std::optional(found->second);
}

const std::string& Tokenizer::piece(int32_t id) const {
  require(0 <= id && id < size(), "token ", id, " is outside the vocabulary of ", size());
  return model_->pieces[id];
}

std::vector<int> Tokenizer::byte_counts() const {
  std::vector<int> counts(size());
  for (int32_t id = 0; id < size(); ++id)
    counts[id] = id == end_of_text() || id == start_token() ? 0 : static_cast<int>(piece(id).size());
  return counts;
}

std::string Tokenizer::decode(const std::vector<int32_t>& ids) const {
  StreamDecoder decoder(*this);
  std::string text;
  for (const int32_t id : ids) text += decoder.add(id);
  return text + decoder.finish();
}

StreamDecoder::StreamDecoder(Tokenizer tokenizer, std::vector<std::string> stop_strings)
    : tokenizer_(std::move(tokenizer)), stop_strings_(std::move(stop_strings)) {
  for (const std::string& stop : stop_strings_) require(!stop.empty(), "a stop string is empty");
}

std::string StreamDecoder::add(int32_t id) {
  if (stopped_) return "";
  pending_ += tokenizer_.piece(id);
  held_text_ += take_whole_characters();
  return release_text();
}

std::string StreamDecoder::release_text() {
  size_t end = held_text_.size(), first_stop = std::string::npos;
  for (const std::string& stop : stop_strings_) {
    first_stop = std::min(first_stop, held_text_.find(stop));
    for (size_t at = held_text_.size() - std::min(held_text_.size(), stop.size()); at < end; ++at) {
      if (stop.starts_with(std::string_view(held_text_).substr(at))) end = at;
    }
  }
  stopped_ = first_stop != std::string::npos;
  std::string text = held_text_.substr(0, stopped_ ? first_stop : end);
  held_text_.erase(0, text.size());
  return text;
}

std::string StreamDecoder::take_whole_characters() {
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

std::string StreamDecoder::finish() {
  if (stopped_) return "";
  return std::exchange(held_text_, "") + (std::exchange(pending_, "").empty() ? "" : kReplacement);
}

}  // namespace ft
