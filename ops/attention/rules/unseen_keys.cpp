#include "flashtape/ops/attention/rules/unseen_keys.h"

namespace ft::detail {

std::pair<Tensor, Tensor> without_unseen_keys(const Problem& p, const Tensor& k, const Tensor& v) {
  if (!p.may_have_unseen_keys || k.numel() == 0) return {k, v};
  const int kv_heads = p.rules.mask.head_bytes == 0 ? 1 : p.kv_heads;
  const int parts = std::clamp(p.queries / kCell, 1, 64);
  const Tensor seen = Tensor::zeros({k.shape().numel(0, k.rank() - 2), kv_heads}, DType::boolean, p.device);
  auto* flags = static_cast<uint8_t*>(seen.mutable_raw());
  run(p.device, Each<FindSeenKeys>{seen.numel() * parts, {p, parts, kv_heads, flags}});
  const auto cleaned = [&](const Tensor& x) {
    Tensor copy = x.clone();
    const int64_t span = static_cast<int64_t>(copy.bytes()) / 2 / seen.numel();
    run(p.device, Each<ZeroUnseenKeys>{seen.numel() * ceil_div(span, 8),
                                       {flags, span, static_cast<uint16_t*>(copy.mutable_raw())}});
    return copy;
  };
  return {cleaned(k), cleaned(v)};
}

}  // namespace ft::detail
