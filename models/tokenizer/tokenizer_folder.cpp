// A folder's tokenizer is its tokenizer.json, or GPT-2's older vocab.json and merges.txt. Three optional
// files can add tokens to it, and tokenizer_config.json can change its stages.
#include "flashtape/core/input/text_reader.h"
#include "flashtape/models/tokenizer/model.h"

namespace ft::detail {
namespace {

Json read_object(const Path& file) {
  if (!present(file)) return Json::object();
  return explaining(file.filename(), [&] {
    Json json = parse_json(read_small_file(file));
    require(json.is_object(), "expected a JSON object");
    return json;
  });
}

Json from_vocab_and_merges(const Path& folder, Json& config) {
  const auto kind = get_or<std::string>(config, "tokenizer_class", "GPT2Tokenizer");
  require(kind.starts_with("GPT2Tokenizer"), "vocab.json and merges.txt do not say how a ", excerpt(kind),
          " splits text. Save the tokenizer with transformers, which writes a tokenizer.json");
  Json merges = Json::array();
  std::istringstream lines(read_small_file(folder / "merges.txt"));
  for (std::string line; std::getline(lines, line);) {
    if (!line.empty() && !line.starts_with("#version")) merges.push_back(line);
  }
  const Json vocabulary = read_object(folder / "vocab.json");
  for (const char* key : {"bos_token", "eos_token", "unk_token"}) {
    if (vocabulary.contains(kEndOfText)) config.emplace(key, kEndOfText);
  }
  const Json byte_level{{"type", "ByteLevel"},
                        {"add_prefix_space", get_or(config, "add_prefix_space", false)},
                        {"trim_offsets", true},
                        {"use_regex", true}};
  return {{"version", "1.0"},
          {"pre_tokenizer", byte_level},
          {"decoder", byte_level},
          {"model", {{"type", "BPE"}, {"vocab", vocabulary}, {"merges", merges}}}};
}

// A token is written as its text, or as an object with its text and options.
Json token_of(const Json& written) {
  if (written.is_string()) return special_token_json(0, written.get<std::string>());
  Json token = special_token_json(0, get<std::string>(written, "content"));
  for (const char* key : {"special", "normalized", "single_word", "lstrip", "rstrip"})
    token[key] = get_or(written, key, token[key].get<bool>());
  return token;
}

// The tokenizers package gives a new token the next free id, whatever a list says.
class AddedTokens {
 public:
  explicit AddedTokens(const Json& tokenizer)
      : vocabulary_(tokenizer.at("model").at("vocab")), next_id_(std::ssize(vocabulary_)) {
    for (const Json& token : member(tokenizer, "added_tokens")) {
      next_id_ = std::max(next_id_, natural(token.at("id"), INT32_MAX) + 1);
      places_[get<std::string>(token, "content")] = all.size();
      all.push_back(token);
    }
  }

  void add(Json token, bool replaces) {
    const auto text = get<std::string>(token, "content");
    if (text.empty()) return;
    const auto [place, is_new] = places_.emplace(text, all.size());
    token["id"] = !is_new                      ? all[place->second]["id"]
                  : vocabulary_.contains(text) ? vocabulary_[text]
                                               : Json(next_id_++);
    if (is_new || replaces) all[place->second] = token;
  }
  const Json& id_of(const Json& written) const { return all[places_.at(token_of(written)["content"])]["id"]; }

  Json all = Json::array();

