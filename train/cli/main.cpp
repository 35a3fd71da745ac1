// The command line. Exit codes: 0, 1 for an error, and 2 for wrong usage.
#include <CLI/CLI.hpp>
#include <climits>

#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"

namespace ft::cli {
namespace {

using Command = int (*)(const Context&);

// Checks a value with one of the library's parsers.
template <class Parse>
CLI::Validator parsed_by(Parse parse, const std::string& description) {
  const auto check = [parse](const std::string& text) -> std::string {
    try {
      parse(text);
      return "";
    } catch (const Error& error) {
      return error.what();
    }
  };
  return {check, description};
}

CLI::Validator at_least(int least) { return CLI::Range(least, INT_MAX).description(""); }

class Parser {
 public:
  Parser() {
    app_.set_version_flag("--version", "flashtape " FLASHTAPE_VERSION);
    app_.require_subcommand(0, 1);
    add_demo();
    add_train();
    add_sample();
    add_eval();
    add_compare();
    add_attend();
    add_bench();
  }

  int run(int argc, char** argv) {
    try {
      app_.parse(argc, argv);
    } catch (const CLI::ParseError& error) {
      return app_.exit(error) == 0 ? 0 : 2;
    }
    if (command_ != nullptr) return command_(Context(args_));
    print_note(app_.help());
    return 2;
  }

 private:
  // A command, with the flags that all of them take.
  CLI::App& add(CLI::App& parent, const char* name, const char* help, Command command) {
    CLI::App& app = *parent.add_subcommand(name, help)->callback([this, command] { command_ = command; });
    const auto common = [](CLI::Option* option) { return option->group("Common options"); };
    common(app.add_option("--device", args_.device, "Default: auto"))
        ->check(CLI::IsMember({"auto", "cpu", "cuda"}));
    common(app.add_option("--dtype", args_.dtype, "Default: bf16 on the GPU, f32 on the CPU"))
        ->check(CLI::IsMember({"f32", "bf16", "f16", "f64"}));
    common(app.add_option("--seed", args_.seed, "Default: 0"));
    common(app.add_option("--threads", args_.threads, "CPU threads; default: all"))
        ->check(CLI::Range(1, 1024));
    common(app.add_option("--memory-limit", args_.memory_limit, "For tensors on the device, as 8GiB"))
        ->check(parsed_by(memory::parse_bytes, ""));
    common(app.add_flag("--deterministic", args_.deterministic, "Repeat bit for bit on the GPU too"));
    common(app.add_flag("--json", args_.json, "One JSON object a line on stdout"));
    return app;
  }

  void add_backends(CLI::App& app, const std::string& names, bool several) {
    CLI::Option* option =
        app.add_option(names, args_.attention, "fused, unfused, tiled, flash2, flash3 or flash3-fp8");
    option->check(parsed_by(parse_backend, ""));
    if (!several) option->expected(1)->allow_extra_args(false);
  }

  void add_count(CLI::App& app, const char* name, std::optional<int>& value, const char* help,
                 int least = 1) {
    app.add_option(name, value, help)->check(at_least(least));
  }

  void add_dropout(CLI::App& app) { app.add_option("--dropout", args_.dropout, "A probability in [0, 1)"); }

  void add_model(CLI::App& app, const std::string& default_preset) {
    app.add_option("--preset", args_.preset, "Default: " + default_preset)
        ->check(CLI::IsMember({"tiny", "small", "gpt2"}));
    add_count(app, "--layers", args_.layers, "Instead of the preset's");
    add_count(app, "--heads", args_.heads, "Instead of the preset's");
    add_count(app, "--width", args_.width, "Instead of the preset's");
    add_dropout(app);
  }

  void add_demo() {
    CLI::App& app = add(app_, "demo", "Train on built-in text with fused and unfused attention", demo);
    add_count(app, "--steps", args_.steps, "For each of the two runs");
  }

  void add_train() {
    CLI::App& app = add(app_, "train", "Train a GPT on text files; the last tenth is held out", train);
    app.add_option("--data", args_.data, "Text files")->required();
    app.add_option("--out", args_.out, "The folder for the model")->required();
    app.add_flag("--overwrite", args_.overwrite, "Replace a model that is already there");
    app.add_option("--tokenizer", args_.tokenizer, "Default: char")->check(CLI::IsMember({"char", "byte"}));
    add_model(app, "tiny");
    add_count(app, "--context", args_.context, "Instead of the preset's");
    add_count(app, "--batch", args_.batch, "Instead of the preset's");
    add_count(app, "--steps", args_.steps, "Instead of the preset's");
    add_count(app, "--warmup", args_.warmup, "Steps over which the learning rate rises", 0);
    add_count(app, "--eval-every", args_.eval_every, "Steps between evaluating and saving; default: 250", 0);
    app.add_option("--learning-rate,--lr", args_.learning_rate, "The peak; it falls to a tenth");
    add_backends(app, "--attention", false);
  }

