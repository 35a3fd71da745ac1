#include "flashtape/train/data/held_out.h"

#include <cmath>
#include <numeric>

namespace ft::detail {
namespace {

// A held-out piece should be long enough to give the model some context, so short ones are saved up for.
constexpr int64_t kShortestPiece = 64, kLongEnoughPiece = 1024;

// Calls f(token's number, its size in bytes) for each token.
template <class F>
void for_each_token(const Dataset& all, const std::vector<int>& token_bytes, const F& f) {
  std::vector<int32_t> ids;
  for (int64_t at = 0; at < all.size();) {
    ids.resize(std::min<int64_t>(1 << 16, all.size() - at));
    all.read(at, ids);
    for (const int32_t id : ids) f(at++, token_bytes[id]);
  }
}

}  // namespace

// Text is encoded as one stream, so the bytes that its tokens stand for tell where its files end. A tokenizer
// may add or drop a few, which the scale evens out.
std::vector<int64_t> file_ends(const Corpus& corpus, const Dataset& all,
                               const std::optional<Tokenizer>& tokenizer) {
  std::vector<int64_t> ends = corpus.sizes();
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  if (corpus.is_tokens() || !tokenizer) return ends;
  if (ends.size() == 1) return {all.size()};
  const std::vector<int> token_bytes = tokenizer->byte_counts();
  double total = 0, so_far = 0;
  for_each_token(all, token_bytes, [&](int64_t, int bytes) { total += bytes; });
  const double scale = total / static_cast<double>(ends.back());
  size_t file = 0;
  for_each_token(all, token_bytes, [&](int64_t at, int bytes) {
    while (file + 1 < ends.size() && so_far >= scale * static_cast<double>(ends[file])) ends[file++] = at;
    so_far += bytes;
  });
  std::fill(ends.begin() + static_cast<int64_t>(file), ends.end(), all.size());
  return ends;
}

std::pair<Dataset, Dataset> hold_out(const Dataset& all, const std::vector<int64_t>& file_ends,
                                     int64_t most) {
  const int64_t wanted = std::min(all.split(0.1).second.size(), most);
  if (file_ends.size() == 1)
    return {all.part(0, all.size() - wanted), all.part(all.size() - wanted, all.size())};
  std::vector<Dataset> training, held_out;
  const double share = static_cast<double>(wanted) / static_cast<double>(std::max<int64_t>(1, all.size()));
  int64_t begin = 0, taken = 0, kept_from = 0;
  for (const int64_t end : file_ends) {
    const int64_t size = end - std::exchange(begin, end);
    const int64_t owed = std::llround(share * static_cast<double>(end)) - taken;
    const int64_t allowed = std::max(size / 10, std::min(kShortestPiece, size / 2));
    if (owed < std::min(allowed, kLongEnoughPiece)) continue;
    const int64_t piece = std::min(owed, allowed), first = end - (size + piece) / 2;
    training.push_back(all.part(std::exchange(kept_from, first + piece), first));
    held_out.push_back(all.part(first, first + piece));
    taken += piece;
  }
  training.push_back(all.part(kept_from, all.size()));
  return {Dataset::joined(training), Dataset::joined(held_out)};
}

}  // namespace ft::detail
