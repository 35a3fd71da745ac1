// The command line. Exit codes: 0, 1 for an error, and 2 for wrong usage.
#include <CLI/CLI.hpp>
#include <csignal>
#include <cstring>
#include <thread>

#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/flag_checks.h"
#include "flashtape/train/cli/out_of_memory.h"
#include "flashtape/train/cli/output.h"
#include "flashtape/train/cli/program.h"
#include "flashtape/train/run/prepare.h"
#include "flashtape/train/run/settings_table.h"

namespace ft::cli {
namespace {

using detail::Setting;
using Command = int (*)(const Context&);

const std::string kModel =
    "preset depth form layers heads kv_heads width hidden vocab bias tied norm positions activation qkv_bias "
    "qk_norm windows "
    "dropout batch accumulate optimizer";
const std::string kFineTuning = " init lora lora_alpha lora_targets base";

constexpr const char* kGettingStarted = R"(Getting started:
  flashtape demo
  flashtape train --data my.txt --preset modern --minutes 2 --out runs/mine
  flashtape sample --model runs/mine --prompt "The "

`flashtape SUBCOMMAND --help` lists a subcommand's flags, with examples.
In a source checkout, `./run` builds and runs flashtape, and `./run lesson` lists the lessons.)";

// Replaces the help of a shared flag, for a command in which its meaning or its default differs.
CLI::Option* set_help(CLI::App& app, const char* flag, const char* help) {
  return app.get_option(flag)->description(help);
}

// A setting's help, with the default that a task's recipe gives it in place of the GPT's.
template <class T>
std::string help_for_task(const Setting& setting, const std::optional<T>& by_recipe) {
  const std::string help = setting.help;
  if (!by_recipe) return setting.help;
  return help.substr(0, help.find("; default")) + "; default: " + detail::to_text(Json(*by_recipe));
}

// As the launchers tell it, so that no job has to be joined for a message.
bool is_later_rank() {
  return detail::environment("OMPI_COMM_WORLD_RANK",
                             detail::environment("PMI_RANK", detail::environment("SLURM_PROCID", "0"))) !=
         "0";
}

class Parser {
 public:
  Parser(const std::string& name, const Task* task)
      : app_(task != nullptr ? task->name
                             : "Flashtape trains small transformers, and shows what flash attention saves.",
             name),
        has_task_(task != nullptr) {
    args_.task = task;
    if (task != nullptr) task_defaults_.record(task->recipe);
    app_.set_version_flag("--version", "flashtape " FLASHTAPE_VERSION);
    app_.require_subcommand(0, 1);
    if (task == nullptr) add_demo();
    add_train();
    if (task == nullptr) {
      add_sample();
      add_chat();
      add_eval();
      add_tokenize();
      add_export();
    }
    add_report();
    add_compare();
    add_plan();
    if (task == nullptr) add_attend();
    add_bench();
    if (task == nullptr) app_.footer(kGettingStarted);  // Last, or the subcommands would inherit it.
    check_all_values(app_);
  }

  // Only train joins the other ranks of a job, and it then sets `group`.
  int run(int argc, char** argv, Group& group) {
    Settings settings;
    try {
      app_.parse(argc, argv);
      settings = args_.settings.over(args_.config.empty() ? Settings() : Settings::load(args_.config));
      if (command_ == train && !settings.out) throw CLI::RequiredError("--out");
      if (command_ == train && !settings.data && !args_.resume && !has_task_)
        throw CLI::RequiredError("--data");
    } catch (const CLI::ParseError& error) {
      if (app_.got_subcommand("train") && is_later_rank()) return 0;  // rank 0 says it
      std::ostringstream message;                                     // it may repeat an argument
      const int code = app_.exit(error, std::cout, message);
      print_note(message.str().substr(0, message.str().rfind('\n')));
      return code == 0 ? 0 : 2;
    }
    if (command_ == train) group = Group::world();
    if (command_ == nullptr) {
      print_note(app_.help());
      return 2;
    }
    if (command_ == tokenize || command_ == export_command || command_ == report)
      settings.device = settings.device.value_or("cpu");
    const auto apply = [&] {
      std::optional<memory::DryRun> dry_run;  // so that plan takes --device cuda with no GPU
      if (command_ == plan) dry_run.emplace();
      return settings.apply();
    };
    const Context context(args_, settings, apply());
    if (command_ != train) print_note(detail::describe_device_choice(settings));  // a run says it itself
    const int code = command_(context);
    if (code != 0 || output_error() == 0) return code;
    require(output_error() == EPIPE, "cannot write to standard output: ", std::strerror(output_error()));
    return 128 + SIGPIPE;
  }

