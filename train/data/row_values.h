// Reads the value of a row's field as text, a flag, a list or a message, however a program has written it.
#pragma once

#include "flashtape/train/data/chat_file.h"
#include "flashtape/train/data/row_reader.h"

namespace ft::detail {

// "System Prompt" is spelled as "system_prompt".
bool is_spelled_as(std::string_view written, std::string_view name);
const Row& field_of(const Row& object, const char* key);  // null if it has none
// Tables that are saved as JSON fill absent fields with null, or with an empty list or string.
bool is_empty(const Row& value);
std::string shown(const Row& value);  // in a message

// A number, a list or an object stands for its JSON, as Python writes that.
std::string as_text(const Row& value);
bool as_flag(const Row& value, const std::string& name);
// A table's cell may hold a list or an object as text, and so may each item of a list.
Row parsed(const Row& value);
Row parsed_list(const Row& value);
// Templates expect a list of {"type": "function", "function": ...}. Older data has just one function, or a
// list.
Row as_functions(const Row& value);
Message message_of(const Row& json, DataRules rules);

// A table gives each call every argument that any call has, and each message "tool_calls", with null for
// those that it lacks. If it is saved as JSON, the last shows that the row's nulls are not the author's.
bool is_padded_with_nulls(const Row& list);
Row without_nulls(const Row& value);

}  // namespace ft::detail
