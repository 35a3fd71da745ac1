// Reads and writes tokenizer.json. There, a byte-level token spells each byte as one printable character.
#include <atomic>

#include "flashtape/core/files/json.h"
#include "flashtape/core/files/utf8.h"
#include "flashtape/models/tokenizer/model.h"

namespace ft::detail {
namespace {

using Model = Tokenizer::Model;
using Vocabulary = std::unordered_map<std::string, int32_t>;

constexpr int kMostTokens = 1 << 24;

// Printable bytes keep their code point, and the other 68 follow one another from U+0100.
constexpr auto kLetters = [] {
  std::array<char32_t, 256> letters{};
  for (char32_t byte = 0, next = 256; byte < 256; ++byte)
    letters[byte] = (33 <= byte && byte <= 126) || (161 <= byte && byte != 173) ? byte : next++;
  return letters;
}();

// A token with another character, as an added one may have, stands for itself.
std::string bytes_of(const std::string& token) {
  std::string bytes;
  bool spelled = true;
  for_each_character(token, [&](char32_t code, std::string_view) {
    const auto* found =
        code < 256 && kLetters[code] == code ? &kLetters[code] : std::ranges::find(kLetters, code);
    spelled = spelled && found != kLetters.end();
    bytes += static_cast<char>(found - kLetters.begin());
  });
  return spelled ? bytes : token;
}

void refuse_if_set(const Json& object, const char* key) {
  const Json& value = member(object, key);
  require(value.is_null() || value == false || value == 0 ||
              (value.is_string() && value.get<std::string>().empty()),
          key, " is ", excerpt(value), ", which is not supported");
}

// With byte fallback, a character that has no token is written as those of its bytes.
std::string byte_token(int byte) {
  return join("<0x", "0123456789ABCDEF"[byte / 16], "0123456789ABCDEF"[byte % 16], ">");
}

std::string unmarked(const Model& model, const std::string& token) {
  return model.spells_space_as_mark() ? replace_all(token, kSpaceMark, " ") : token;
}

void set_token(Model& model, int32_t id, const std::string& spelling, std::string piece) {
  require(!piece.empty(), "token ", id, " is empty");
  if (id >= std::ssize(model.pieces)) {
    model.pieces.resize(id + 1);
    model.spellings.resize(id + 1);
    model.kinds.resize(id + 1);
  }
  require(model.pieces[id].empty(), "two tokens have the id ", id);
  model.pieces[id] = std::move(piece);
  model.spellings[id] = spelling;
}

Vocabulary read_vocabulary(const Json& json, Model& model) {
  require(json.is_object() && !json.empty() && json.size() <= kMostTokens,
          "expected a vocabulary of 1 to 2^24 tokens");
  Vocabulary ids;
  for (const auto& item : json.items()) {
    const std::string& token = item.key();
    // Some ids may be missing, where added tokens fill the gaps.
    const auto id = static_cast<int32_t>(natural(item.value(), 2 * std::ssize(json) + 1024));
    ids[token] = id;
    set_token(model, id, token, model.byte_level ? bytes_of(token) : unmarked(model, token));
    if (const Decoded first = decode_utf8(token); !model.byte_level && first.bytes == token.size())
      model.characters[first.code] = id;
  }
  model.size_before_added = static_cast<int>(model.pieces.size());
  return ids;
}

std::vector<Merge> read_merges(const Json& json, const Vocabulary& ids) {
  std::vector<Merge> merges;
  for (const Json& merge : json) {
    std::string left = (merge.is_array() ? merge.at(0) : merge).get<std::string>(), right;
    if (merge.is_array()) {
      merge.at(1).get_to(right);
    } else if (left.starts_with("#version")) {
      continue;
    } else if (const size_t space = left.find(' '); space != std::string::npos) {
      right = left.substr(space + 1);
      left.resize(space);
    }
    if (!ids.contains(left) || !ids.contains(right) || !ids.contains(left + right))
      fail("the merge ", excerpt(merge), " has a token that is not in the vocabulary");
    merges.push_back({ids.at(left), ids.at(right), ids.at(left + right)});
  }
  return merges;
}

void insert(Model::AddedTokens& tokens, const Model::AddedToken& token) {
  if (tokens.starting_with(token.text[0]).empty()) tokens.first_bytes += token.text[0];
  tokens.by_first_byte[static_cast<unsigned char>(token.text[0])].push_back(token);
}

// A token that the vocabulary has keeps its id and its bytes there, even if it is a byte's name, such as "ñ".
void read_added_tokens(const Json& json, const Vocabulary& ids, Model& model) {
  for (const Json& token : json) {
    const auto content = get<std::string>(token, "content");
    const auto id = ids.contains(content)
                        ? ids.at(content)
                        : static_cast<int32_t>(natural(token.at("id"), std::ssize(model.pieces)));
    if (!ids.contains(content)) set_token(model, id, content, unmarked(model, content));
    const bool is_special = get_or(token, "special", false),
               is_normalized = get_or(token, "normalized", false);
    model.kinds[id] = is_special ? Model::Kind::special : Model::Kind::added;
    model.added_ids[content] = id;
    Model::AddedToken added{content, id, get_or(token, "lstrip", false), get_or(token, "rstrip", false),
                            get_or(token, "single_word", false)};
    if (is_special || !is_normalized || !model.has_normalizer()) insert(model.added_to_markup, added);
    if (is_normalized) added.text = model.normalized(content);
    insert(is_normalized ? model.added_after_normalizer : model.added_before_normalizer, added);
    // These names end a document only in a tokenizer that has a start token. The first release refused all of
    // those, so the data of the runs that it made still gets the same ids.
    const bool ends_by_other_name = content == "<|end_of_text|>" || content == "</s>" || content == "<eos>";
    if (content == kEndOfText || (ends_by_other_name && model.start_token && !model.end_of_text))
      model.end_of_text = id;
  }
  for (Model::AddedTokens* kind :
       {&model.added_to_markup, &model.added_before_normalizer, &model.added_after_normalizer}) {
    for (std::vector<Model::AddedToken>& tokens : kind->by_first_byte)
      std::ranges::sort(tokens, std::greater(),
                        [](const Model::AddedToken& token) { return token.text.size(); });
  }
}

void prepare_byte_level(const Json& bpe, const Vocabulary& ids, Model& model) {
  refuse_if_set(bpe, "byte_fallback");
  for (int byte = 0; byte < 256; ++byte) {
    const auto found = ids.find(spell(std::string(1, static_cast<char>(byte))));
    found == ids.end() ? refuse_if_set(bpe, "unk_token") : void(model.byte_ids[byte] = found->second);
  }
  if (!get_or(bpe, "ignore_merges", false)) return;
  for (const auto& [token, id] : ids) {
    if (spell(model.pieces[id]) == token) model.whole_words[model.pieces[id]] = id;
  }
}

void prepare_characters(const Json& bpe, const Vocabulary& ids, Model& model) {
  refuse_if_set(bpe, "ignore_merges");
  for (int byte = 0; byte < 256 && get_or(bpe, "byte_fallback", false); ++byte) {
    const auto found = ids.find(byte_token(byte));
    if (found == ids.end()) continue;
    model.byte_ids[byte] = found->second;
    model.pieces[found->second] = std::string(1, static_cast<char>(byte));
    model.kinds[found->second] = Model::Kind::byte;
  }
  // The pre-tokenizer may leave a whole text as one word. It can still be cut where no merge crosses.
  std::bitset<256> precedes_mark;
  for (const Merge& merge : model.bpe.merges()) {
    require(model.kinds[merge.left] != Model::Kind::byte && model.kinds[merge.right] != Model::Kind::byte,
            "it merges a byte's token, which is not supported");
    if (model.spellings[merge.right].starts_with(kSpaceMark))
      precedes_mark.set(static_cast<unsigned char>(model.spellings[merge.left].back()));
  }
  model.joins_mark &= precedes_mark;
}

}  // namespace

std::string spell(std::string_view bytes) {
  std::string token;
  for (const char byte : bytes) append_utf8(token, kLetters[static_cast<unsigned char>(byte)]);
  return token;
}

Model parse_tokenizer(std::string text) {
  const Json json = parse_json(text);
  const Json& bpe = member(json, "model");
  const auto type = get_or<std::string>(bpe, "type", "BPE");
  require(type == "BPE", "its model is ", excerpt(type), ", and only BPE is supported");
  for (const char* key : {"dropout", "continuing_subword_prefix", "end_of_word_suffix"})
    refuse_if_set(bpe, key);

  static std::atomic<uint64_t> serial = 0;
  Model model;
  model.serial = ++serial;
  model.json = std::move(text);
  model.byte_ids.fill(Bpe::kNone);
  read_stages(json, model);
  const Vocabulary ids = read_vocabulary(bpe.at("vocab"), model);
  model.bpe = Bpe(read_merges(bpe.at("merges"), ids));
  read_added_tokens(member(json, "added_tokens"), ids, model);
  require(std::max(model.start_token, model.appended_token) < std::ssize(model.pieces),
          "the post-processor adds a token that is outside the vocabulary");
  if (!model.end_of_text) model.end_of_text = model.appended_token;
  model.byte_level ? prepare_byte_level(bpe, ids, model) : prepare_characters(bpe, ids, model);
  return model;
}

Json special_token_json(int64_t id, std::string_view text) {
  return {
      {"id", id},        {"content", text}, {"special", true}, {"normalized", false}, {"single_word", false},
      {"lstrip", false}, {"rstrip", false}};
}

std::string tokenizer_json(TokenizerKind kind, const std::vector<std::string>& pieces,
                           const std::vector<Merge>& merges, bool end_of_text) {
  const bool byte_level = kind != TokenizerKind::characters;
  const auto token = [&](int32_t id) { return byte_level ? spell(pieces[id]) : pieces[id]; };
  const Json stage{{"type", "ByteLevel"},
                   {"add_prefix_space", false},
                   {"trim_offsets", true},
                   {"use_regex", kind == TokenizerKind::bpe}};
  Json vocabulary = Json::object(), pairs = Json::array(), added = Json::array();
  for (int32_t id = 0; id < std::ssize(pieces); ++id) vocabulary[token(id)] = id;
  for (const Merge& merge : merges) pairs.push_back(token(merge.left) + " " + token(merge.right));
  if (end_of_text) {
    vocabulary[std::string(kEndOfText)] = pieces.size();
    added.push_back(special_token_json(std::ssize(pieces), kEndOfText));
  }
  return to_text(Json{{"version", "1.0"},
                      {"added_tokens", added},
                      {"pre_tokenizer", byte_level ? stage : Json()},
                      {"decoder", byte_level ? stage : Json{{"type", "Fuse"}}},
                      {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", pairs}}}});
}

}  // namespace ft::detail
