#pragma once

#include "flashtape/core/rows.h"
#include "flashtape/ops/index/look_back.h"

namespace ft::detail {

// Multiplying by a large odd number mixes each bit into the higher ones, and the shift brings those back
// down.
FT_HOST_DEVICE uint32_t hash_of_pair(uint32_t first, uint32_t second) {
  constexpr uint64_t kMultiplier = 0x9E3779B97F4A7C15;
  const uint64_t bits = (uint64_t{first} << 32 | second) * kMultiplier;
  return uint32_t((bits ^ bits >> 32) * kMultiplier >> 32);
}

FT_HOST_DEVICE int32_t bucket_of(uint32_t hash, uint64_t buckets) { return int32_t(hash * buckets >> 32); }

struct HashPairs {
  const int32_t *first, *second;
  uint64_t buckets;
  int32_t* out;

  FT_HOST_DEVICE void operator()(int64_t i) const {
    out[i] = bucket_of(hash_of_pair(first[i], second[i]), buckets);
  }
};

// The last `count` tokens of each row of `length`, which are numbered through all rows.
struct LastTokens {
  const int32_t *ids, *positions;
  int length, count;
  int64_t position_count;

  struct Place {
    const int32_t* row;
    int at, start;  // in the row: the token, and its document's first
  };

  FT_HOST_DEVICE Place operator[](int64_t token) const {
    const int at = length - count + int(token % count);
    return {ids + token / count * length, at,
            at - math::min(math::max(positions[token % position_count], 0), at)};
  }
};

// An item is one n-gram of one token.
struct HashNgrams {
  LastTokens tokens;
  int count;
  uint64_t orders;  // a byte for each
  uint64_t buckets;
  int32_t* out;

  FT_HOST_DEVICE void operator()(int64_t item) const {
    const auto [row, at, start] = tokens[item / count];
    const auto which = uint32_t(item % count);
    const int first = at + 1 - int(orders >> 8 * which & 0xFF);
    uint32_t hash = (first >= start ? row[first] : 0) + (which << 24);
    for (int i = first + 1; i <= at; ++i) hash = hash_of_pair(hash, i >= start ? row[i] : 0);
    out[item] = bucket_of(hash, buckets);
  }
};

// The best guesses so far, in their order, with no token twice.
struct RankedGuesses {
  // The new guess goes before all that are no longer. Each that it displaces moves down one place, until the
  // same token's earlier guess is dropped. The indices are constants, so the GPU keeps the list in registers.
  FT_HOST_DEVICE void offer(const int32_t token, const int32_t length) {
    int32_t moving_token = token, moving_length = length;
    for (int k = 0; k < Lookback::kGuesses; ++k) {
      const int32_t held_token = tokens[k], held_length = lengths[k];
      if (length >= held_length) {
        tokens[k] = moving_token, lengths[k] = moving_length;
        moving_token = held_token, moving_length = held_length;
      }
      if (held_token == token) return;
    }
  }

  int32_t tokens[Lookback::kGuesses] = {}, lengths[Lookback::kGuesses] = {};
};

struct LookBack {
  LastTokens tokens;
  int32_t *previous, *guesses, *lengths;

  FT_HOST_DEVICE void operator()(int64_t item) const {
    const auto [row, at, start] = tokens[item];
    const int32_t token = row[at];
    RankedGuesses best;
    // Comparing 32 places at once, with no branch, keeps a warp together, and lets the CPU use vectors.
    for (int first = start; first < at; first += 32) {
      uint32_t same = 0;
      for (int i = 0, places = math::min(32, at - first); i < places; ++i)
        same |= uint32_t{row[first + i] == token} << i;
      for (; same != 0; same &= same - 1) {
        const int earlier = first + lowest_bit(same),
                  most = math::min(int{Lookback::kLongest}, earlier - start + 1);
        int matched = 1;
        while (matched < most && row[earlier - matched] == row[at - matched]) ++matched;
        best.offer(row[earlier + 1], matched);
      }
    }
    previous[item] = at > start ? row[at - 1] : 0;
    for (int k = 0; k < Lookback::kGuesses; ++k) {
      guesses[item * Lookback::kGuesses + k] = best.tokens[k];
      lengths[item * Lookback::kGuesses + k] = best.lengths[k];
    }
  }

  FT_HOST_DEVICE static int lowest_bit(uint32_t bits) {
#ifdef __CUDA_ARCH__
    return __ffs(bits) - 1;
#else
    return __builtin_ctz(bits);
#endif
  }
};

}  // namespace ft::detail
