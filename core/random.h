// Counter-based random numbers. A value depends only on the seed, the step, the op's number within the step
// and the element's coordinates: never on the device, the tiling or the thread count. Backward can therefore
// draw a dropout mask again instead of saving it.
#pragma once

#include <cstdint>

#include "flashtape/core/tensor.h"

namespace ft::random {

// The generator's state. Each thread has its own, which starts from seed 0 whatever other threads have set.
// Use fork() to seed a new thread.
struct State {
  uint64_t seed = 0;
  int32_t step = 0;
  uint64_t op = 0;  // the number of random ops so far in this step
  // In data-parallel training, the index of this rank's first sequence in the global batch. With it, dropout
  // draws the masks that a single process would.
  int32_t first_sequence = 0;
  // Ranks that hold different tokens of the same sequences, as in ring attention, set different values here
  // so that their dropout masks differ.
  int32_t variant = 0;
  // Where ranks split attention's heads, the index of this rank's share. With it, attention's dropout draws
  // the masks that a single process would.
  int32_t head_share = 0;

  State at_step(int32_t other) const { return {seed, other, op, first_sequence, variant, head_share}; }
};

State state();
void set_state(const State& state);
// Sets the seed and starts again from step 0.
inline void seed(uint64_t seed) { set_state({.seed = seed}); }
// Makes a step's random numbers independent of all that ran before it. Calling it between steps is optional.
inline void start_step(int32_t step) { set_state({.seed = state().seed, .step = step}); }

// Returns a state for another thread to pass to set_state. It depends on this thread's seed, and differs for
// each `index`.
State fork(uint64_t index);

// Sets this thread's state while it lives, and then restores the previous one.
class ScopedState {
 public:
  explicit ScopedState(const State& within = state()) { set_state(within); }
  ScopedState(const ScopedState&) = delete;
  ScopedState& operator=(const ScopedState&) = delete;
  ~ScopedState() { set_state(before_); }

 private:
  State before_ = state();
};

// Identifies the random numbers of one op. The step is read from device memory, so that each replay of a CUDA
// graph draws new numbers.
struct Stream {
  uint64_t key = 0;
  const int32_t* step = nullptr;
  int32_t drawn_in_step = 0;  // to draw the same numbers again later, the state must be at this step
};
Stream next_stream(Device device);

// Draws from a normal distribution with mean 0 and standard deviation `deviation`.
Tensor normal(const Shape& shape, double deviation = 1, DType dtype = DType::f32,
              Device device = Device::cpu);
// Draws uniformly from [low, high). Rounding to a 16-bit dtype can give `high` too.
Tensor uniform(const Shape& shape, double low = 0, double high = 1, DType dtype = DType::f32,
               Device device = Device::cpu);
// Draws i32 values uniformly from [0, bound).
Tensor integers(const Shape& shape, int32_t bound, Device device = Device::cpu);

}  // namespace ft::random
