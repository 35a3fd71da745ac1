// Counter-based random numbers. A value depends only on the seed, the step, the op's number within the step
// and the element's coordinates: never on the device, the tiling or the thread count. Backward can therefore
// draw a dropout mask again instead of saving it.
#pragma once

#include <cstdint>

#include "flashtape/core/tensor.h"

namespace ft::random {

// Each thread has its own.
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
};

State state();
void set_state(const State& state);
// Starts again from step 0.
inline void seed(uint64_t seed) { set_state({.seed = seed}); }
// Optional, between steps: makes a step's numbers independent of all that ran before it.
inline void start_step(int32_t step) { set_state({.seed = state().seed, .step = step}); }

// One op's numbers. The step stays in the device's memory, so that a replayed CUDA graph draws new ones;
// it must not change between an op's forward and its backward.
struct Stream {
  uint64_t key = 0;
  const int32_t* step = nullptr;
};
Stream next_stream(Device device);

Tensor normal(const Shape& shape, double deviation = 1, DType dtype = DType::f32,
              Device device = Device::cpu);
// i32, uniform on [0, bound).
Tensor integers(const Shape& shape, int32_t bound, Device device = Device::cpu);

}  // namespace ft::random