  void add_sample() {
    CLI::App& app = add(app_, "sample", "Generate text from a saved model", sample);
    app.add_option("--model", args_.model, "A folder that train wrote")->required();
    app.add_option("--prompt", args_.prompt, "The text to continue");
    app.add_option("--tokens", args_.tokens, "How many to generate; default: 500")->check(at_least(0));
    app.add_option("--temperature", args_.temperature, "0 is greedy; default: 0.8")
        ->check(CLI::Range(0.0, 1e6).description(""));
    add_backends(app, "--attention", false);
  }

  void add_eval() {
    CLI::App& app = add(app_, "eval", "The mean loss of a saved model over a whole text", eval);
    app.add_option("--model", args_.model, "A folder that train wrote")->required();
    app.add_option("--data", args_.data, "Text files")->required();
    add_count(app, "--batch", args_.batch, "Windows at a time");
    add_backends(app, "--attention", false);
  }

  void add_compare() {
    CLI::App& app = add(app_, "compare", "Memory and time of a training step with each attention", compare);
    app.add_option("--context", args_.lengths, "Default: 256 512 1024 2048 4096")->check(at_least(1));
    add_model(app, "tiny");
    add_count(app, "--vocab", args_.vocab, "Instead of the preset's");
    add_count(app, "--batch", args_.batch, "Default: 1");
    add_backends(app, "--attention", true);
  }

  void add_attend() {
    CLI::App& app = add(app_, "attend", "One attention call on safetensors files", attend);
    app.add_option("IN", args_.in, "Has q, k and v; and may have do, cu_seqlens_q and cu_seqlens_k")
        ->required();
    app.add_option("OUT", args_.out, "Gets o; m and l when fused; dq, dk and dv if IN has do")->required();
    const auto set_causal = [this](const CLI::results_t& given) {
      args_.causal = given.empty() || given[0].empty() ? "bottom-right" : given[0];
      return args_.causal == "bottom-right" || args_.causal == "top-left";
    };
    app.add_option("--causal", set_causal, "Aligned bottom-right, or top-left if that follows")
        ->expected(0, 1);
    app.add_option("--scale", args_.scale, "Default: 1 / sqrt(D)");
    app.add_option("--window", args_.window, "Keys to the left and to the right; -1 is unbounded")
        ->expected(2)
        ->allow_extra_args(false);
    app.get_option("--dtype")->description("Default: the file's");
    add_dropout(app);
    add_backends(app, "--attention", false);
  }

  void add_bench() {
    CLI::App& bench =
        *app_.add_subcommand("bench", "Time attention, or a training step")->require_subcommand(1);
    CLI::App& attention =
        add(bench, "attention", "Forward and backward over a grid of shapes", bench_attention);
    attention.add_option("--seq", args_.lengths, "Sequence lengths")->check(at_least(1));
    attention.add_option("--dim", args_.dims, "Head sizes; default: 64 128")->check(CLI::Range(1, 256));
    add_count(attention, "--batch", args_.batch, "Default: 16,384 tokens on the GPU, 4,096 on the CPU");
    add_count(attention, "--heads", args_.heads, "Default: a width of 2,048 on the GPU, 256 on the CPU");
    attention.add_option("--calls", args_.calls, "In the CUDA graph; default: 10")->check(at_least(1));
    add_dropout(attention);
    add_backends(attention, "--backends,--attention", true);

    CLI::App& step =
        add(bench, "step", "Forward, backward, clipping and AdamW, with biases and no dropout", bench_step);
    add_model(step, "gpt2");
    add_count(step, "--context", args_.context, "Instead of the preset's");
    add_count(step, "--vocab", args_.vocab, "Instead of the preset's");
    add_count(step, "--batch", args_.batch, "Instead of the preset's");
    step.add_option("--repeats", args_.repeats, "Default: 7")->check(at_least(1));
    add_backends(step, "--backend,--attention", false);
  }

  CLI::App app_{"Flashtape trains small transformers, and shows what flash attention saves.", "flashtape"};
  Arguments args_;
  Command command_ = nullptr;
};

}  // namespace
}  // namespace ft::cli

int main(int argc, char** argv) {
  try {
    return ft::cli::Parser().run(argc, argv);
  } catch (const std::exception& error) {
    ft::cli::clear_progress();
    const bool no_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
    std::fprintf(stderr, "flashtape: %s\n", no_memory ? "out of memory" : error.what());
    return 1;
  }
}
