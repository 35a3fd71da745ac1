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
  // Of config.json, only the family and the token ids are used again.
  static constexpr std::array kNames{"config.json", "generation_config.json", "tokenizer_config.json",
                                     "special_tokens_map.json", "chat_template.jinja"};

  // Those that the folder has. They are parsed by the functions below, whose errors name the file.
  static CompanionFiles load(const std::filesystem::path& folder);

  std::string model_type() const;                    // or ""
  std::optional<std::string> chat_template() const;  // in Jinja
  // The role is "bos", "eos", "pad" or "unk".
  std::optional<int32_t> special_token(const std::string& role, const Tokenizer& tokenizer) const;
  // The tokens at which the model stops. The generation config's win over the others.
  std::vector<int32_t> end_tokens(const Tokenizer& tokenizer) const;
  // The generation config's way to draw tokens. As in transformers, that is greedy unless it says do_sample.
  SamplingOptions sampling() const;

  // These change the files, and keep all else in them.
  void set_chat_template(const std::string& jinja);
  void add_end_token(int32_t id, const Tokenizer& tokenizer);

  std::map<std::string, std::string> texts{};  // by name
};

}  // namespace ft
