// A GPT's config as JSON, by the table of its fields.
#pragma once

#include "flashtape/core/files/json.h"
#include "flashtape/models/gpt_config_table.h"

namespace ft::detail {

// Every field. One that is unset is null.
Json config_to_json(const GptConfig& config);
// Changes the fields that the object has.
void update_config(GptConfig& config, const Json& object);
// The reverse of config_to_text. It refuses text that lacks a field that is not optional.
GptConfig config_from_text(std::string_view text);

}  // namespace ft::detail
