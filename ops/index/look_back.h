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

// For each of the last T tokens, hashes the n-grams that end there to values in [0, buckets), and returns
// [B, T, orders]. `ids` and `positions` are as in look_back, and tokens before a document's start count as 0.
// An order that is listed again gets another hash function. A first order of 2 gives hash_pairs(previous,
// token).
constexpr int kMostNgrams = 8, kLongestNgram = 16;
Tensor hash_ngrams(const Tensor& ids, const Tensor& positions, const std::vector<int>& orders,
                   int32_t buckets);

}  // namespace ft