 private:
  template <class T>
  static void add_setting(CLI::App& app, const Setting& setting, const std::string& help,
                          std::optional<T>& value) {
    constexpr std::array kGroups{"Data", "Model", "Recipe", "Run", "Common options"};  // as Setting::Kind
    std::string name = setting.name;
    std::replace(name.begin(), name.end(), '_', '-');
    const auto set = [&value, setting, name](const T& given) {
      try {
        setting.check(value.emplace(given));
      } catch (const Error& error) {
        throw CLI::ValidationError("--" + name, error.what());
      }
    };
    const char* alias = name == "learning-rate" ? ",--lr" : name == "attention" ? ",--backend" : "";
    CLI::Option* option = nullptr;
    if constexpr (std::is_same_v<T, bool>) {
      option = app.add_flag_function(
          "--" + name + ",!--no-" + name, [set](int64_t n) { set(n > 0); }, help);
    } else {
      option = app.add_option_function<T>("--" + name + alias, set, help);
    }
    if (!setting.choices.empty()) option->type_name(std::string(setting.choices));
    if (setting.kind == Setting::machine || app.get_name() == "train") option->group(kGroups[setting.kind]);
  }

  // A command, with the settings that all of them take and those that `names` lists; "*" is all.
  CLI::App& add(CLI::App& parent, const char* name, const char* help, Command command,
                const std::string& names) {
    CLI::App& app = *parent.add_subcommand(name, help)->callback([this, command] { command_ = command; });
    detail::for_each_setting([&](const Setting& setting, auto field) {
      if (has_task_ &&
          (!setting.applies_to_a_task() || (std::string(setting.name).starts_with("init") && names != "*")))
        return;
      const bool listed = (" " + names + " ").find(detail::join(' ', setting.name, ' ')) != std::string::npos;
      if (listed || names == "*" || setting.kind == Setting::machine)
        add_setting(app, setting, help_for_task(setting, task_defaults_.*field), args_.settings.*field);
    });
    app.add_flag("--json", args_.json, "Print results as JSON Lines on stdout")->group("Common options");
    return app;
  }

  // Ends a command's help with examples. A task's program has other flags, so it gets none.
  void add_examples(CLI::App& app, std::initializer_list<const char*> examples) const {
    std::string footer = examples.size() == 1 ? "Example:" : "Examples:";
    for (const char* example : examples) footer += detail::join("\n  flashtape ", example);
    if (!has_task_) app.footer(footer);
  }

  void add_backends(CLI::App& app, const std::string& names, const std::string& by_default) {
    app.add_option(names, args_.backends,
                   "Attention backends: fused unfused tiled flash2 flash3 flash3-fp8; default: " + by_default)
        ->check(parsed_by(parse_backend, ""));
  }

  void add_overwrite(CLI::App& app) {
    app.add_flag("--overwrite", args_.overwrite, "Let an output replace a file of another kind");
  }

  void add_model_folder(CLI::App& app) {
    app.add_option("--model", args_.model,
                   "Model to load: a run's folder, a Hugging Face folder, or ORG/NAME on the hub")
        ->required();
    set_help(app, "--tokenizer", "A tokenizer.json to use; default: the model's own tokenizer");
  }

  void add_demo() {
    CLI::App& app =
        add(app_, "demo", "Train a small GPT with fused and with unfused attention, and compare the two",
            demo, "steps");
    set_help(app, "--steps", "Number of optimiser steps for each of the two models; default: 1200");
    add_examples(app, {"demo --steps 300"});
  }

  void add_train() {
    CLI::App& app =
        add(app_, "train",
            has_task_ ? "Train the model" : "Train a GPT from scratch, or fine-tune a model on text or chats",
            train, "*");
    if (has_task_) set_help(app, "--init", "Start from the weights in a run's folder or a safetensors file");
    app.add_option("--config", args_.config, "Read settings from this JSON file; flags override it");
    CLI::Option* resume =
        app.add_flag("--resume", args_.resume, "Continue the run in --out, with its settings");
    app.add_flag("--overwrite", args_.overwrite, "Replace the run in --out")->excludes(resume);
    app.add_option("--trace", args_.trace, "Write a Perfetto trace of the first three steps to this file");
    app.add_flag("--find-nan", args_.find_nan, "Stop at the first op that makes a NaN, and name it (slow)");
    app.add_option("--stop-at", args_.stop_at, "Save and exit after this step")->check(at_least(1));
    add_examples(
        app,
        {"train --data my.txt --preset modern --minutes 2 --out runs/mine",
         "train --init HuggingFaceTB/SmolLM2-135M-Instruct --data chats.jsonl --lora 16 --out runs/tuned"});
  }

