#include "flashtape/ops/index/look_back_formulas.h"

namespace ft {

using namespace detail;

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

Lookback look_back(const Tensor& ids, const Tensor& positions) {
  require(ids.defined() && positions.defined() && ids.dtype() == DType::i32 &&
              positions.dtype() == DType::i32 && ids.rank() == 2 && ids.dim(1) <= INT32_MAX &&
              (positions.rank() == 1 || (positions.rank() == 2 && positions.dim(0) == ids.dim(0))) &&
              positions.dim(-1) <= ids.dim(1),
          "look_back: expected i32 ids [B, N] and positions [T] or [B, T] with T at most N, got ", ids,
          " and ", positions);
  const Tensor text = ids.contiguous(), reach = positions.to(ids.device()).contiguous();
  const int64_t rows = ids.dim(0), count = positions.dim(-1);
  const auto make = [&](const Shape& shape) { return Tensor::empty(shape, DType::i32, ids.device()); };
  Lookback found{make({rows, count}), make({rows, count, Lookback::kGuesses}),
                 make({rows, count, Lookback::kGuesses})};
  const LookBack formula{text.data<int32_t>(),
                         reach.data<int32_t>(),
                         static_cast<int>(ids.dim(1)),
                         static_cast<int>(count),
                         reach.numel(),
                         found.previous.mutable_data<int32_t>(),
                         found.guesses.mutable_data<int32_t>(),
                         found.lengths.mutable_data<int32_t>()};
  run(ids.device(), Each<LookBack>{rows * count, formula});
  return found;
}

}  // namespace ft
