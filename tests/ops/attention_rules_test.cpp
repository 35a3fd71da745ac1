// Masks, biases, ALiBi and softcap; parts of a sequence; and what each costs in memory.
#include <map>

#include "ops/attention_check.h"

using namespace test;

namespace {

bool close(const Tensor& found, const Tensor& expected, DType dtype) {
  const double tolerance = (dtype == DType::f32 ? 32 : 4) * epsilon_of(dtype);
  return largest_difference(found, expected) <= tolerance * scale_of(expected.to_vector<double>());
}

}  // namespace

DEVICE_TEST("attention: rows that a mask or a bias hides wholly give zeros, and finite gradients") {
  random::seed(1);
  for (const DType dtype : kDTypes) {
    const auto in = AttentionInputs::draw({1, 8, 1, 8}, 8, 1, dtype, device);
    const Tensor mask = Tensor::full({8, 8}, 1, DType::boolean, device),
                 bias = Tensor::zeros({8, 8}, dtype, device);
    mask.slice(0, 4, 8).fill(0);
    bias.slice(0, 4, 8).fill(-INFINITY);
    for (AttentionOptions options :
         {AttentionOptions{.mask = mask}, {.bias = bias}, {.bias = Var::parameter(bias)}}) {
      check_accuracy(in, options);
      for (const Backend backend : fused_backends(in, options)) {
        options.backend = backend;
        CHECK(run_attention(in, options)[0].slice(1, 4, 8).to_vector() == std::vector<float>(32));
      }
    }
  }
}

// A saved m + log l would round l away.
DEVICE_TEST("attention: a row of huge negative biases gives what the unfused op gives") {
  random::seed(2);
  for (const DType dtype : kDTypes) {
    for (const double huge : {-3.4e38, -3.3e38, -1e9}) {
      for (const DType bias_dtype : {dtype, DType::f32}) {
        const auto in = AttentionInputs::draw({1, 3, 1, 8}, 4, 1, dtype, device);
        const Tensor bias = Tensor::zeros({3, 8}, bias_dtype, device).slice(1, 0, 4);
        bias.select(0, 1).fill(huge);
        for (const Var& given : {Var(bias), Var::parameter(bias)}) {
          const auto expected = run_attention(in, {.bias = given, .backend = Backend::unfused});
          for (const Backend backend : fused_backends(in, {.bias = given})) {
            INFO(name_of(backend), " in ", name_of(dtype), " with ", huge, " in ", name_of(bias_dtype));
            const auto found = run_attention(in, {.bias = given, .backend = backend});
            for (size_t i = 0; i < found.size(); ++i) CHECK(close(found[i], expected[i], dtype));
          }
        }
      }
    }
  }
}

DEVICE_TEST("attention: a row's only key has no gradient, with dropout too") {
  random::seed(3);
  for (const DType dtype : kDTypes) {
    check_accuracy(AttentionInputs::draw({2, 300, 2, 64}, 1, 1, dtype, device), {.dropout = 0.2});
    check_accuracy(AttentionInputs::draw({1, 200, 2, 64}, 200, 2, dtype, device),
                   {.window = {0, 0}, .dropout = 0.2});
  }
}

// A NaN in a tile would reach the output through any product with it. The last queries do see those keys, so
// that they are not made zeros.
DEVICE_TEST("attention: tiles that a mask or a pattern hides are never read") {
  random::seed(4);
  const auto in = AttentionInputs::draw({2, 140, 2, 64}, 1152, 1, DType::bf16, device);
  const Tensor mask = Tensor::full({2, 1, 140, 1152}, 1, DType::boolean, device);
  mask.slice(2, 0, 128).slice(3, 384, 768).fill(0);
  const Pattern pattern =
      Pattern::from_predicate(140, 1152, [](int i, int j) { return i >= 128 || j / 384 != 1; });
  const auto expected = run_attention(in, {.mask = mask, .backend = Backend::unfused});
  for (const Tensor& x : {in.k, in.v}) x.slice(1, 384, 768).fill(NAN);
  for (AttentionOptions options : {AttentionOptions{.mask = mask}, {.pattern = pattern}}) {
    for (const Backend backend : fused_backends(in, options)) {
      options.backend = backend;
      const auto found = run_attention(in, options);
      for (int i = 0; i < 2; ++i)
        CHECK(close(found[i].slice(1, 0, 128), expected[i].slice(1, 0, 128), DType::bf16));
      CHECK_FALSE(all_finite(found[0]));
    }
  }
}

