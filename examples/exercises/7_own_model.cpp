// Lesson 7: an op and a layer.
// Replace each todo() with your code, and then run: ./run exercise 7
#include "../checks/exercise.h"

// 7a. y = a * tanh(b), element by element, as one op with a derivative of your own.
//
// Follow squared_relu in the lesson. The inputs are {a, b}, so their numbers in add_grad are 0 and 1. You can
// save several tensors: {{"first", x}, {"second", y}}. The node's function cannot capture
// them, so get them from pass.saved. The derivative of tanh(b) is 1 - tanh(b)^2.
ft::Var gated(const ft::Var& a, const ft::Var& b) {
  todo();  // Your code goes here.
}

// 7b. A decoder's self-attention, without its linear layers. x is [B, T, C], and serves as the queries, the
// keys and the values. Each token's C numbers are split into `heads` heads, and no token may see a later one.
// The result is [B, T, C].
ft::Var decoder_self_attention(const ft::Var& x, int heads) {
  todo();  // Your code goes here.
}

// The checks, and main().
#include "../checks/7_own_model.h"
