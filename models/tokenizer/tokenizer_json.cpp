// Reads and writes tokenizer.json. There, a byte-level token spells each byte as one printable character.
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

std::string spell(std::string_view bytes) {
  std::string token;
  for (const char byte : bytes) append_utf8(token, kLetters[static_cast<unsigned char>(byte)]);
  return token;
}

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

// A stage, or the stages of a "Sequence" of them.
std::vector<Json> stages(const Json& stage, const char* list) {
  if (stage.is_null()) return {};
  return member(stage, "type") == "Sequence" ? stage.at(list).get<std::vector<Json>>()
                                             : std::vector<Json>(1, stage);
}

void read_stages(const Json& json, Model& model) {
  for (const Json& stage : stages(member(json, "normalizer"), "normalizers"))
    fail("the normalizer ", excerpt(member(stage, "type")), " is not supported");
  for (const Json& stage : stages(member(json, "pre_tokenizer"), "pretokenizers")) {
    const Json& type = member(stage, "type");
    if (type == "Digits" && !model.digits && !model.byte_level) {
      model.digits = get_or(stage, "individual_digits", false) ? WordFinder::Pattern::digit
                                                               : WordFinder::Pattern::digits;
      continue;
    }
    require(type == "ByteLevel" && !model.byte_level, "the pre-tokenizer ", excerpt(type),
            " is not supported there: expected ByteLevel, alone or after Digits");
    model.byte_level = true;
    model.prefix_space = get_or(stage, "add_prefix_space", true);
    model.split_words = get_or(stage, "use_regex", true);
  }
  for (const Json& stage : stages(member(json, "post_processor"), "processors")) {
    const Json& type = member(stage, "type");
    require(type == "ByteLevel" || (type == "TemplateProcessing" && stage.at("single").size() == 1),
            "the post-processor ", excerpt(type), " adds tokens, which is not supported");
  }
}

void set_piece(Model& model, int32_t id, std::string piece) {
  require(!piece.empty(), "token ", id, " is empty");
  if (id >= std::ssize(model.pieces)) model.pieces.resize(id + 1);
  require(model.pieces[id].empty(), "two tokens have the id ", id);
  model.pieces[id] = std::move(piece);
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
    set_piece(model, id, model.byte_level ? bytes_of(token) : token);
    if (const Decoded first = decode_utf8(token); !model.byte_level && first.bytes == token.size())
      model.characters[first.code] = id;
  }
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

void read_added_tokens(const Json& json, const Vocabulary& ids, Model& model) {
  for (const Json& token : json) {
    for (const char* key : {"single_word", "lstrip", "rstrip"}) refuse_if_set(token, key);
    const auto content = get<std::string>(token, "content");
    const auto id = static_cast<int32_t>(natural(token.at("id"), std::ssize(model.pieces)));
    if (!ids.contains(content)) set_piece(model, id, content);
    require(id < std::ssize(model.pieces) && model.pieces[id] == content, "the added token ",
            excerpt(content), " disagrees with the vocabulary");
    model.added[get_or(token, "normalized", false) ? 1 : 0][static_cast<unsigned char>(content[0])].push_back(
        id);
    if (content == kEndOfText) model.end_of_text = id;
  }
  for (Model::AddedTokens& kind : model.added) {
    for (std::vector<int32_t>& tokens : kind)
      std::ranges::sort(tokens, std::greater(), [&](int32_t id) { return model.pieces[id].size(); });
  }
}

}  // namespace

Model parse_tokenizer(std::string text) {
  const Json json = parse_json(text);
  const Json& bpe = member(json, "model");
  const auto type = get_or<std::string>(bpe, "type", "BPE");
  require(type == "BPE", "its model is ", excerpt(type), ", and only BPE is supported");
  for (const char* key : {"byte_fallback", "dropout", "continuing_subword_prefix", "end_of_word_suffix"})
    refuse_if_set(bpe, key);

  Model model;
  model.json = std::move(text);
  read_stages(json, model);
  const Vocabulary ids = read_vocabulary(bpe.at("vocab"), model);
  std::vector<Merge> merges = read_merges(bpe.at("merges"), ids);
  read_added_tokens(member(json, "added_tokens"), ids, model);
  if (!model.byte_level) {
    require(merges.empty(), "it has merges but is not byte-level, which is not supported");
    refuse_if_set(bpe, "ignore_merges");
    return model;
  }
  std::array<int32_t, 256> byte_ids{};
  for (int byte = 0; byte < 256; ++byte) {
    const auto found = ids.find(spell(std::string(1, static_cast<char>(byte))));
    byte_ids[byte] = found == ids.end() ? Bpe::kNone : found->second;
    if (found == ids.end()) refuse_if_set(bpe, "unk_token");
  }
  if (get_or(bpe, "ignore_merges", false)) {
    for (const auto& [token, id] : ids) {
      if (spell(model.pieces[id]) == token) model.whole_words[model.pieces[id]] = id;
    }
  }
  model.bpe = Bpe(byte_ids, std::move(merges), model.pieces);
  return model;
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
    added.push_back({{"id", pieces.size()},
                     {"content", kEndOfText},
                     {"special", true},
                     {"normalized", false},
                     {"single_word", false},
                     {"lstrip", false},
                     {"rstrip", false}});
  }
  return to_text(Json{{"version", "1.0"},
                      {"added_tokens", added},
                      {"pre_tokenizer", byte_level ? stage : Json()},
                      {"decoder", byte_level ? stage : Json{{"type", "Fuse"}}},
                      {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", pairs}}}});
}

}  // namespace ft::detail