// More tiles than blocks, and more than a mask's summary has cells.
GPU_TEST("attention: the backends agree under long masks and biases") {
  random::seed(5);
  for (const auto& [queries, keys, heads, dim] :
       {std::tuple(1100, 1304, 24, 64), {1100, 1304, 24, 128}, {130, 70'000, 1, 64}, {70'000, 136, 1, 128}}) {
    const auto in = AttentionInputs::draw({2, queries, heads, dim}, keys, heads, DType::f16, Device::cuda);
    const Tensor mask = Tensor::full({2, 1, queries, keys}, 1, DType::boolean, Device::cuda);
    mask.select(0, 1).slice(1, queries / 5, queries / 2).slice(2, 0, keys * 3 / 4).fill(0);
    AttentionOptions options{.mask = mask,
                             .bias = random::normal({queries, keys}, 1, DType::f16, Device::cuda),
                             .softcap = 20,
                             .backend = Backend::unfused};
    const auto expected = run_attention(in, options);
    for (const Backend backend : fused_backends(in, options)) {
      for (const bool in_order : {false, true}) {
        INFO(name_of(backend), " on ", in.q);
        set_deterministic(in_order);
        options.backend = backend;
        const auto found = run_attention(in, options);
        const auto largest = [](const Var& x) { return max(reshape(max(abs(x), -1), {-1}), 0).item(); };
        for (int i = 0; i < 4; ++i) {
          const Var exact = expected[i].to(DType::f32), error = found[i].to(DType::f32) - exact;
          CHECK((std::isfinite(sum(error).item()) &&
                 largest(error) <= 4 * epsilon_of(DType::f16) * largest(exact)));
        }
      }
    }
    set_deterministic(false);
  }
}

DEVICE_TEST("attention: a shared bias's gradient repeats bit for bit in deterministic mode") {
  random::seed(6);
  set_deterministic(true);
  const auto in = AttentionInputs::draw({4, 200, 4, 32}, 150, 2, DType::bf16, device);
  for (const Shape& shape : {Shape{200, 150}, Shape{150}, Shape{4, 200, 150}}) {
    const AttentionOptions options{.bias = Var::parameter(random::normal(shape, 1, DType::f32, device))};
    check_accuracy(in, options);
    const AttentionGradients again =
        attention_backward(in.q, in.k, in.v, attention_forward(in.q, in.k, in.v, options), in.d_o, options);
    CHECK(largest_difference(run_attention(in, options)[4], again.dbias) == 0);
  }
  set_deterministic(false);
}

DEVICE_TEST("attention: parts merge to the whole, and their gradients add up to its") {
  random::seed(7);
  for (const DType dtype : kDTypes) {
    const auto in = AttentionInputs::draw({2, 150, 4, 32}, 203, 2, dtype, device);
    const Tensor slopes = Tensor::full({4}, 0.02, DType::f32, device);
    for (AttentionOptions options :
         {AttentionOptions{.causal = Causal::top_left, .dropout = 0.2},
          {.causal = Causal::bottom_right, .window = {90, -1}, .alibi_slopes = slopes}}) {
      const random::State start = random::state();
      const AttentionState whole = attention_forward(in.q, in.k, in.v, options);
      const AttentionGradients expected = attention_backward(in.q, in.k, in.v, whole, in.d_o, options);
      const Tensor dq = Tensor::zeros(in.q.shape(), DType::f32, device),
                   dk = Tensor::zeros(in.k.shape(), DType::f32, device), dv = dk.clone();
      for (const auto& queries : {std::pair(0, 48), {48, 150}}) {
        const auto rows = [](const Tensor& x, std::pair<int, int> range) {
          return x.slice(1, range.first, range.second);
        };
        const auto each_part = [&](const auto& f) {
          for (const auto& keys : {std::pair(0, 16), {16, 160}, {160, 203}}) {
            random::set_state(start);
            options.part = Part{queries.first, keys.first, 150, 203};
            f(keys, rows(in.q, queries), rows(in.k, keys), rows(in.v, keys));
          }
        };
        std::vector<AttentionState> parts;
        each_part([&](auto, auto... qkv) { parts.push_back(attention_forward(qkv..., options)); });
        const AttentionState merged = merge_attention(parts);
        CHECK(close(merged.o, rows(whole.o, queries), dtype));
        each_part([&](auto keys, auto... qkv) {
          const AttentionGradients grads = attention_backward(qkv..., merged, rows(in.d_o, queries), options);
          rows(dq, queries).add_from(grads.dq), rows(dk, keys).add_from(grads.dk),
              rows(dv, keys).add_from(grads.dv);
        });
      }
      CHECK(
          (close(dq, expected.dq, dtype) && close(dk, expected.dk, dtype) && close(dv, expected.dv, dtype)));
    }
  }
  CHECK_ERROR(merge_attention({}), "nothing to merge");
}

