// Microbenchmarks of attention, of decoding, and of the device's own memory bandwidth and matmul throughput.
#pragma once

#include <functional>
#include <string>

#include "flashtape/ops/kv_cache/kv_cache.h"

namespace ft {

struct AttentionSetup {
  Shape shape;  // q's shape: [B, T, H, D], or [total tokens, H, D] for packed sequences
  AttentionOptions options{};
  Device device = Device::cpu;
  DType dtype = DType::f32;
  int calls = 10;        // on the GPU, the number of calls in the CUDA graph that is timed
  int kv_heads = 0;      // 0 means as many heads as q has
  Tensor q{}, k{}, v{};  // inputs to use instead of random values, if defined
  int value_size = 0;    // v's head size; 0 means q's
};

// The patterns that the benchmarks use. Their sizes follow the length T:
//   prefix          a prefix of T / 8, and then causal
//   window          a causal window of T / 16, and the first 4 tokens
//   neighbourhood   13 x 13 pixels of an image that is about square
//   blocks          the diagonal and a seeded fifth of the blocks, of which a side has at most 64
//   diffusion       block diffusion: a noisy and a clean half, in blocks of 32 tokens
//   shared-prefix   a prompt of T / 2, and 8 replies
const std::vector<std::string>& sample_pattern_names();
Pattern sample_pattern(std::string_view name, int length);

struct AttentionMeasurement {
  Backend backend;
  double forward_ms, backward_ms;
  double quantize_ms = 0;  // the part of forward_ms that flash3-fp8 spends on rounding its inputs
};

// Returns median times, after a second of warm-up, that include every kernel of the op. The unfused op cannot
// run backward twice, so its backward time is the time of both passes minus that of forward.
AttentionMeasurement measure_attention(const AttentionSetup& setup);

// Returns the milliseconds of one layer's KvCache::attend() for the last token that fits in each sequence.
// The sequences are grown together, so their pages are interleaved. `heads` is the number of query heads.
double measure_decode(const KvCacheOptions& options, int heads, Backend backend = Backend::fused);
// Returns the bandwidth of copying a tensor of this size, in bytes read plus bytes written per second.
double measure_copy_rate(size_t bytes, Device device);
// Returns the FLOP/s of a large matrix product.
double measure_product_rate(Device device, DType dtype);

namespace detail {
// The median time of one call. A burst of calls between synchronisations hides the latency of launches.
double median_ms(const std::function<void()>& work, Device device, double warmup_seconds, int repeats,
                 int burst);
}  // namespace detail

}  // namespace ft
