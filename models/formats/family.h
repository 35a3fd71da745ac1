// The families of models that Flashtape exchanges with other programs.
#pragma once

#include "flashtape/core/files/json.h"
#include "flashtape/models/gpt.h"

namespace ft::detail {

struct Family {
  std::string_view model_type, architecture;  // as in config.json
  std::string_view gguf_architecture;
  const char* defaults;  // a JSON object: what transformers takes for the keys that a config.json lacks
  GptConfig (*read)(const Json& config);
  Json (*describe)(const GptConfig& config);
  double norm_offset = 0;  // transformers adds this to a stored norm weight before it uses it

  bool is_gpt2() const { return model_type == "gpt2"; }
  // The resolved config of a config.json. What the model would not compute as transformers does is refused.
  GptConfig parse(const Json& config) const;
  // The keys of a config.json that transformers 4 and 5 both read, but for its token ids and dtype.
  Json config_json(const GptConfig& config) const;
};

// By the model_type of a config.json.
const Family& family_named(const Json& config);

// A family whose models compute what this one does: the preferred one, if that does. If there is none, the
// error names a field that rules out the nearest family.
const Family& family_that_holds(const GptConfig& config, std::string_view preferred = {});

}  // namespace ft::detail
