// Solutions to the exercises of lesson 7.
#include "../checks/exercise.h"

// 7a. y = a * tanh(b), element by element, as one op with a derivative of your own.
ft::Var gated(const ft::Var& a, const ft::Var& b) {
  const ft::Var gate = ft::tanh(b.value());
  const ft::Tensor y = (a.value() * gate).value();
  return ft::record("gated", {a, b}, y, {{"a", a.value()}, {"gate", gate.value()}}, [](ft::Backward& pass) {
    const ft::Var dy = pass.output_grad(), gate = pass.saved("gate");
    pass.add_grad(0, (dy * gate).value());
    pass.add_grad(1, (dy * pass.saved("a") * (1 - gate * gate)).value());
  });
}

// 7b. A decoder's self-attention, without its linear layers. x is [B, T, C], and serves as the queries, the
// keys and the values. Each token's C numbers are split into `heads` heads, and no token may see a later one.
// The result is [B, T, C].
ft::Var decoder_self_attention(const ft::Var& x, int heads) {
  const ft::Var split = ft::reshape(x, {x.dim(0), x.dim(1), heads, -1});
  const ft::Var o = ft::attention(split, split, split, {.causal = ft::Causal::bottom_right});
  return ft::reshape(o, x.shape());
}

// The checks, and main().
#include "../checks/7_own_model.h"