// Were any allocation quadratic, the peak would grow more from 2 T to 3 T than from T to 2 T.
DEVICE_TEST("attention: with every option, a fused backend's memory is linear in the length") {
  const auto options_for = [&](int option, int t) -> AttentionOptions {
    const Tensor square = Tensor::full({t, t}, 1, DType::bf16, device);
    const Sequences packed({0, t / 2, t}, device);
    return std::vector<AttentionOptions>{
        {.causal = Causal::top_left, .window = {40, 0}, .dropout = 0.1},
        {.mask = square.to(DType::boolean)},
        {.bias = square},
        {.bias = square.to(DType::f32).transpose(0, 1)},
        {.bias = Var::parameter(square)},
        {.bias = Var::parameter(square.select(0, 0))},
        {.alibi_slopes = Tensor::full({2}, 0.1, DType::f32, device)},
        {.softcap = 30},
        {.pattern = Pattern::window(t, {40, 40}, 4)},
        {.relative_bias = Var::parameter(Tensor::zeros({2, 2 * t - 1}, DType::f32, device)),
         .sinks = Var::parameter(Tensor::zeros({2}, DType::f32, device))},
        {.query_sequences = packed, .key_sequences = packed}}[option];
  };
  for (int option = 0; option < 11; ++option) {
    std::map<Backend, std::vector<int64_t>> peaks;
    for (const int t : {256, 512, 768}) {
      AttentionOptions options = options_for(option, t);
      const auto in = AttentionInputs::draw(options.query_sequences ? Shape{t, 2, 20} : Shape{1, t, 2, 20}, t,
                                            1, DType::bf16, device);
      for (const Backend backend : fused_backends(in, options)) {
        options.backend = backend;
        memory::reset_peak(device);
        const size_t before = memory::usage(device).live;
        const Tensor dbias = attention_backward(in.q, in.k, in.v,
                                                attention_forward(in.q, in.k, in.v, options), in.d_o, options)
                                 .dbias;
        peaks[backend].push_back(memory::usage(device).peak - before - (dbias.defined() ? dbias.bytes() : 0));
      }
    }
    for (const auto& of_backend : peaks) {
      const std::vector<int64_t>& peak = of_backend.second;
      INFO("option ", option, " on ", of_backend.first);
      // A mask's cells take 34 bytes each, up to their limit of 512 to a side: under 8 bytes a query here.
      CHECK(peak[2] - peak[1] <= peak[1] - peak[0] + (option == 1 ? 8 * 256 : 0));
    }
  }
}

// Every kernel's shared memory is checked against the limit as it is launched.
GPU_TEST("attention: with Ada's 99 KiB of shared memory, head size 256 runs on the tensor cores") {
  auto& gpu = const_cast<detail::gpu::Properties&>(detail::gpu::properties());
  const detail::gpu::Properties real = gpu;
  gpu.capability = 89, gpu.shared_bytes = 99 << 10;
  random::seed(8);
  for (const int64_t value_size : {256, 128}) {
    const auto in = AttentionInputs::draw({2, 300, 4, 256}, 300, 2, DType::bf16, Device::cuda, value_size);
    CHECK(choose_backend(in.q, in.k, in.v, {}) == Backend::flash2);
    check_accuracy(in, {.causal = Causal::bottom_right});
    gpu.shared_bytes = 80 << 10;
    CHECK_ERROR(run_attention(in, {}), "bytes of shared memory");
    gpu.shared_bytes = 99 << 10;
  }
  gpu = real;
}
