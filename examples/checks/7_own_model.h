// The checks of lesson 7's exercises.
#pragma once

inline Values values_of(const ft::Var& x) { return x.value().to_vector<double>(); }

inline std::string check_gated() {
  const auto draw = [] { return ft::random::normal({3, 4}, 1, ft::DType::f64); };
  const ft::Var a = ft::Var::parameter(draw()), b = ft::Var::parameter(draw());
  expect("y", values_of(gated(a, b)), values_of(a * ft::tanh(b)), {}, "The result is a * tanh(b).");
  {
    int nodes = 0;
    const ft::Observer counter([&](const ft::OpEvent& op) { nodes += op.on_tape; });
    const ft::Tape tape;
    gated(a, b);
    ft::require(nodes == 1, "Your function put ", nodes, " nodes on the tape, but should put one.\n",
                "Compute from a.value() and b.value(), which records nothing, and return ft::record(...).");
  }
  try {
    ft::check_gradients([](const std::vector<ft::Var>& in) { return gated(in[0], in[1]); }, {draw(), draw()});
  } catch (const ft::Error& error) {
    ft::fail(error.what(), ".\nInput 0 is a, whose derivative is tanh(b). Input 1 is b, whose derivative is ",
             "a (1 - tanh(b)^2).\nMultiply each by pass.output_grad(), and give it to add_grad.");
  }
  return "Your op passes the gradient checker.";
}

inline std::string check_self_attention() {
  constexpr int B = 2, T = 5, C = 12, kHeads = 3;
  const ft::Var x = ft::Var::parameter(ft::random::normal({B, T, C}, 1, ft::DType::f64));
  // Each head by itself, on its own columns of x.
  const auto by_head = [&](int heads, ft::Causal causal) {
    std::vector<ft::Var> outputs = ft::split(ft::unsqueeze(x, 2), C / heads, 3);
    for (ft::Var& head : outputs) head = ft::attention(head, head, head, {.causal = causal});
    return values_of(ft::concat(outputs, 3));
  };
  const ft::Var y = decoder_self_attention(x, kHeads);
  ft::require(y.shape() == x.shape(), "The result has the shape ", y.shape(), ", but should have ", x.shape(),
              ".\nJoin the heads again with ft::reshape.");
  expect("the result", values_of(y), by_head(kHeads, ft::Causal::bottom_right),
         {{by_head(kHeads, ft::Causal::none),
           "Tokens can see later ones. Set the option .causal to ft::Causal::bottom_right."},
          {by_head(1, ft::Causal::bottom_right),
           "That is attention with one head. Split each token into `heads`."}},
         "ft::attention expects [B, T, heads, C / heads], in that order. Return only its reshaped result.");
  ft::check_gradients([](const std::vector<ft::Var>& in) { return decoder_self_attention(in[0], kHeads); },
                      {x.value()});
  return "Its gradients are right too, although you wrote no derivative: the tape chains those of its ops.";
}

int main() {
  return check_exercises(
      {{"7a, an op with two inputs", check_gated}, {"7b, self-attention", check_self_attention}});
}
