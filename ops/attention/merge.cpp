#include "flashtape/ops/attention/merge.h"

namespace ft {

using namespace detail;

// Many parts merge in stages, so that no thread waits for hundreds of loads.
AttentionState detail::merge_stacked(AttentionState parts) {
  constexpr int64_t kFan = 16;
  while (parts.o.dim(0) > 1) {
    const auto fewer = [&](const Tensor& x) {
      return Tensor::empty(x.shape().with(0, ceil_div(x.dim(0), kFan)), x.dtype(), x.device());
    };
    const AttentionState merged{fewer(parts.o), fewer(parts.m), fewer(parts.l)};
    const auto size = [&](int dim) { return static_cast<int>(parts.o.dim(dim)); };
    dispatch_floating(parts.o.dtype(), [&]<class T>() {
      using R = Real<T>;
      const MergeParts<R> formula{parts.o.dim(0),
                                  kFan,
                                  parts.m.shape().numel(1),
                                  size(-3),
                                  size(-2),
                                  size(-1),
                                  parts.o.data<R>(),
                                  parts.m.data<R>(),
                                  parts.l.data<R>(),
                                  merged.o.mutable_data<R>(),
                                  merged.m.mutable_data<R>(),
                                  merged.l.mutable_data<R>()};
      run_as<R>(parts.o.device(), Each<MergeParts<R>>{merged.o.numel(), formula});
    });
    parts = merged;
  }
  return {parts.o.select(0, 0), parts.m.select(0, 0), parts.l.select(0, 0)};
}

AttentionState merge_attention(const std::vector<AttentionState>& parts) {
  constexpr const char* kOp = "merge_attention";
  require(!parts.empty(), kOp, ": there is nothing to merge");
  const Tensor& o = parts[0].o;
  require_floating(kOp, o);
  require(o.rank() == 3 || o.rank() == 4, kOp, ": expected o [B, T, H, D] or [rows, H, D], got ", o);
  const auto stack = [&](Tensor AttentionState::*member, const Shape& shape) {
    Shape all{std::ssize(parts)};
    for (const int64_t size : shape) all.push_back(size);
    Tensor stacked = Tensor::empty(all, accumulator_of(o.dtype()), o.device());
    for (int64_t p = 0; p < all[0]; ++p) {
      const Tensor& x = parts[p].*member;
      require(x.defined() && x.shape() == shape, kOp, ": part ", p, " has ", x, " where ", shape,
              " is expected");
      stacked.select(0, p).copy_from(x);
    }
    return stacked;
  };
  const Shape statistics = o.transpose(-2, -3).shape().without(-1);
  const AttentionState merged =
      merge_stacked({stack(&AttentionState::o, o.shape()), stack(&AttentionState::m, statistics),
                     stack(&AttentionState::l, statistics)});
  return {merged.o.to(o.dtype()), merged.m, merged.l, parts[0].dropout};
}

}  // namespace ft