  // The three defaults are for the help. `filters` is that of top-k, top-p, min-p and the penalty.
  void add_sampling_flags(CLI::App& app, const std::string& tokens, const std::string& temperature,
                          const std::string& filters = "off") {
    set_help(app, "--seed", "Random seed; default: a new one, which is printed");
    const auto within = [](double least, double most) { return CLI::Range(least, most).description(""); };
    app.add_option("--tokens", args_.tokens, "Maximum number of tokens to generate; default: " + tokens)
        ->check(at_least(0));
    app.add_option("--temperature", args_.temperature,
                   "Sampling temperature (0 is greedy); default: " + temperature)
        ->check(within(0, 1e6));
    app.add_option("--top-k", args_.top_k, "Sample from the K likeliest tokens; default: " + filters)
        ->check(at_least(0));
    app.add_option("--top-p", args_.top_p,
                   "Sample from the likeliest tokens whose probabilities sum to P; default: " + filters)
        ->check(within(1e-9, 1));
    app.add_option("--min-p", args_.min_p,
                   "Sample from tokens at least P times as likely as the likeliest; default: " + filters)
        ->check(within(0, 1));
    app.add_option("--repetition-penalty", args_.repetition_penalty,
                   "Penalty on tokens already in the text (above 1 avoids repeats); default: " + filters)
        ->check(within(1e-3, 1e3));
  }

  void add_sample() {
    CLI::App& app =
        add(app_, "sample", "Generate text from a model", sample, "tokenizer base attention graph");
    add_model_folder(app);
    app.add_option("--prompt", args_.prompts, "Text to continue; may be repeated")->allow_extra_args(false);
    app.add_option("--prompt-file", args_.prompt_files, "Use this file's text as a prompt; may be repeated")
        ->allow_extra_args(false);
    app.add_option("--samples", args_.samples, "Number of samples for each prompt; default: 1")
        ->check(CLI::Range(1, 65536).description(""));
    add_sampling_flags(app, "500", "0.8");
    app.add_option("--stop", args_.stop_strings, "End a sample before this text; may be repeated")
        ->allow_extra_args(false);
    app.add_flag("--stop-at-end", args_.stop_at_end, "End a sample at the model's end-of-sequence tokens");
    add_examples(app, {"sample --model runs/mine --prompt \"The \" --tokens 200 --top-p 0.9"});
  }

  void add_chat() {
    CLI::App& app = add(app_, "chat", "Chat with an instruction-tuned model in the terminal", chat,
                        "tokenizer base attention context graph");
    add_model_folder(app);
    set_help(app, "--context",
             "Maximum tokens of conversation to keep; default: the model's context, up to 8192");
    app.add_option("--system", args_.system, "System message; default: from the model's template");
    app.add_option("--prompt", args_.message, "Reply to this one message and exit, instead of reading stdin");
    app.add_option("--chat-format", args_.settings.chat_format,
                   "Chat format; default: from the model's template")
        ->check(CLI::IsMember(ChatFormat::names()) | CLI::IsMember({"plain"}));
    add_sampling_flags(app, "2048", "the model's generation config, or 0", "the model's, or off");
    add_examples(app, {"chat --model HuggingFaceTB/SmolLM2-135M-Instruct",
                       "chat --model runs/tuned --prompt \"Who are you?\""});
  }

  void add_eval() {
    CLI::App& app =
        add(app_, "eval", "Measure a model's loss and perplexity on text, or on the replies in chats", eval,
            "data encoding text_field token_bits chat_format tokenizer base context batch attention pack");
    app.add_flag("--each", args_.each,
                 "Print each document's or chat's log-probability, instead of the mean loss");
    add_model_folder(app);
    set_help(app, "--data",
             "Data to score: text files, JSON Lines (text or chats), token files (.bin) or folders")
        ->required();
    set_help(app, "--context", "Sequence length, in tokens; default: the model's context");
    set_help(app, "--batch", "Batch size, in sequences; default: as many as fit in 4096 tokens");
    add_examples(app, {"eval --model runs/mine --data test.txt"});
  }

