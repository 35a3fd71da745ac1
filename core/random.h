// Counter-based random numbers. A value depends only on the seed, the step, the op's number within the step
// and the element's coordinates: never on the device, the tiling or the thread count. Backward can therefore
// draw a dropout mask again instead of saving it.
#pragma once

#include <cstdint>

#include "flashtape/core/tensor.h"

namespace ft::random {

// Each thread has its own, which starts from seed 0 whatever other threads have set: see fork().
struct State {
  uint64_t seed = 0;
  int32_t step = 0;
  uint64_t op = 0;  // random ops so far in this step
  // Where this process's batch starts in one that several share, so that dropout draws what it would for the
  // whole.
  int32_t first_sequence = 0;
  // Processes that have different tokens of the same sequences differ in this, and so in the elements that
  // they drop.
  int32_t variant = 0;

  State at_step(int32_t other) const { return {seed, other, op, first_sequence, variant}; }
};

State state();
void set_state(const State& state);
// Starts again from step 0.
inline void seed(uint64_t seed) { set_state({.seed = seed}); }
// Optional, between steps: makes a step's numbers independent of all that ran before it.
inline void start_step(int32_t step) { set_state({.seed = state().seed, .step = step}); }

// A state for another thread to pass to set_state. It depends on this thread's seed, and differs for each
// `index`.
State fork(uint64_t index);

// Sets this thread's state while it lives, and then restores the one before.
class ScopedState {
 public:
  explicit ScopedState(const State& within = state()) { set_state(within); }
  ScopedState(const ScopedState&) = delete;
  ScopedState& operator=(const ScopedState&) = delete;
  ~ScopedState() { set_state(before_); }

 private:
  State before_ = state();
};

// One op's numbers. The step stays in the device's memory, so that a replayed CUDA graph draws new ones.
struct Stream {
  uint64_t key = 0;
  const int32_t* step = nullptr;
  int32_t drawn_in_step = 0;  // to draw the same numbers again later, the state must be at this step
};
Stream next_stream(Device device);

Tensor normal(const Shape& shape, double deviation = 1, DType dtype = DType::f32,
              Device device = Device::cpu);
// On [low, high). Rounding to a 16-bit dtype can give `high` too.
Tensor uniform(const Shape& shape, double low = 0, double high = 1, DType dtype = DType::f32,
               Device device = Device::cpu);
// i32, uniform on [0, bound).
Tensor integers(const Shape& shape, int32_t bound, Device device = Device::cpu);

}  // namespace ft::random
