// Features of a text that need no model. They have no gradients. Stored models depend on their values, so
// those will not change.
#pragma once

#include "flashtape/core/tensor.h"

namespace ft {

// What the text so far says about each of its tokens. All three are i32.
struct Lookback {
  static constexpr int kLongest = 32, kGuesses = 2;

  Tensor previous;  // [B, T]: the token before it, or 0
  // [B, T, kGuesses]: different tokens that came next at earlier places where the text ended as it does here,
  // or 0. Longer matches come first, and of equal ones the later.
  Tensor guesses;
  Tensor lengths;  // like those: the tokens of each match, up to kLongest, or 0 if there is no guess
};

// For the last T of the i32 ids [B, N]. `positions` is i32 [T] or [B, T], and says how many of the tokens
// before each of those belong to its text.
Lookback look_back(const Tensor& ids, const Tensor& positions);

// For i32 tensors of one shape, a hash of each pair of elements, from 0 to `buckets` - 1. It can name the row
// of a table for a pair of tokens.
Tensor hash_pairs(const Tensor& first, const Tensor& second, int32_t buckets);

}  // namespace ft
