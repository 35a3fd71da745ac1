#pragma once

#include <array>
#include <string>
#include <string_view>
#include <vector>

namespace test {

constexpr std::array<std::string_view, 10> kReaders{"safetensors", "tokenizer", "config",  "companions",
                                                    "tokens",      "chats",     "adapter", "template",
                                                    "csv",         "array"};

// Gives any bytes to a reader, and uses what it accepts. Returns whether it did; only ft::Error is caught.
bool read_with(std::string_view reader, const std::string& bytes, const std::string& scratch_folder);
// Good files, to start from.
std::vector<std::string> examples_for(std::string_view reader, const std::string& scratch_folder);

}  // namespace test
