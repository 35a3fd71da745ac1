// Lesson 1: two more ops for the tape.
// Replace each todo() with your code, and then run: ./run exercise 1
#include "../1_tape.h"
#include "../checks/exercise.h"

// 1a. y = exp(x).
//
// Follow Tape::tanh in 1_tape.h: make the result with tape.number(value), and add a node to tape.nodes that
// passes the result's gradient on to x. The node runs after this function has returned, so it must hold
// copies of the numbers that it needs: [&tape, x, y] { ... }.
Number exp(Tape& tape, Number x) {
  todo();  // Your code goes here.
}

// 1b. y = a / b. Its node passes a gradient to both inputs.
Number divide(Tape& tape, Number a, Number b) {
  todo();  // Your code goes here.
}

// The checks, and main().
#include "../checks/1_tape.h"
