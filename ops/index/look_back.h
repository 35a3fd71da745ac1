// N-gram features that are computed from token ids alone, as the speedrun model uses them. They have no
// gradients. Saved models depend on their exact values, so those will not change.
#pragma once

#include "flashtape/core/tensor.h"

namespace ft {

// What the preceding text says about each token. All three tensors are i32.
struct Lookback {
  static constexpr int kLongest = 32, kGuesses = 2;

  Tensor previous;  // [B, T]: the previous token, or 0 at the start of a document
  // [B, T, kGuesses]: distinct guesses at the next token, or 0 where there is none. Each is the token that
  // followed an earlier match of the text that ends here. Longer matches come first, and then more recent
  // ones.
  Tensor guesses;
  Tensor lengths;  // [B, T, kGuesses]: each match's length in tokens, up to kLongest; 0 if there is no guess
};

// Computes the features of the last T of the i32 ids [B, N]. `positions` is i32 [T] or [B, T], and gives each
// of those tokens' position in its document, which limits how far back the search goes.
Lookback look_back(const Tensor& ids, const Tensor& positions);

// Hashes each pair of elements of two i32 tensors of the same shape to a value in [0, buckets). Use it to
// index an embedding table by pairs of tokens.
Tensor hash_pairs(const Tensor& first, const Tensor& second, int32_t buckets);

}  // namespace ft