 private:
  const Json& vocabulary_;
  int64_t next_id_;
  std::map<std::string, size_t> places_;
};

// If the config has a list of added tokens, the two older files do not count.
void add_listed_tokens(const Path& folder, Json& config, AddedTokens& tokens) {
  std::map<int64_t, Json> by_id;
  const bool has_list = config.contains("added_tokens_decoder");
  if (!has_list) config.update(read_object(folder / "special_tokens_map.json"));
  std::vector<Json> special;
  for (const char* key : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token",
                          "mask_token", "additional_special_tokens", "extra_special_tokens"}) {
    const Json& named = member(config, key);
    for (const Json& token : std::string_view(key).ends_with('s') ? named : Json::array({named})) {
      if (!token.is_null()) special.push_back(token_of(token));
    }
  }
  for (const auto& token : member(config, "added_tokens_decoder").items())
    by_id[natural(parse_json(token.key()))] = token_of(token.value());
  for (const Json older = has_list ? Json() : read_object(folder / "added_tokens.json");
       const auto& token : older.items()) {
    const bool is_special =
        std::ranges::any_of(special, [&](const Json& other) { return other["content"] == token.key(); });
    by_id[natural(token.value())] =
        token_of({{"content", token.key()}, {"special", is_special}, {"normalized", !is_special}});
  }
  for (const auto& [id, token] : by_id) tokens.add(token, /*replaces=*/has_list);
  for (const Json& token : special) tokens.add(token, /*replaces=*/false);
}

// Only without a tokenizer.json does the config say which tokens surround a text.
Json post_processor_of(const Json& config, const AddedTokens& tokens) {
  Json stage{{"type", "TemplateProcessing"}, {"special_tokens", Json::object()}};
  for (const std::string role : {"bos", "", "eos"}) {
    if (role.empty()) stage["single"].push_back({{"Sequence", {{"id", "A"}, {"type_id", 0}}}});
    if (role.empty() || !get_or(config, ("add_" + role + "_token").c_str(), false)) continue;
    const Json& written = config.at(role + "_token");
    const std::string text = token_of(written)["content"];
    stage["single"].push_back({{"SpecialToken", {{"id", text}, {"type_id", 0}}}});
    stage["special_tokens"][text] = {{"id", text}, {"ids", {tokens.id_of(written)}}, {"tokens", {text}}};
  }
  stage["pair"] = stage["single"];
  stage["pair"].push_back({{"Sequence", {{"id", "B"}, {"type_id", 1}}}});
  return stage["special_tokens"].empty() ? Json() : stage;
}

// transformers 5 gives a tokenizer of Llama's class these stages, whatever its file says. Unless it is
// `legacy`, only a text's start gets a space, and not what follows a special token. Returns whether they were
// others.
bool give_llama_stages(Json& tokenizer, const Json& config) {
  if (!get_or<std::string>(config, "tokenizer_class", "").starts_with("LlamaTokenizer") ||
      !get_or(tokenizer.at("model"), "byte_fallback", false))
    return false;
  const char* scheme = !get_or(config, "add_prefix_space", true) ? "never"
                       : get_or(config, "legacy", false)         ? "always"
                                                                 : "first";
  const Json stage{
      {"type", "Metaspace"}, {"replacement", kSpaceMark}, {"prepend_scheme", scheme}, {"split", false}};
  const bool had_normalizer = !std::exchange(tokenizer["normalizer"], nullptr).is_null();
  return std::exchange(tokenizer["pre_tokenizer"], stage) != stage || had_normalizer;
}

}  // namespace

std::string tokenizer_json_of_folder(const Path& folder) {
  Json config = read_object(folder / "tokenizer_config.json");
  const bool has_file = present(folder / "tokenizer.json");
  std::string text = has_file ? read_small_file(folder / "tokenizer.json") : "";
  Json tokenizer = has_file ? explaining("tokenizer.json", [&] { return parse_json(text); })
                            : from_vocab_and_merges(folder, config);
  if (!member(member(tokenizer, "model"), "vocab").is_object())
    return text;  // Its reader says what is wrong.
  AddedTokens tokens(tokenizer);
  const Json before = tokens.all;
  add_listed_tokens(folder, config, tokens);
  if (!has_file) tokenizer["post_processor"] = post_processor_of(config, tokens);
  // For Mistral's models, AutoTokenizer ignores the class.
  const bool is_mistral = member(read_object(folder / "config.json"), "model_type") == "mistral";
  const bool has_new_stages = !is_mistral && give_llama_stages(tokenizer, config);
  if (has_file && tokens.all == before && !has_new_stages) return text;
  tokenizer["added_tokens"] = tokens.all;
  return to_text(tokenizer);
}

bool config_changes_stages(const Tokenizer& tokenizer, const Json& config) {
  Json described = parse_json(tokenizer.json());
  return give_llama_stages(described, config);
}

}  // namespace ft::detail
