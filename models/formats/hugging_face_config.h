#pragma once

#include "flashtape/models/formats/hugging_face.h"

namespace ft::detail {

// The text of a config.json that transformers 4 and 5 both read.
std::string hugging_face_config(const GptConfig& config, std::optional<int32_t> end_of_text);

}  // namespace ft::detail