  void add_tokenize() {
    CLI::App& app =
        add(app_, "tokenize", "Encode text into a token file for training, or print its token ids", tokenize,
            "data encoding text_field tokenizer vocab");
    set_help(app, "--data", "Text to encode: text files, JSON Lines or folders")->required();
    set_help(app, "--tokenizer", "Tokenizer: char, byte, bpe, a tokenizer.json or a model's folder")
        ->required();
    set_help(app, "--vocab", "Vocabulary size for --tokenizer bpe; default: 4096");
    app.add_option("--out", args_.out,
                   "Write the token file NAME.bin, and NAME.tokenizer.json; default: print the ids");
    app.add_flag("--overwrite", args_.overwrite, "Replace the output files if they exist");
    add_examples(app, {"tokenize --tokenizer bpe --vocab 8192 --data corpus/ --out corpus.bin"});
  }

  void add_export() {
    CLI::App& app = add(app_, "export", "Export a model for transformers, llama.cpp or PEFT", export_command,
                        "tokenizer base");
    add_model_folder(app);
    set_help(app, "--dtype", "Precision to load in, which must be f32; see --weights for the output's");
    app.add_option("--out", args_.out, "Folder to write, or for GGUF, the file NAME.gguf")->required();
    app.add_option("--format", args_.format,
                   "Output format (hf and gguf merge any LoRA adapter; peft writes it alone); default: hf")
        ->check(CLI::IsMember({"hf", "gguf", "peft"}));
    app.add_option("--weights", args_.weights, "Precision to write (q8_0 is for GGUF only); default: f32")
        ->check(CLI::IsMember({"f32", "bf16", "f16", "q8_0"}));
    app.add_flag("--overwrite", args_.overwrite, "Replace the model and tokenizer files at --out");
    add_examples(app, {"export --model runs/mine --weights bf16 --out mine-hf",
                       "export --model runs/mine --format gguf --weights q8_0 --out mine.gguf"});
  }

  void add_report() {
    CLI::App& app =
        *app_.add_subcommand("report", "Plot the loss curves of runs, by time and by step")->callback([this] {
          command_ = report;
        });
    app.add_option("RUN", args_.runs, "Folders of the runs to plot")->required();
    app.add_option("--out", args_.out, "HTML file to write; default: report.html, unless --svg is given");
    app.add_option("--svg", args_.svg, "Write the chart of loss against time to this SVG file");
    add_overwrite(app);
    add_examples(app, {"report runs/modern runs/speedrun --out curves.html"});
  }

  void add_compare() {
    CLI::App& app =
        add(app_, "compare", "Measure a training step's memory and time with each attention backend", compare,
            kModel + kFineTuning + " data encoding text_field graph");
    const std::string lengths = has_task_ ? "1, 2, 4 and 8 times the recipe's" : "256 512 1024 2048 4096";
    app.add_option("--context", args_.lengths, "Sequence lengths; default: " + lengths)->check(at_least(1));
    if (!has_task_) {
      set_help(app, "--data", "Text to draw the batches from; default: random tokens");
      set_help(app, "--batch", "Batch size, in sequences; default: 1");
    }
    add_backends(app, "--attention", "fused unfused");
    add_recomputes(app, "none");
    app.add_option("--report", args_.report, "Also write a page of charts to this HTML file");
    app.add_option("--svg", args_.svg, "Also plot peak memory against sequence length to this SVG file");
    app.add_option("--axes", args_.axes, "Axes of that plot; default: log")
        ->check(CLI::IsMember({"linear", "log"}));
    app.add_option("--csv", args_.csv, "Also write the table to this CSV file");
    add_overwrite(app);
    add_examples(app, {"compare --context 256 1024 4096 --report memory.html"});
  }

  void add_recomputes(CLI::App& app, const std::string& by_default) {
    app.add_option("--recompute", args_.recomputes,
                   "Activation recomputation modes: none qkv block; default: " + by_default)
        ->check(parsed_by(parse_recompute, ""));
  }

