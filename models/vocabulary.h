// The rows of single tokens in a GPT's embedding and head, for a model that is given new tokens.
#pragma once

#include "flashtape/models/gpt.h"

namespace ft::detail {

// A copy with room for this many tokens, and with this context. New rows are not filled in.
Gpt enlarged(const Gpt& model, int vocab, int context);

// "tokens", and "head" unless it is tied.
std::vector<std::string> token_tables(const GptConfig& config);

// [ids, width], in f32 on the CPU.
Tensor token_rows(const Gpt& model, const std::string& table, const std::vector<int32_t>& ids);
// If an id is past the vocabulary, `model` becomes a larger one, with parameters of its own.
void set_token_rows(Gpt& model, const std::string& table, const std::vector<int32_t>& ids,
                    const Tensor& rows);

// Training pushes the rows of all tokens that it never meets in the same direction, so each of those has a
// twin in the head. No loss can tell twins apart.
bool looks_untrained(const Gpt& model, int32_t id);
// Gives these tokens new rows, drawn from ft::random to be like those of the other tokens.
void draw_token_rows(Gpt& model, const std::vector<int32_t>& ids);

}  // namespace ft::detail
