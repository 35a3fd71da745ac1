// Checks of the values that flags are given.
#pragma once

#include <CLI/CLI.hpp>
#include <climits>

#include "flashtape/core/error.h"

namespace ft::cli {

// Checks a value with one of the library's parsers.
template <class Parse>
CLI::Validator parsed_by(Parse parse, const std::string& description) {
  const auto check = [parse](const std::string& text) -> std::string {
    try {
      parse(text);
      return "";
    } catch (const Error& error) {
      return error.what();
    }
  };
  return {check, description};
}

inline CLI::Validator at_least(int least) { return CLI::Range(least, INT_MAX).description(""); }

// Returns what is wrong with a flag's value, or "". CLI11 alone takes an empty value, as from a shell
// variable that was never set, for 0, and reads a leading zero as octal.
inline std::string check_value(std::string& text, bool is_number) {
  if (text.find_first_not_of(" \t") == std::string::npos) return "its value is empty";
  if (!is_number) return "";
  const size_t first_digit = std::min(text.find_first_not_of(" +-"), text.size());
  while (text[first_digit] == '0' && std::isdigit(static_cast<unsigned char>(text[first_digit + 1])) != 0)
    text.erase(first_digit, 1);
  return std::isfinite(std::strtod(text.c_str(), nullptr)) ? "" : "expected a finite number, got " + text;
}

// Puts that check on every flag that takes a value, in a command and all that are under it.
inline void check_all_values(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    const bool takes_any_text =
        option->check_lname("prompt") || option->check_lname("system") || option->check_lname("stop");
    if (option->get_expected_min() == 0 || takes_any_text) continue;
    const std::string type = option->get_type_name();
    const bool is_number = type.starts_with("INT") || type.starts_with("UINT") || type.starts_with("FLOAT");
    option->transform(
        CLI::Validator([is_number](std::string& text) { return check_value(text, is_number); }, ""));
  }
  for (CLI::App* subcommand : command.get_subcommands({})) check_all_values(*subcommand);
}

}  // namespace ft::cli
