#include "flashtape/ops/index/look_back_formulas.h"

namespace ft {

using namespace detail;

namespace {

struct Text {
  Text(const char* op, const Tensor& given_ids, const Tensor& given_positions)
      : ids(given_ids), positions(given_positions) {
    require(ids.defined() && positions.defined() && ids.dtype() == DType::i32 &&
                positions.dtype() == DType::i32 && ids.rank() == 2 && ids.dim(1) <= INT32_MAX &&
                (positions.rank() == 1 || (positions.rank() == 2 && positions.dim(0) == ids.dim(0))) &&
                positions.dim(-1) <= ids.dim(1),
            op, ": expected i32 ids [B, N] and positions [T] or [B, T] with T at most N, got ", ids, " and ",
            positions);
    ids = ids.contiguous();
    positions = positions.to(ids.device()).contiguous();
  }

  LastTokens last_tokens() const {
    return {ids.data<int32_t>(), positions.data<int32_t>(), static_cast<int>(ids.dim(1)),
            static_cast<int>(positions.dim(-1)), positions.numel()};
  }
  Tensor for_each_token(int64_t values) const {
    return Tensor::empty({ids.dim(0), positions.dim(-1), values}, DType::i32, ids.device());
  }

  Tensor ids, positions;
};

}  // namespace

Tensor hash_pairs(const Tensor& first, const Tensor& second, int32_t buckets) {
  require(first.defined() && second.defined() && first.dtype() == DType::i32 &&
              second.dtype() == DType::i32 && first.shape() == second.shape() && buckets >= 1,
          "hash_pairs: expected two i32 tensors of one shape and at least one bucket, got ", first, ", ",
          second, " and ", buckets);
  const Tensor a = first.contiguous(), b = second.to(first.device()).contiguous();
  Tensor out = Tensor::like(a);
  run(a.device(), Each<HashPairs>{a.numel(),
                                  {a.data<int32_t>(), b.data<int32_t>(), static_cast<uint64_t>(buckets),
                                   out.mutable_data<int32_t>()}});
  return out;
}

Tensor hash_ngrams(const Tensor& ids, const Tensor& positions, const std::vector<int>& orders,
                   int32_t buckets) {
  const Text text("hash_ngrams", ids, positions);
  require(!orders.empty() && std::ssize(orders) <= kMostNgrams && buckets >= 1, "hash_ngrams: expected 1 to ",
          kMostNgrams, " orders and at least one bucket, got ", orders.size(), " and ", buckets);
  uint64_t packed = 0;
  for (int which = 0; const int order : orders) {
    require(2 <= order && order <= kLongestNgram, "hash_ngrams: an order must be from 2 to ", kLongestNgram,
            ", got ", order);
    packed |= static_cast<uint64_t>(order) << 8 * which++;
  }
  Tensor out = text.for_each_token(std::ssize(orders));
  run(ids.device(), Each<HashNgrams>{out.numel(),
                                     {text.last_tokens(), static_cast<int>(orders.size()), packed,
                                      static_cast<uint64_t>(buckets), out.mutable_data<int32_t>()}});
  return out;
}

Lookback look_back(const Tensor& ids, const Tensor& positions) {
  const Text text("look_back", ids, positions);
  Lookback found{text.for_each_token(1).select(2, 0), text.for_each_token(Lookback::kGuesses),
                 text.for_each_token(Lookback::kGuesses)};
  const LookBack formula{text.last_tokens(), found.previous.mutable_data<int32_t>(),
                         found.guesses.mutable_data<int32_t>(), found.lengths.mutable_data<int32_t>()};
  run(ids.device(), Each<LookBack>{found.previous.numel(), formula});
  return found;
}

}  // namespace ft
