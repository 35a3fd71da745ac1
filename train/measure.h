// Memory and time of the code that training runs, on random data.
#pragma once

#include <optional>

#include "flashtape/models/gpt.h"

namespace ft {

struct StepSetup {
  GptConfig model;
  int batch = 1;
  Device device = Device::cpu;
  DType dtype = DType::f32;
  uint64_t seed = 0;
  double warmup_seconds = 0;  // after the first step, before timing
  int repeats = 1;
};

struct StepMeasurement {
  double loss;  // of the first step
  // From the ledger. The first two are read between forward and backward.
  size_t attention_saved_bytes, saved_bytes, peak_bytes, reserved_bytes;
  double first_step_s;
  double step_ms;  // the median
};

// Builds a model and its optimiser, and runs whole training steps. Throws OutOfMemory if they do not fit.
StepMeasurement measure_step(const StepSetup& setup);

struct AttentionSetup {
  Shape shape;  // of q: [B, T, H, D], or [rows, H, D]
  AttentionOptions options{};
  Device device = Device::cpu;
  DType dtype = DType::f32;
  int calls = 10;    // in the CUDA graph that is replayed
  int kv_heads = 0;  // 0 is as many as q has
};

struct AttentionMeasurement {
  Backend backend;
  double forward_ms, backward_ms;
  double quantize_ms = 0;  // the part of forward_ms that flash3-fp8 spends on rounding its inputs
};

// Medians after a second of warm-up, with every kernel of the op counted. The unfused op cannot run backward
// twice, so its backward time is that of both passes less that of forward.
AttentionMeasurement measure_attention(const AttentionSetup& setup);

// The milliseconds of one layer's attend() for the token that fills each sequence of such a cache. The
// sequences have grown side by side, so their pages are interleaved.
double measure_decode(const KvCacheOptions& cache, int heads, Backend backend = Backend::fused);
// The bytes a second, read and written together, of copying a tensor of this size.
double measure_copy_rate(size_t bytes, Device device);

}  // namespace ft
