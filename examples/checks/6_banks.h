// The check of lesson 6's first exercise.
#pragma once

inline std::string check_turns() {
  for (const int row_length : {128, 129, 130, 144, 136, 1, 64, 65, 100}) {
    const double turns = std::gcd(row_length, 32);
    expect(
        "rows of " + std::to_string(row_length) + " floats", {static_cast<double>(turns_to_read(row_length))},
        {turns},
        {{{32 / turns}, "That is how many banks are used. Count the lanes that share the busiest one."}},
        "Lane i reads the float at index i * row_length. Count how many of the 32 lanes fall in each bank.");
  }
  return "Rows of 128 floats need 32 turns, and rows of 129 need one. That is why k_tile has D + 1 columns.";
}

int main() { return check_exercises({{"6a, bank conflicts", check_turns}}); }