  void add_plan() {
    CLI::App& app = add(app_, "plan", "Predict a training step's memory without running it (needs no GPU)",
                        plan, kModel + kFineTuning + " context fp8 fp8_width tensor ring shard");
    app.add_option("--ranks", args_.ranks,
                   "Plan for one rank of a job with this many; default: --tensor times --ring")
        ->check(at_least(1));
    set_help(app, "--tensor", "Ranks that split each layer's heads and hidden units; default: 1");
    set_help(app, "--ring", "Ranks that split each sequence (ring attention); default: 1");
    set_help(app, "--shard", "Shard the optimiser's state across ranks (ZeRO-1); default: off");
    app.add_option("--budget", args_.budget,
                   "Memory to fit in, such as 24GiB; default: the device's free memory")
        ->check(parsed_by(memory::parse_bytes, ""));
    add_backends(app, "--attention", "fused unfused");
    add_recomputes(app, "all three");
    app.add_flag("--tape", args_.tape,
                 "Instead, list the tape's ops and saved tensors, for the first backend and mode")
        ->excludes("--json");
    app.add_option("--dot", args_.dot, "Like --tape, but write a graph to this Graphviz file");
    add_overwrite(app);
    add_examples(app, {"plan --preset gpt2 --device cuda --budget 24GiB", "plan --layers 1 --tape"});
  }

  // For the commands that call attention with no model.
  void add_score_flags(CLI::App& app) {
    set_help(app, "--dropout", "Dropout on the attention probabilities; default: 0");
    app.add_option("--softcap", args_.softcap, "Cap the scores at C, as C tanh(score / C); default: no cap");
    app.add_option("--window", args_.window,
                   "Sliding window: keys to the LEFT and RIGHT (-1 is no limit); default: -1 -1")
        ->expected(2)
        ->allow_extra_args(false);
  }

  void add_attend() {
    CLI::App& app = add(app_, "attend", "Run one attention call on tensors from a safetensors file", attend,
                        "dropout attention");
    app.add_option("IN", args_.in,
                   "Input file with q, k, v [B, T, H, D], and optionally do (the gradient of o), mask, bias, "
                   "alibi_slopes, cu_seqlens_q and cu_seqlens_k")
        ->required();
    app.add_option("OUT", args_.out,
                   "Output file, for o; softmax's m and l if fused; dq, dk, dv and dbias if IN has do")
        ->required();
    const auto set_causal = [this](const CLI::results_t& given) {
      args_.causal = given.empty() || given[0].empty() ? "bottom-right" : given[0];
      return args_.causal == "bottom-right" || args_.causal == "top-left";
    };
    app.add_option("--causal", set_causal,
                   "Apply a causal mask, aligned bottom-right unless you add top-left")
        ->expected(0, 1);
    app.add_option("--scale", args_.scale, "Scale of the attention scores; default: 1 / sqrt(head size)");
    add_score_flags(app);
    set_help(app, "--dtype", "Precision to compute in; default: that of the input file");
    add_overwrite(app);
    add_examples(app, {"attend in.safetensors out.safetensors --causal top-left --window 512 -1"});
  }

  void add_kernel_benchmarks(CLI::App& bench) {
    CLI::App& attention =
        add(bench, "attention", "Time attention's forward and backward passes over a grid of shapes",
            bench_attention, "batch heads kv_heads dropout");
    attention
        .add_option("--seq", args_.lengths, "Sequence lengths; default: 1024 4096 16384 (CPU: 256 1024 4096)")
        ->check(at_least(1));
    attention.add_option("--dim", args_.dims, "Head sizes; default: 64 128")->check(CLI::Range(1, 256));
    set_help(attention, "--batch", "Batch size; default: 16384 / sequence length (CPU: 4096 / length)");
    set_help(attention, "--heads", "Number of query heads; default: 2048 / head size (CPU: 256 / head size)");
    attention.add_option("--calls", args_.calls, "Calls in each timed CUDA graph; default: 10")
        ->check(at_least(1));
    attention
        .add_option("--mask", args_.mask,
                    "Instead of a causal mask, hide a quarter of the keys or add a shared [T, T] bias")
        ->check(CLI::IsMember({"padding", "bias"}));
    attention.add_flag("--alibi", args_.alibi, "Add ALiBi position biases");
    attention.add_option("--packed", args_.packed, "Pack sequences of random lengths from MIN to MAX")
        ->expected(2)
        ->check(at_least(1));
    attention
        .add_option("--in", args_.in, "Time the q, k and v in this safetensors file, instead of the grid")
        ->excludes("--seq", "--dim", "--batch", "--heads", "--kv-heads", "--packed");
    add_score_flags(attention);
    add_backends(attention, "--backends,--attention", "fused");
    add_examples(attention, {"bench attention --seq 1024 --dim 64 --attention fused unfused"});

    CLI::App& decode =
        add(bench, "decode", "Time one token's attention over a KV cache, against a plain memory copy",
            bench_decode, "heads kv_heads attention");
    set_help(decode, "--heads", "Number of query heads; default: 32");
    set_help(decode, "--kv-heads", "Number of KV heads; default: 8, or --heads if that is fewer");
    decode.add_option("--batch", args_.batches, "Batch sizes; default: 1 64")->check(at_least(1));
    decode.add_option("--page-size", args_.page_sizes,
                      "Tokens per cache page (0 is unpaged); default: 0 16 64");
    decode.add_option("--dim", args_.dims, "Head sizes; default: 64 128")->check(CLI::Range(1, 256));
    decode.add_option("--cache", args_.cache, "Size of the KV cache, which sets its length; default: 1GiB")
        ->check(parsed_by(memory::parse_bytes, ""));
    add_examples(decode, {"bench decode --batch 1 --dim 128 --cache 256MiB"});
  }

