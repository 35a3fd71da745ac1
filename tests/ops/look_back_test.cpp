#include <map>
#include <set>

#include "support.h"

using namespace test;

namespace {

// (length, token) of every guess for the last token of a text, best first.
std::vector<std::pair<int32_t, int32_t>> guesses_by_definition(const std::vector<int32_t>& text) {
  std::vector<std::pair<int32_t, int32_t>> matches, guesses;
  for (auto next = text.rbegin(); next + 1 != text.rend(); ++next) {
    const auto length = std::mismatch(next + 1, text.rend(), text.rbegin()).first - (next + 1);
    if (length > 0) matches.emplace_back(std::min<int64_t>(length, Lookback::kLongest), *next);
  }
  std::ranges::stable_sort(matches, std::greater(), &std::pair<int32_t, int32_t>::first);
  for (const auto& match : matches) {
    if (std::ranges::count(guesses, match.second, &std::pair<int32_t, int32_t>::second) == 0)
      guesses.push_back(match);
  }
  return guesses;
}

}  // namespace

DEVICE_TEST("look_back follows its definition, within each token's own text") {
  Dice dice(8);
  for (int attempt = 0; attempt < 40; ++attempt) {
    const int length = dice.between(1, 150), count = dice.between(1, length);
    const int vocab = dice.pick({1, 2, 7}), period = dice.pick({5, 1000});
    std::vector<int32_t> ids, positions;
    for (int i = 0; i < 2 * length; ++i)
      ids.push_back(i >= period && !dice.one_in(50) ? ids[i - period] : dice.between(0, vocab - 1));
    for (int i = 0; i < 2 * count; ++i) positions.push_back(dice.between(0, length));
    const Lookback found =
        look_back(Tensor::from(ids, {2, length}, device), Tensor::from(positions, {2, count}));

    std::vector<int32_t> previous, tokens, lengths;
    for (int i = 0; i < 2 * count; ++i) {
      const int at = length - count + i % count;
      const auto end = ids.begin() + i / count * length + at + 1;
      const std::vector<int32_t> text(end - 1 - std::min(at, positions[i]), end);
      previous.push_back(text.size() > 1 ? end[-2] : 0);
      auto expected = guesses_by_definition(text);
      expected.resize(Lookback::kGuesses);
      for (const auto& [matched, token] : expected) lengths.push_back(matched), tokens.push_back(token);
    }
    CHECK(found.previous.to_vector<int32_t>() == previous);
    CHECK(found.guesses.to_vector<int32_t>() == tokens);
    CHECK(found.lengths.to_vector<int32_t>() == lengths);
  }
  CHECK_ERROR(look_back(Tensor::range(3).reshape({1, 3}), Tensor::range(4)), "with T at most N");
}

DEVICE_TEST("hash_pairs keeps its values, and spreads pairs evenly") {
  std::vector<int32_t> first, second;
  for (int i = 0; i < 10000; ++i) first.push_back(i / 100), second.push_back(i % 100);
  const auto hashes = [&](int32_t buckets) {
    return hash_pairs(Tensor::from(first, {10000}, device), Tensor::from(second, {10000}, device), buckets)
        .to_vector<int32_t>();
  };
  const std::vector<int32_t> wide = hashes(65536), narrow = hashes(10);
  CHECK(std::vector{wide[0], wide[1], wide[100], wide[9999]} == std::vector{0, 43798, 56719, 7131});
  for (int bucket = 0; bucket < 10; ++bucket)
    CHECK(std::abs(std::ranges::count(narrow, bucket) - 1000) < 120);
}

DEVICE_TEST("hash_ngrams depends on just each n-gram, within each token's own text") {
  Dice dice(3);
  constexpr int kLength = 400;
  std::vector<int32_t> ids, positions;
  for (int i = 0; i < kLength; ++i) {
    ids.push_back(dice.between(0, 3));
    positions.push_back(i == 0 || dice.one_in(9) ? 0 : positions.back() + 1);
  }
  const Tensor text = Tensor::from(ids, {1, kLength}, device), places = Tensor::from(positions);
  const std::vector orders{2, 3, 3, 5};
  const Tensor hashes = hash_ngrams(text, places, orders, INT32_MAX);
  const std::vector<int32_t> all = hashes.to_vector<int32_t>();
  std::map<std::vector<int32_t>, int32_t> hash_of;
  for (int i = 0; i < kLength * 4; ++i) {
    const int at = i / 4, which = i % 4;
    std::vector<int32_t> key{which};
    for (int back = 0; back < orders[which]; ++back)
      key.push_back(back <= positions[at] ? ids[at - back] : 0);
    CHECK(hash_of.emplace(key, all[i]).first->second == all[i]);
  }
  CHECK(std::set(all.begin(), all.end()).size() == hash_of.size());
  // Saved models depend on these values.
  CHECK(hashes.select(2, 0).to_vector<int32_t>() ==
        hash_pairs(look_back(text, places).previous, text, INT32_MAX).to_vector<int32_t>());
  CHECK(hash_ngrams(Tensor::from<int>({5, 6, 7}, {1, 3}, device), Tensor::from<int>({2}), {3, 3}, 65536)
            .to_vector<int32_t>() == std::vector{54942, 39260});
  CHECK(hash_ngrams(text, places.slice(0, kLength - 1, kLength), orders, INT32_MAX).to_vector<int32_t>() ==
        std::vector(all.end() - 4, all.end()));
  CHECK_ERROR(hash_ngrams(text, places, {1}, 8), "an order must be from 2 to 16");
}
