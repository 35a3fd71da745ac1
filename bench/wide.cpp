// Times what a user's own program calls: single ops, attention patterns and whole models, forward and
// backward. wide.py times the same cases in PyTorch. Usage: wide ops | models | masks MASKS.safetensors |
// generate FOLDER
#include <cstdio>

#include "timing.h"

namespace {

const ft::Device device = ft::best_device();
const bool gpu = device == ft::Device::cuda;
const ft::DType dtype = gpu ? ft::DType::bf16 : ft::DType::f32;
const int64_t kTokens = gpu ? 16384 : 512;

void report(const std::string& name, const std::function<void()>& work, int burst = 5) try {
  std::printf("{\"case\": \"%s\", \"ms\": %.4f}\n", name.c_str(), median_ms(device, work, burst));
  std::fflush(stdout);
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s: %s\n", name.c_str(), error.what());
}

void both_ways(const std::string& name, const std::vector<ft::Shape>& shapes,
               const std::function<Var(const Vars&)>& op) {
  std::vector<Tensor> values;
  for (const ft::Shape& shape : shapes) values.push_back(ft::random::normal(shape, 1, dtype, device));
  report(name, forward_and_backward(values, op, /*contiguous_gradients=*/true));
}

constexpr auto kModulate = [](auto x, auto scale, auto shift) { return x * (1 + scale) + shift; };
constexpr auto kAddGated = [](auto x, auto gate, auto y) { return x + gate * y; };

void ops() {
  const Tensor rows = ft::random::integers({kTokens}, kTokens, device),
               few = ft::random::integers({kTokens}, 16, device);
  const Tensor targets = ft::random::integers({kTokens / 4}, 50304, device);
  both_ways("x*sigmoid(1.7x)", {{kTokens, 4096}},
            [](auto& in) { return ft::map([](auto x) { return x * sigmoid(1.702 * x); }, in[0]); });
  both_ways("x*(1+scale)+shift",
            {{kTokens / 256, 256, 1024}, {kTokens / 256, 1, 1024}, {kTokens / 256, 1, 1024}},
            [](auto& x) { return ft::map(kModulate, x[0], x[1], x[2]); });
  both_ways("rms norm from ops", {{kTokens, 1024}, {1024}}, [](auto& x) {
    return x[0] / ft::sqrt(ft::unsqueeze(ft::mean(x[0] * x[0], -1), -1) + 1e-5) * x[1];
  });
  both_ways("where", {{kTokens, 4096}},
            [](auto& in) { return ft::map([](auto x) { return where(x > 0, x, 0.1 * x); }, in[0]); });
  both_ways("layer_norm 4096", {{kTokens, 4096}, {4096}, {4096}},
            [](auto& x) { return ft::layer_norm(x[0], x[1], x[2]); });
  both_ways("softmax rows of 64", {{kTokens * 16, 64}}, [](auto& x) { return ft::softmax(x[0], -1); });
  both_ways("softmax dim 1", {{kTokens / 256, 256, 1024}}, [](auto& x) { return ft::softmax(x[0], 1); });
  both_ways("log_softmax 50304", {{kTokens / 4, 50304}}, [](auto& x) { return ft::log_softmax(x[0], -1); });
  both_ways("loss per token", {{kTokens / 4, 50304}},
            [&](auto& x) { return ft::cross_entropy_per_token(x[0], targets); });
  both_ways("mean dim 1", {{kTokens / 256, 256, 1024}}, [](auto& x) { return ft::mean(x[0], 1); });
  both_ways("max dim 1", {{kTokens / 256, 256, 1024}}, [](auto& x) { return ft::max(x[0], 1); });
  both_ways("transpose", {{kTokens, 4096}},
            [](auto& x) { return ft::contiguous(ft::transpose(x[0], 0, 1)); });
  both_ways("concat", {{kTokens, 1024}, {kTokens, 1024}}, [](auto& x) { return ft::concat(x, 1); });
  both_ways("split and multiply", {{kTokens, 4096}}, [](auto& x) {
    const Vars halves = ft::split(x[0], 2048, 1);
    return halves[0] * halves[1];
  });
  both_ways("topk 8 of 128", {{kTokens, 128}}, [](auto& x) { return ft::topk(x[0], 8, -1).values; });
  both_ways("topk 64 of 50304", {{kTokens / 16, 50304}},
            [](auto& x) { return ft::topk(x[0], 64, -1).values; });
  both_ways("topk a quarter", {{kTokens}}, [](auto& x) { return ft::topk(x[0], kTokens / 4, 0).values; });
  both_ways("index_select", {{kTokens, 1024}}, [&](auto& x) { return ft::index_select(x[0], 0, rows); });
  both_ways("index_add", {{kTokens, 1024}, {kTokens, 1024}},
            [&](auto& x) { return ft::index_add(x[0], 0, rows, x[1]); });
  both_ways("embedding of 16 rows", {{16, 1024}}, [&](auto& x) { return ft::embedding(x[0], few); });
  both_ways("batched matmul", {{kTokens / 256, 256, 256}, {kTokens / 256, 256, 256}},
            [](auto& x) { return ft::matmul(x[0], x[1]); });
}

// The file is wide.py's, with a boolean [T, T] for each pattern, so that both programs time the same ones. As
// there, a pattern is built before the timing.
void masks(const char* file) {
  for (const auto& [name, stored] : ft::read_safetensors(file).tensors) {
    const int64_t length = stored.dim(0);
    const auto sees = [length, mask = stored.data<bool>()](int i, int j) { return mask[i * length + j]; };
    const ft::Pattern pattern = ft::Pattern::from_predicate(length, length, sees);
    for (const int64_t dim : {64, 128}) {
      const ft::Shape shape{std::max<int64_t>(1, kTokens / length), length, (gpu ? 2048 : 256) / dim, dim};
      both_ways(name + " D" + std::to_string(dim), {shape, shape, shape},
                [&](auto& x) { return ft::attention(x[0], x[1], x[2], {.pattern = pattern}); });
    }
  }
  const int64_t length = gpu ? 2048 : 512, heads = gpu ? 32 : 4;
  const ft::Shape shape{kTokens / length, length, heads, 64};
  both_ways("learned relative bias D64", {shape, shape, shape, {heads, 2 * length - 1}},
            [&](auto& x) { return ft::attention(x[0], x[1], x[2], {.relative_bias = x[3]}); });
}

// Steps of stacks of blocks on random vectors: a ViT's, a diffusion transformer's with adaLN, and a mixture
// of experts.
void model(const std::string& kind, int64_t batch, int64_t length, int64_t width, int64_t heads, int layers) {
  ft::Parameters all(device, dtype);
  std::vector<ft::Block> blocks;
  std::vector<ft::Linear> modulations;
  std::vector<ft::Experts> experts;
  for (int layer = 0; layer < layers; ++layer) {
    const std::string name = "extra" + std::to_string(layer);
    blocks.emplace_back(all, layer,
                        ft::BlockOptions{.attention = {.width = width,
                                                       .heads = heads,
                                                       .causal = ft::Causal::none,
                                                       .qkv_bias = true,
                                                       .out_bias = true},
                                         .mlp = {.width = width,
                                                 .hidden = kind == "experts" ? 8 : 0,
                                                 .activation = ft::ActivationKind::gelu_erf,
                                                 .bias = true}});
    if (kind == "diffusion") modulations.emplace_back(all, name, width, 6 * width);
    if (kind == "experts")
      experts.emplace_back(all, name, ft::ExpertsOptions{.width = width, .hidden = 2 * width});
  }
  ft::AdamW optimizer(all, {.learning_rate = 1e-4});
  const Tensor input = ft::random::normal({batch, length, width}, 1, dtype, device);
  const Tensor condition = ft::random::normal({batch, 1, width}, 1, dtype, device);
  const ft::Pass pass{.training = true};
  report(
      kind,
      [&] {
        ft::Tape tape;
        Var x = input;
        for (int layer = 0; const ft::Block& b : blocks) {
          if (kind == "diffusion") {
            const Vars m = ft::split(modulations[layer](condition), width, 2);
            x = ft::map(kAddGated, x, m[2],
                        b.attention(ft::map(kModulate, b.attention_norm(x), m[0], m[1]), pass));
            x = ft::map(kAddGated, x, m[5], b.mlp(ft::map(kModulate, b.mlp_norm(x), m[3], m[4]), pass));
          } else if (kind == "experts") {
            x = b.attention.add_to(x, b.attention_norm(x), pass);
            x = experts[layer].add_to(x, b.mlp_norm(x), pass);
          } else {
            x = b(x, pass);
          }
          ++layer;
        }
        tape.backward(ft::mean_squared_error(x, input));
        optimizer.step();
      },
      1);
}

// Different prompts of 32 to 287 tokens. `folder` is from `hf_peer.py save smollm2-135m FOLDER`.
void generate(const char* folder) {
  const auto saved = ft::load_language_model(folder, {.device = device, .dtype = dtype, .frozen = true});
  for (const int count : gpu ? std::vector{32, 256, 1024} : std::vector{8}) {
    std::vector<std::vector<int32_t>> prompts;
    for (int i = 0; i < count; ++i)
      prompts.push_back(ft::random::integers({32 + i * 37 % 256}, 1000).to_vector<int32_t>());
    for (const int tokens : {1, 128})
      report(
          std::to_string(count) + " prompts, " + std::to_string(tokens) + " new",
          [&] { ft::generate_batch(*saved.model, prompts, {.tokens = tokens, .temperature = 1}); }, 1);
  }
}

}  // namespace

int main(int argc, char** argv) {
  const std::string part = argc > 1 ? argv[1] : "ops";
  if (argc != (part == "masks" || part == "generate" ? 3 : std::min(argc, 2))) {
    std::fputs("Usage: wide ops | models | masks MASKS.safetensors | generate FOLDER\n", stderr);
    return 2;
  }
  if (part == "ops") ops();
  if (part == "masks") masks(argv[2]);
  if (part == "generate") generate(argv[2]);
  if (part == "models") {
    model("vision", gpu ? 128 : 2, 197, 768, 12, gpu ? 12 : 2);
    model("diffusion", gpu ? 64 : 2, 256, 1152, 16, gpu ? 8 : 1);
    model("experts", gpu ? 16 : 1, gpu ? 1024 : 512, 768, 12, 2);
  }
}
