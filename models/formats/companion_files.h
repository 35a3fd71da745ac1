// The small files of a Hugging Face folder that say how to use its model: its special tokens, its chat
// template and its generation settings. They are kept as text, so they go through checkpoints and exports
// unchanged.
#pragma once

#include <array>
#include <filesystem>
#include <map>

#include "flashtape/models/generate.h"
#include "flashtape/models/tokenizer/tokenizer.h"

namespace ft {

struct CompanionFiles {
  // The files that are kept. From config.json, only the model type and the special tokens' ids are used
  // later.
  static constexpr std::array kNames{"config.json", "generation_config.json", "tokenizer_config.json",
                                     "special_tokens_map.json", "chat_template.jinja"};

  // Reads those of the files that the folder has. They are parsed only by the functions below, whose errors
  // name the file.
  static CompanionFiles load(const std::filesystem::path& folder);

  std::string model_type() const;                    // from config.json; empty if it has none
  std::optional<std::string> chat_template() const;  // in Jinja
  // Returns the id of the special token whose role is "bos", "eos", "pad" or "unk", if the files name one.
  std::optional<int32_t> special_token(const std::string& role, const Tokenizer& tokenizer) const;
  // Returns the tokens at which generation stops: those of the generation config, or else of config.json, or
  // else the tokenizer's end token.
  std::vector<int32_t> end_tokens(const Tokenizer& tokenizer) const;
  // Returns the generation config's sampling options. As in transformers, they are greedy unless it sets
  // do_sample.
  SamplingOptions sampling() const;

  // These edit `texts`, and preserve the files' other settings.
  void set_chat_template(const std::string& jinja);
  void add_end_token(int32_t id, const Tokenizer& tokenizer);

  std::map<std::string, std::string> texts{};  // each file's contents, by file name
};

}  // namespace ft
