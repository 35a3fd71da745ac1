// The program's commands. main.cpp fills Arguments from the command line; each command is a thin call into
// the library.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "flashtape/flashtape.h"

namespace ft::cli {

// What is left unset takes the preset's value, or the command's default.
struct Arguments {
  std::string device = "auto";
  std::string dtype, memory_limit;
  std::vector<std::string> attention;
  std::optional<int> threads;
  uint64_t seed = 0;
  bool json = false;
  bool deterministic = false;

  std::string preset;
  std::optional<int> layers, heads, width, context, vocab, batch;
  std::optional<double> dropout;

  // train, eval and sample
  std::vector<std::string> data;
  std::string out, model, prompt;
  std::string tokenizer = "char";
  std::optional<int> steps, warmup, eval_every;
  std::optional<double> learning_rate;
  bool overwrite = false;
  int tokens = 500;
  double temperature = 0.8;

  // compare and bench
  std::vector<int> lengths;
  std::vector<int> dims{64, 128};
  int repeats = 7;
  int calls = 10;

  // attend
  std::string in, causal;
  std::optional<double> scale;
  std::vector<int64_t> window;
};

// Applies the flags for the process, and resolves the rest.
struct Context {
  explicit Context(const Arguments& given);

  GptConfig model(std::string_view default_preset) const;
  TrainOptions recipe(std::string_view default_preset) const;
  std::vector<Backend> backends(const std::vector<Backend>& by_default) const;
  Backend backend() const { return backends({Backend::fused}).front(); }
  // The texts of --data, one after another.
  std::string text() const;

  const Arguments& args;
  Device device;
  DType dtype;  // by default, bf16 on the GPU and f32 on the CPU
};

// Each returns the program's exit code.
int demo(const Context& context);
int train(const Context& context);
int sample(const Context& context);
int eval(const Context& context);
int compare(const Context& context);
int attend(const Context& context);
int bench_attention(const Context& context);
int bench_step(const Context& context);

}  // namespace ft::cli
