// The checks of lesson 1's exercises.
#pragma once

inline const char* const kNoNode = "No gradient arrived. The op must add a node to tape.nodes.";
inline const char* const kNoChainRule =
    "That is the op's own derivative. The chain rule multiplies it by the gradient of the op's result.";
inline const char* const kOverwrites =
    "The node overwrote what another op had added to this gradient. Use += or -=, and not =.";

inline std::string check_exp() {
  Tape tape;
  const Number x = tape.number(0.5), y = exp(tape, x);
  const double e = std::exp(0.5);
  expect("exp(0.5)", {y.value}, {e}, {}, "Compute it with std::exp.");

  tape.backward(tape.add(tape.multiply(y, tape.number(3)), x));
  expect("the gradient of x in loss = 3 exp(x) + x, at x = 0.5,", {tape.grads[x.slot]}, {3 * e + 1},
         {{{1}, kNoNode}, {{e + 1}, kNoChainRule}, {{3 * e}, kOverwrites}},
         "The derivative of y = exp(x) is y. Check too that the node captures x and y by value.");
  return "The node needs to save only one value, y.";
}

inline std::string check_divide() {
  Tape tape;
  const Number a = tape.number(7), b = tape.number(2), y = divide(tape, a, b);
  expect("7 / 2", {y.value}, {3.5}, {}, "Divide a.value by b.value.");

  tape.backward(tape.add(tape.multiply(y, tape.number(3)), tape.add(a, b)));
  const std::string where = " in loss = 3 a / b + a + b, at a = 7 and b = 2,";
  const auto expect_gradient = [&](const std::string& name, Number input, double derivative,
                                   const char* hint) {
    expect("the gradient of " + name + where, {tape.grads[input.slot]}, {3 * derivative + 1},
           {{{1}, kNoNode},
            {{derivative + 1}, kNoChainRule},
            {{3 * derivative}, kOverwrites},
            {{-3 * derivative + 1}, "The node's contribution has the wrong sign."}},
           hint);
  };
  expect_gradient("a", a, 0.5, "The derivative of a / b with respect to a is 1 / b.");
  expect_gradient("b", b, -1.75, "The derivative of a / b with respect to b is -a / b^2.");
  return "With exp and divide, your tape can differentiate the softmax of lesson 2.";
}

int main() { return check_exercises({{"1a, exp", check_exp}, {"1b, divide", check_divide}}); }
