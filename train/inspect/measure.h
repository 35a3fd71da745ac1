// The speed of attention, of decoding, and of the device itself.
#pragma once

#include <functional>

#include "flashtape/ops/kv_cache/kv_cache.h"

namespace ft {

struct AttentionSetup {
  Shape shape;  // of q: [B, T, H, D], or [rows, H, D]
  AttentionOptions options{};
  Device device = Device::cpu;
  DType dtype = DType::f32;
  int calls = 10;        // in the CUDA graph that is replayed
  int kv_heads = 0;      // 0 is as many as q has
  Tensor q{}, k{}, v{};  // if they are defined, these take the place of random values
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
double measure_decode(const KvCacheOptions& options, int heads, Backend backend = Backend::fused);
// The bytes a second, read and written together, of copying a tensor of this size.
double measure_copy_rate(size_t bytes, Device device);
// The operations a second of a large matrix product.
double measure_product_rate(Device device, DType dtype);

namespace detail {
// The median time of one call. A burst of calls between synchronisations hides the latency of launches.
double median_ms(const std::function<void()>& work, Device device, double warmup_seconds, int repeats,
                 int burst);
}  // namespace detail

}  // namespace ft
