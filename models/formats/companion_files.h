// The small files of a Hugging Face folder that say how to use its model: its special tokens, its chat
// template and its generation settings. They are kept as text, so they go through checkpoints and exports
// unchanged.
#pragma once

#include <array>
#include <filesystem>
#include <map>

#include "flashtape/models/chat/chat_format.h"
#include "flashtape/models/generate.h"
#include "flashtape/models/tokenizer/tokenizer.h"

namespace ft {

struct CompanionFiles {
  // The files that are kept. From config.json, only the model type, the special tokens' ids and the recipe
  // are used later.
  static constexpr std::array kNames{"config.json", "generation_config.json", "tokenizer_config.json",
                                     "special_tokens_map.json", "chat_template.jinja"};

  static constexpr const char* kRecipeKey = "flashtape_recipe";  // in config.json

  // Reads those of the files that the folder has, without the paths that transformers notes in them. Only the
  // functions below refuse a file, and their errors name it.
  static CompanionFiles load(const std::filesystem::path& folder);

  std::string model_type() const;  // from config.json; empty if it has none
  // Returns the chat template, in Jinja. A model that has a second one for tools gets one that chooses
  // between them.
  std::optional<std::string> chat_template() const;
  std::optional<ChatFormat> chat_format() const;  // of that template
  // Returns the texts of the tokens that the files name, such as "bos_token", which a template may use.
  std::map<std::string, std::string> special_tokens() const;
  // Returns the id of the special token whose role is "bos", "eos", "pad" or "unk", if the files name one.
  std::optional<int32_t> special_token(const std::string& role, const Tokenizer& tokenizer) const;
  // Returns the tokens at which generation stops: those of the generation config, or else of config.json, or
  // else the tokenizer's end token.
  std::vector<int32_t> end_tokens(const Tokenizer& tokenizer) const;
  // Returns the generation config's sampling options. As in transformers, they are greedy unless it sets
  // do_sample.
  SamplingOptions sampling() const;
  // Sets just the options' suppressed tokens, as the generation config lists them.
  void suppress_tokens(SamplingOptions& options) const;
  // Returns the generation config's other settings that would change transformers' tokens, as a list for
  // people.
  std::string unfollowed_settings() const;
  // Returns a JSON object with the settings by which Flashtape trained the weights, or "".
  std::string recipe() const;

  void add(const std::string& name, const std::string& text);  // as load() does
  // These edit `texts`, and preserve the files' other settings.
  void set_chat_template(const std::string& jinja);
  void add_end_token(int32_t id, const Tokenizer& tokenizer);
  void set_recipe(const std::string& json);
  // Makes transformers load this very tokenizer: tokenizer_config.json must list all of its added tokens, and
  // name no class that would change its stages.
  void suit_config_to(const Tokenizer& tokenizer);

  std::map<std::string, std::string> texts{};  // each file's contents, by file name
};

}  // namespace ft
