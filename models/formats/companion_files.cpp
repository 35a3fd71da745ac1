#include "flashtape/models/formats/companion_files.h"

#include "flashtape/core/files/json.h"
#include "flashtape/core/input/text_reader.h"
#include "flashtape/models/sampling.h"
#include "flashtape/models/tokenizer/model.h"

namespace ft {
namespace {

using namespace detail;

// read(object) for the file's JSON. A file that is absent counts as an empty object.
template <class Read>
auto read_from(const CompanionFiles& files, const char* name, const Read& read) {
  return explaining(join("the model's ", name, " is unusable"), [&] {
    const Json json = files.texts.contains(name) ? parse_json(files.texts.at(name)) : Json::object();
    require(json.is_object(), "expected a JSON object, got ", excerpt(json));
    return read(json);
  });
}

// One id or a list of them. Some configs have -1 for none.
std::vector<int32_t> ids_in(const CompanionFiles& files, const char* name, const std::string& key) {
  return read_from(files, name, [&](const Json& json) {
    const Json& value = member(json, key.c_str());
    std::vector<int32_t> ids;
    for (const Json& id : value.is_array() ? value : Json::array({value})) {
      if (!id.is_null() && id != -1)
        ids.push_back(static_cast<int32_t>(explaining(key, [&] { return natural(id, INT32_MAX); })));
    }
    return ids;
  });
}

}  // namespace

CompanionFiles CompanionFiles::load(const Path& folder) {
  CompanionFiles files;
  for (const char* name : kNames) {
    if (present(folder / name)) files.add(name, read_small_file(folder / name));
  }
  return files;
}

// transformers 4 notes where it loaded a model and a tokenizer from.
void CompanionFiles::add(const std::string& name, const std::string& text) try {
  texts[name] = text;
  const Json json = parse_json(text);
  Json kept = json;
  for (const auto& item : json.items()) {
    const bool is_path = item.key().ends_with("name_or_path") || item.key().ends_with("_file");
    if (is_path && item.value().is_string() && item.value().get<std::string>().starts_with('/'))
      kept.erase(item.key());
  }
  if (kept != json) texts[name] = to_text(kept, true) + "\n";
} catch (const Json::exception&) {  // It is a template, or its reader will say what is wrong with it.
} catch (const Error&) {
}

std::string CompanionFiles::model_type() const {
  return read_from(*this, "config.json",
                   [](const Json& json) { return get_or<std::string>(json, "model_type", ""); });
}

std::optional<std::string> CompanionFiles::chat_template() const {
  if (texts.contains("chat_template.jinja")) return texts.at("chat_template.jinja");
  return read_from(*this, "tokenizer_config.json", [](const Json& json) -> std::optional<std::string> {
    const Json& value = member(json, "chat_template");
    if (value.is_null()) return std::nullopt;
    if (!value.is_array()) return value.get<std::string>();
    std::map<std::string, std::string> named;
    for (const Json& one : value) named[get<std::string>(one, "name")] = get<std::string>(one, "template");
    if (!named.contains("default")) return std::nullopt;
    if (!named.contains("tool_use")) return named["default"];
    for (auto& [name, text] : named) {
      if (text.ends_with('\n')) text.pop_back();  // as Jinja would
    }
    return "{% if tools is defined and tools is not none +%}" + named["tool_use"] + "{%+ else +%}" +
           named["default"] + "{%+ endif %}";
  });
}

std::optional<ChatFormat> CompanionFiles::chat_format() const {
  const std::optional<std::string> jinja = chat_template();
  if (!jinja) return std::nullopt;
  const std::map<std::string, std::string> tokens = special_tokens();
  return explaining(join("in the model's ", texts.contains("chat_template.jinja") ? "chat_template.jinja"
                                                                                  : "tokenizer_config.json"),
                    [&] { return ChatFormat(*jinja, tokens); });
}

std::map<std::string, std::string> CompanionFiles::special_tokens() const {
  std::map<std::string, std::string> tokens;
  for (const char* name : {"tokenizer_config.json", "special_tokens_map.json"}) {
    read_from(*this, name, [&](const Json& json) {
      for (const auto& item : json.items()) {
        const Json& text = item.value().is_object() ? member(item.value(), "content") : item.value();
        if (item.key().ends_with("_token") && text.is_string()) tokens.emplace(item.key(), text);
      }
    });
  }
  return tokens;
}

std::optional<int32_t> CompanionFiles::special_token(const std::string& role,
                                                     const Tokenizer& tokenizer) const {
  if (const std::optional<int32_t> id = tokenizer.added_token(special_tokens()[role + "_token"])) return id;
  const std::vector<int32_t> ids = ids_in(*this, "config.json", role + "_token_id");
  return !ids.empty() && ids[0] < tokenizer.size() ? std::optional(ids[0]) : std::nullopt;
}

std::vector<int32_t> CompanionFiles::end_tokens(const Tokenizer& tokenizer) const {
  for (const char* name : {"generation_config.json", "config.json"}) {
    if (std::vector<int32_t> ids = ids_in(*this, name, "eos_token_id"); !ids.empty()) return ids;
  }
  for (const std::optional<int32_t> id : {special_token("eos", tokenizer), tokenizer.end_of_text()}) {
    if (id) return {*id};
  }
  return {};
}

void CompanionFiles::set_chat_template(const std::string& jinja) {
  texts["chat_template.jinja"] = jinja;
  Json config = read_from(*this, "tokenizer_config.json", std::identity());
  if (config.erase("chat_template") > 0) texts["tokenizer_config.json"] = to_text(config, true) + "\n";
}

void CompanionFiles::add_end_token(int32_t id, const Tokenizer& tokenizer) {
  std::vector<int32_t> ids = end_tokens(tokenizer);
  if (std::ranges::count(ids, id) > 0) return;
  ids.insert(ids.begin(), id);
  Json config = read_from(*this, "generation_config.json", std::identity());
  config["eos_token_id"] = ids;
  texts["generation_config.json"] = to_text(config, true) + "\n";
}

std::string CompanionFiles::recipe() const {
  return read_from(*this, "config.json", [](const Json& json) {
    return json.contains(kRecipeKey) ? to_text(json[kRecipeKey]) : "";
  });
}

void CompanionFiles::set_recipe(const std::string& json) {
  Json config = read_from(*this, "config.json", std::identity());
  config[kRecipeKey] = parse_json(json);
  texts["config.json"] = to_text(config, true) + "\n";
}

void CompanionFiles::suit_config_to(const Tokenizer& tokenizer) {
  read_from(*this, "tokenizer_config.json", [&](const Json& config) {
    Json completed = config;
    if (config_changes_stages(tokenizer, config)) completed["tokenizer_class"] = "PreTrainedTokenizerFast";
    for (Json token : get_or(parse_json(tokenizer.json()), "added_tokens", Json::array())) {
      const std::string id = to_text(token["id"]);
      token.erase("id");
      if (member(config, "added_tokens_decoder").is_object())
        completed["added_tokens_decoder"].emplace(id, token);
    }
    if (completed != config) texts["tokenizer_config.json"] = to_text(completed, true) + "\n";
  });
}

// Some configs are written for other programs, which turn a filter off with a value past its range.
SamplingOptions CompanionFiles::sampling() const {
  SamplingOptions options = read_from(*this, "generation_config.json", [](const Json& json) {
    const bool draws = get_or(json, "do_sample", false);
    SamplingOptions read{
        .temperature = draws ? get_or(json, "temperature", 1.0) : 0,
        .top_k = static_cast<int>(std::clamp<double>(get_or(json, "top_k", draws ? 50.0 : 0), 0, INT32_MAX)),
        .top_p = std::clamp(get_or(json, "top_p", 1.0), 1e-9, 1.0),
        .min_p = get_or(json, "min_p", 0.0),
        .repetition_penalty = get_or(json, "repetition_penalty", 1.0)};
    check_sampling(read);
    return read;
  });
  suppress_tokens(options);
  return options;
}

void CompanionFiles::suppress_tokens(SamplingOptions& options) const {
  options.suppressed_tokens = ids_in(*this, "generation_config.json", "suppress_tokens");
  options.suppressed_first_tokens = ids_in(*this, "generation_config.json", "begin_suppress_tokens");
}

std::string CompanionFiles::unfollowed_settings() const {
  // Each with the value at which it does nothing.
  const Json others =
      parse_json(R"({"num_beams": 1, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": null,
      "no_repeat_ngram_size": 0, "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1, "penalty_alpha": 0,
      "guidance_scale": 1, "min_length": 0, "min_new_tokens": 0, "max_new_tokens": null, "max_time": null, "bad_words_ids": [],
      "force_words_ids": [], "sequence_bias": [], "stop_strings": [], "forced_bos_token_id": null, "forced_eos_token_id": null,
      "exponential_decay_length_penalty": null, "dola_layers": null, "watermarking_config": null, "token_healing": false})");
  return read_from(*this, "generation_config.json", [&](const Json& json) {
    std::string names;
    for (const auto& other : others.items()) {
      const Json& value = member(json, other.key().c_str());
      if (!value.is_null() && value != other.value()) names += join(names.empty() ? "" : ", ", other.key());
    }
    return names;
  });
}

}  // namespace ft
