// llama.cpp has a tokenizer for byte-level BPE, whose way to cut words is chosen by name, and one for
// SentencePiece, which merges by the tokens' scores.
#include <set>
#include <unordered_set>

#include "flashtape/models/chat/chat_template.h"
#include "flashtape/models/formats/gguf_file.h"
#include "flashtape/models/tokenizer/model.h"

namespace ft::detail {
namespace {

enum TokenType : int32_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

TokenType type_of_token(const Tokenizer::Model& model, int32_t id) {
  switch (model.kinds[id]) {
    case Tokenizer::Model::Kind::byte: return kByte;
    case Tokenizer::Model::Kind::special: return kControl;
    // llama.cpp would print the space marks of a user-defined token.
    case Tokenizer::Model::Kind::added:
      return model.spellings[id] == model.pieces[id] ? kUserDefined : kNormal;
    default: return kNormal;
  }
}

std::string name_of_word_pattern(const Tokenizer::Model& model) {
  using enum WordFinder::Pattern;
  const bool merges_every_word = model.whole_words.empty();
  if (model.prefix == Tokenizer::Model::Prefix::never) {
    if (model.bpe.merges().empty() && merges_every_word) return "gpt-2";  // Any pattern gives the same ids.
    if (model.words == gpt2 && !model.digits && merges_every_word) return "gpt-2";
    if (model.words == gpt2 && model.digits == digit && merges_every_word) return "smollm";
    if (model.words == llama3 && !model.digits && !merges_every_word) return "llama-bpe";
    if (model.words == qwen2 && !model.digits && merges_every_word) return "qwen2";
  }
  fail(
      "llama.cpp cannot cut text into words as this tokenizer does; it has the ways of GPT-2, SmolLM2, Llama "
      "3 and Qwen2");
}

void set_byte_level_keys(GgufFile& file, const Tokenizer::Model& model) {
  std::vector<std::string> merges;
  for (const Merge& merge : model.bpe.merges())
    merges.push_back(model.spellings[merge.left] + " " + model.spellings[merge.right]);
  file.set("tokenizer.ggml.model", std::string("gpt2"));
  file.set("tokenizer.ggml.pre", name_of_word_pattern(model));
  file.set("tokenizer.ggml.merges", merges);
}

// llama.cpp's SentencePiece aborts on a character that it has neither a token nor byte tokens for. Its
// byte-level BPE passes over one. So a vocabulary of characters is written as that, with merges that put
// their bytes together.
bool is_of_characters_alone(const Tokenizer::Model& model) {
  return !model.byte_level && !model.spells_space_as_mark() && model.bpe.merges().empty() &&
         model.byte_ids[0] == Bpe::kNone;
}

void set_character_keys(GgufFile& file, const Tokenizer::Model& model) {
  std::set<std::string> merges;
  for (size_t id = 0; id < model.pieces.size(); ++id) {
    const std::string& bytes = model.pieces[id];
    for (size_t cut = 1; cut < bytes.size() && model.kinds[id] == Tokenizer::Model::Kind::ordinary; ++cut)
      merges.insert(spell(bytes.substr(0, cut)) + " " + spell(bytes.substr(cut, 1)));
  }
  file.set("tokenizer.ggml.model", std::string("gpt2"));
  file.set("tokenizer.ggml.pre", std::string("gpt-2"));
  file.set("tokenizer.ggml.merges", std::vector(merges.begin(), merges.end()));
}

// SentencePiece merges any two tokens that spell a third. A tokenizer that was converted from it lists them
// all.
bool lists_every_merge(const Tokenizer::Model& model) {
  std::unordered_map<std::string_view, int> unlisted_cuts;
  for (int32_t id = 0; id < std::ssize(model.kinds); ++id) {
    if (model.kinds[id] == Tokenizer::Model::Kind::ordinary) unlisted_cuts[model.spellings[id]] = 0;
  }
  for (auto& [token, cuts] : unlisted_cuts) {
    for (size_t at = 1; at < token.size(); ++at)
      cuts += unlisted_cuts.contains(token.substr(0, at)) && unlisted_cuts.contains(token.substr(at)) ? 1 : 0;
  }
  for (const Merge& merge : model.bpe.merges()) --unlisted_cuts[model.spellings[merge.result]];
  return std::ranges::all_of(unlisted_cuts, [](const auto& token) { return token.second <= 0; });
}

// llama.cpp puts a space before a text and after each special token, or nowhere. A tokenizer may put one only
// before a text. Its chats open with a special token, so they get none.
void set_sentencepiece_keys(GgufFile& file, const Tokenizer& tokenizer, int vocab, bool is_for_chats) {
  const std::vector<Merge>& merges = tokenizer.model().bpe.merges();
  require(tokenizer.model().spells_space_as_mark() || merges.empty(),
          "llama.cpp has no tokenizer that merges characters and keeps spaces as they are");
  require(lists_every_merge(tokenizer.model()),
          "the tokenizer was not made by SentencePiece, so llama.cpp would cut some words into other tokens; "
          "export this model with --format hf");
  require(
      tokenizer.model().byte_ids[0] != Bpe::kNone,
      "llama.cpp would abort on any character that this tokenizer lacks, since it has no tokens for bytes");
  std::vector<float> scores(vocab, -1e9F);
  for (int64_t rank = std::ssize(merges) - 1; rank >= 0; --rank)
    scores[merges[rank].result] = -static_cast<float>(rank);
  file.set("tokenizer.ggml.model", std::string("llama"));
  file.set("tokenizer.ggml.pre", std::string("default"));
  file.set("tokenizer.ggml.scores", scores);
  file.set("tokenizer.ggml.add_space_prefix",
           tokenizer.adds_space() &&
               !(is_for_chats && tokenizer.model().prefix == Tokenizer::Model::Prefix::first));
}

void set_special_tokens(GgufFile& file, const Tokenizer& tokenizer, const CompanionFiles& companions,
                        int vocab) {
  const auto set = [&](const char* name, std::optional<int32_t> id) {
    if (id && *id < vocab) file.set(join("tokenizer.ggml.", name, "_token_id"), static_cast<uint32_t>(*id));
  };
  std::vector<int32_t> ends = companions.end_tokens(tokenizer);
  const std::optional<int32_t> named_end = companions.special_token("eos", tokenizer);
  std::stable_partition(ends.begin(), ends.end(), [&](int32_t id) { return id == named_end; });
  for (size_t i = 0; i < std::min<size_t>(ends.size(), 3); ++i)
    set(std::array{"eos", "eot", "eom"}[i], ends[i]);
  const std::optional<int32_t> named_start = companions.special_token("bos", tokenizer);
  set("bos", tokenizer.start_token() ? tokenizer.start_token()
             : named_start           ? named_start
                                     : tokenizer.end_of_text());
  set("unknown", companions.special_token("unk", tokenizer));
  set("padding", companions.special_token("pad", tokenizer));
  file.set("tokenizer.ggml.add_bos_token", tokenizer.start_token().has_value());
  file.set("tokenizer.ggml.add_eos_token", false);
}

// The programs that read GGUF add the start token themselves. Without it, ChatML has its usual template.
std::string template_for_gguf(const std::string& jinja, const Tokenizer& tokenizer) {
  return tokenizer.start_token() && name_of_template(jinja) == "chatml" ? ChatFormat::named("chatml").jinja()
                                                                        : jinja;
}

}  // namespace

void set_tokenizer_keys(GgufFile& file, const Tokenizer& tokenizer, const CompanionFiles& companions,
                        int vocab) {
  const Tokenizer::Model& model = tokenizer.model();
  require(tokenizer.fits(vocab), "the tokenizer has ", tokenizer.size(), " tokens, but the model only ",
          vocab);
  std::vector<std::string> tokens;
  std::vector<int32_t> types;
  std::unordered_set<std::string> taken;  // llama.cpp aborts on a name that two tokens have
  for (int32_t id = 0; id < vocab; ++id) {
    std::string name = id < tokenizer.size() ? model.spellings[id] : "";
    if (name == " " && !model.byte_level && !model.spells_space_as_mark()) name = kSpaceMark;
    if (id < tokenizer.size() && is_of_characters_alone(model) &&
        model.kinds[id] == Tokenizer::Model::Kind::ordinary)
      name = spell(model.pieces[id]);
    const bool is_usable = !name.empty() && taken.insert(name).second;
    tokens.push_back(is_usable ? name : join("[PAD", id, "]"));
    types.push_back(is_usable ? type_of_token(model, id) : kUnused);
  }
  const std::optional<std::string> jinja = companions.chat_template();
  model.byte_level ? set_byte_level_keys(file, model)
  : is_of_characters_alone(model)
      ? set_character_keys(file, model)
      : set_sentencepiece_keys(file, tokenizer, vocab, jinja && name_of_template(*jinja) != "plain");
  file.set("tokenizer.ggml.tokens", tokens);
  file.set("tokenizer.ggml.token_type", types);
  set_special_tokens(file, tokenizer, companions, vocab);
  if (jinja) file.set("tokenizer.chat_template", template_for_gguf(*jinja, tokenizer));
}

}  // namespace ft::detail