  void add_generation_benchmark(CLI::App& bench) {
    CLI::App& app = add(bench, "generate", "Measure a model's tokens per second after a 32-token prompt",
                        bench_generate, "tokenizer base attention batch graph");
    add_model_folder(app);
    set_help(app, "--batch", "Number of sequences to generate at once; default: 1");
    add_sampling_flags(app, "128", "0");
    set_help(app, "--tokens", "Number of tokens to generate per sequence; default: 128")->check(at_least(2));
    app.add_option("--repeats", args_.repeats, "Number of timed rounds; default: 7")->check(at_least(1));
    add_examples(app, {"bench generate --model HuggingFaceTB/SmolLM2-135M --batch 8"});
  }

  void add_bench() {
    CLI::App& bench =
        *app_.add_subcommand("bench", has_task_ ? "Time a training step"
                                                : "Time attention, decoding, generation or a training step")
             ->require_subcommand(1);
    if (!has_task_) add_kernel_benchmarks(bench);
    if (!has_task_) add_generation_benchmark(bench);
    CLI::App& step =
        add(bench, "step", "Time a training step: forward, backward, clipping and the optimiser", bench_step,
            kModel + kFineTuning + " context attention recompute graph fp8 fp8_width");
    if (!has_task_) {
      set_help(step, "--preset", "Model size and hyperparameters, which other flags override; default: gpt2");
      set_help(step, "--bias", "Use biases in linear layers and layer norms; default: on for --form gpt2");
      set_help(step, "--dropout", "Dropout probability; default: 0");
    }
    step.add_option("--repeats", args_.repeats,
                    "Number of timed rounds (0 times only the first step); default: 7")
        ->check(at_least(0));
    step.add_flag("--profile", args_.profile, "Print the time of each op, instead of the whole step's");
    step.add_option("--trace", args_.trace, "Also write a Perfetto trace of one step to this file");
    add_overwrite(step);
    add_examples(step, {"bench step --preset tiny --profile"});
    add_examples(bench, {"bench attention --seq 1024", "bench step --preset tiny"});
  }

  CLI::App app_;
  bool has_task_;
  Settings task_defaults_;
  Arguments args_;
  Command command_ = nullptr;
};

}  // namespace

int run_program(int argc, char** argv, const Task* task) {
  const std::string name =
      task != nullptr && argc > 0 ? std::filesystem::path(argv[0]).filename().string() : "flashtape";
  std::signal(SIGXFSZ, SIG_IGN);  // a limit on file sizes is then an error like a full disk
  explain_out_of_memory_in_destructors();
  Group group;
  try {
    return Parser(name, task).run(argc, argv, group);
  } catch (const std::exception& error) {
    // If every rank has this error, rank 0 ends the job before the others repeat it.
    if (group.rank() > 0) std::this_thread::sleep_for(std::chrono::seconds(2));
    const std::string who = group.rank() > 0 ? detail::join(", rank ", group.rank()) : "";
    if (dynamic_cast<const std::bad_alloc*>(&error) != nullptr) {
      print_out_of_memory();
    } else {
      print_note(detail::join(name, who, ": ", error.what()));
    }
    if (group.size() > 1) group.abort(1);
    return 1;
  }
}

}  // namespace ft::cli

int ft::program_main(int argc, char** argv, const Task& task) { return cli::run_program(argc, argv, &task); }
