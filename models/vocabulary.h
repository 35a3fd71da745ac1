// The rows of single tokens in a model's embeddings, for a model that is given new tokens.
#pragma once

#include "flashtape/models/model.h"

namespace ft::detail {

// The names of token_tables(), each once: for a GPT, "tokens", and "head" unless it is tied.
std::vector<std::string> token_table_names(LanguageModel& model);

// [ids, width], in f32 on the CPU.
Tensor token_rows(const Model& model, const std::string& table, const std::vector<int32_t>& ids);
// If an id is past the vocabulary, that grows.
void set_token_rows(LanguageModel& model, const std::string& table, const std::vector<int32_t>& ids,
                    const Tensor& rows);

// Training pushes the rows of all tokens that it never meets in the same direction, so each of those has a
// twin in the head. No loss can tell twins apart.
bool looks_untrained(LanguageModel& model, int32_t id);
// Gives these tokens new rows, drawn from ft::random to be like those of the other tokens.
void draw_token_rows(LanguageModel& model, const std::vector<int32_t>& ids);

}  // namespace ft::detail
