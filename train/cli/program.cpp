// The command line. Exit codes: 0, 1 for an error, and 2 for wrong usage.
#include <CLI/CLI.hpp>
#include <climits>
#include <csignal>
#include <cstring>
#include <thread>

#include "flashtape/train/cli/commands.h"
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

// Returns what is wrong with a flag's value, or "". CLI11 alone takes an empty value, as from a shell
// variable that was never set, for 0, and reads a leading zero as octal.
std::string check_value(std::string& text, bool is_number) {
  if (text.find_first_not_of(" \t") == std::string::npos) return "its value is empty";
  if (!is_number) return "";
  const size_t first_digit = std::min(text.find_first_not_of(" +-"), text.size());
  while (text[first_digit] == '0' && std::isdigit(static_cast<unsigned char>(text[first_digit + 1])) != 0)
    text.erase(first_digit, 1);
  return std::isfinite(std::strtod(text.c_str(), nullptr)) ? "" : "expected a finite number, got " + text;
}

// Puts that check on every flag that takes a value, in a command and all that are under it.
void check_all_values(CLI::App& command) {
  for (CLI::Option* option : command.get_options()) {
    const bool takes_any_text =
        option->check_lname("prompt") || option->check_lname("system") || option->check_lname("stop");
    if (option->get_expected_min() == 0 || takes_any_text) continue;
    const std::string type = option->get_type_name();
    const bool is_number = type.starts_with("INT") || type.starts_with("UINT") || type.starts_with("FLOAT");
    option->transform(
        CLI::Validator([is_number](std::string& text) { return check_value(text, is_number); }, ""));
  }
  for (CLI::App* subcommand : command.get_subcommands({})) check_all_values(*subcommand);
}

// A setting's help, with the default that a task's recipe gives it in place of the GPT's.
template <class T>
std::string help_for_task(const Setting& setting, const std::optional<T>& by_recipe) {
  const std::string help = setting.help;
  if (!by_recipe) return setting.help;
  const std::string meaning = help.substr(0, std::min(help.find("; default"), help.find("Default")));
  return meaning + (meaning.empty() ? "Default: " : "; default: ") + detail::to_text(Json(*by_recipe));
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
    check_all_values(app_);
  }

  int run(int argc, char** argv, const Group& group) {
    Settings settings;
    try {
      app_.parse(argc, argv);
      settings = args_.settings.over(args_.config.empty() ? Settings() : Settings::load(args_.config));
      if (command_ == train && !settings.out) throw CLI::RequiredError("--out");
      if (command_ == train && !settings.data && !args_.resume && !has_task_)
        throw CLI::RequiredError("--data");
    } catch (const CLI::ParseError& error) {
      if (group.rank() > 0) return 0;  // rank 0 says it
      std::ostringstream message;      // it may repeat an argument
      const int code = app_.exit(error, std::cout, message);
      print_note(message.str().substr(0, message.str().rfind('\n')));
      return code == 0 ? 0 : 2;
    }
    require(group.size() == 1 || command_ == train, "only train runs on several ranks");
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
          (!setting.applies_to_a_task() || (setting.name == std::string("init") && names != "*")))
        return;
      const bool listed = (" " + names + " ").find(detail::join(' ', setting.name, ' ')) != std::string::npos;
      if (listed || names == "*" || setting.kind == Setting::machine)
        add_setting(app, setting, help_for_task(setting, task_defaults_.*field), args_.settings.*field);
    });
    app.add_flag("--json", args_.json, "One JSON object a line on stdout")->group("Common options");
    return app;
  }

  void add_backends(CLI::App& app, const std::string& names) {
    app.add_option(names, args_.backends, "Of fused, unfused, tiled, flash2, flash3 and flash3-fp8")
        ->check(parsed_by(parse_backend, ""));
  }

  void add_model_folder(CLI::App& app) {
    app.add_option("--model", args_.model, "A run's folder, a Hugging Face folder, or ORG/NAME on the hub")
        ->required();
    app.get_option("--tokenizer")->description("A tokenizer.json, instead of the model's");
  }

  void add_demo() {
    add(app_, "demo", "Train on built-in text with fused and unfused attention", demo, "steps");
  }

  void add_train() {
    CLI::App& app =
        add(app_, "train",
            has_task_ ? "Train the model" : "Train a GPT from scratch, or fine-tune a model on text or chats",
            train, "*");
    if (has_task_)
      app.get_option("--init")->description("Start from the weights in a run's folder or a safetensors file");
    app.add_option("--config", args_.config, "A JSON file of settings, which flags override");
    CLI::Option* resume =
        app.add_flag("--resume", args_.resume, "Continue the run in --out, with its settings");
    app.add_flag("--overwrite", args_.overwrite, "Replace the run in --out")->excludes(resume);
    app.add_option("--trace", args_.trace, "Write the first three steps' ops and memory, for Perfetto");
    app.add_flag("--find-nan", args_.find_nan, "Stop at the first op that makes a NaN, and name it; slow");
    app.add_option("--stop-at", args_.stop_at, "Save and exit after this step")->check(at_least(1));
  }

  // The two defaults are for the help.
  void add_sampling_flags(CLI::App& app, const std::string& tokens, const std::string& temperature) {
    const auto within = [](double least, double most) { return CLI::Range(least, most).description(""); };
    app.add_option("--tokens", args_.tokens, "The most to generate; default: " + tokens)->check(at_least(0));
    app.add_option("--temperature", args_.temperature, "0 is greedy; default: " + temperature)
        ->check(within(0, 1e6));
    app.add_option("--top-k", args_.top_k, "Draw among this many of the likeliest")->check(at_least(0));
    app.add_option("--top-p", args_.top_p, "Draw among the likeliest that have this much probability")
        ->check(within(1e-9, 1));
    app.add_option("--min-p", args_.min_p,
                   "Draw among those with this share of the likeliest one's probability")
        ->check(within(0, 1));
    app.add_option("--repetition-penalty", args_.repetition_penalty,
                   "Over 1, makes the tokens that the text has less likely")
        ->check(within(1e-3, 1e3));
  }

  void add_sample() {
    CLI::App& app =
        add(app_, "sample", "Generate text from a model", sample, "tokenizer base attention graph");
    add_model_folder(app);
    app.add_option("--prompt", args_.prompts, "The text to continue; repeat the flag for several")
        ->allow_extra_args(false);
    app.add_option("--prompt-file", args_.prompt_files,
                   "A file whose whole text is a prompt; may be repeated")
        ->allow_extra_args(false);
    app.add_option("--samples", args_.samples, "For each prompt; default: 1")
        ->check(CLI::Range(1, 65536).description(""));
    add_sampling_flags(app, "500", "0.8");
    app.add_option("--stop", args_.stop_strings, "End a sample before this text; may be repeated")
        ->allow_extra_args(false);
    app.add_flag("--stop-at-end", args_.stop_at_end, "Stop at the model's end tokens");
  }

  void add_chat() {
    CLI::App& app = add(app_, "chat", "Talk with a model that was trained to chat", chat,
                        "tokenizer base attention context graph");
    add_model_folder(app);
    app.get_option("--context")
        ->description("The most tokens to remember; default: the model's, up to 8,192");
    app.add_option("--system", args_.system, "The system message; default: that of the model's template");
    app.add_option("--prompt", args_.message,
                   "Reply to this one message, instead of to each line of the input");
    app.add_option("--chat-format", args_.settings.chat_format, "Default: that of the model's template")
        ->check(CLI::IsMember(ChatFormat::names()));
    add_sampling_flags(app, "2,048", "that of the model's generation config, or 0");
  }

  void add_eval() {
    CLI::App& app =
        add(app_, "eval", "The mean loss of a model over a whole text, or over the replies of chats", eval,
            "data encoding text_field token_bits chat_format tokenizer base context batch attention pack");
    app.add_flag("--each", args_.each,
                 "Instead, the log-probability of each document, or of each chat's replies");
    add_model_folder(app);
    app.get_option("--data")->required();
  }

  void add_tokenize() {
    CLI::App& app = add(app_, "tokenize", "Encode text, to a token file or as a list of ids", tokenize,
                        "data encoding text_field tokenizer vocab");
    app.get_option("--data")->description("Text files, JSON Lines, or folders of them")->required();
    app.get_option("--tokenizer")
        ->description("A tokenizer.json or a model's folder; or char, byte or bpe")
        ->required();
    app.get_option("--vocab")->description("For bpe; default: 4096");
    app.add_option("--out", args_.out, "A token file, NAME.bin; the tokenizer goes to NAME.tokenizer.json");
    app.add_flag("--overwrite", args_.overwrite, "Replace those two files");
  }

  void add_export() {
    CLI::App& app = add(app_, "export", "Write a model for transformers, llama.cpp or PEFT", export_command,
                        "tokenizer base");
    add_model_folder(app);
    app.get_option("--dtype")->description("Must be f32; --weights chooses what is written");
    app.add_option("--out", args_.out, "The folder to write, or the file NAME.gguf")->required();
    app.add_option(
           "--format", args_.format,
           "A Hugging Face folder or a GGUF file, with any adapter merged; or the adapter alone; default: hf")
        ->check(CLI::IsMember({"hf", "gguf", "peft"}));
    app.add_option("--weights", args_.weights, "q8_0 is for GGUF only; default: f32")
        ->check(CLI::IsMember({"f32", "bf16", "f16", "q8_0"}));
    app.add_flag("--overwrite", args_.overwrite,
                 "Replace that file, or the folder's model and tokenizer files");
  }

  void add_report() {
    CLI::App& app =
        *app_.add_subcommand("report", "Draw the loss curves of runs, by time and by step")->callback([this] {
          command_ = report;
        });
    app.add_option("RUN", args_.runs, "The folders of the runs")->required();
    app.add_option("--out", args_.out, "The page to write, in one HTML file; default: report.html");
    app.add_option("--svg", args_.svg, "Write the chart of the losses by time");
  }

  void add_compare() {
    CLI::App& app = add(app_, "compare", "Memory and time of a training step with each attention", compare,
                        kModel + kFineTuning + " data encoding text_field graph");
    app.add_option(
           "--context", args_.lengths,
           has_task_ ? "Default: 1, 2, 4 and 8 times the recipe's" : "Default: 256 512 1024 2048 4096")
        ->check(at_least(1));
    if (!has_task_) {
      app.get_option("--data")->description("Text to take the tokens from; default: random ones");
      app.get_option("--batch")->description("Default: 1");
    }
    add_backends(app, "--attention");
    add_recomputes(app, "Of none, qkv and block; default: none");
    app.add_option("--report", args_.report, "Also write a page of charts, in one HTML file");
    app.add_option("--svg", args_.svg, "Also write the chart of peak memory against context");
    app.add_option("--csv", args_.csv, "Also write the rows");
  }

  void add_recomputes(CLI::App& app, const char* help) {
    app.add_option("--recompute", args_.recomputes, help)->check(parsed_by(parse_recompute, ""));
  }

  void add_plan() {
    CLI::App& app = add(app_, "plan", "What a training step would need, without running it; no GPU is needed",
                        plan, kModel + kFineTuning + " context fp8 fp8_width");
    app.add_option("--budget", args_.budget, "For tensors, as 24GiB; default: the device's free memory")
        ->check(parsed_by(memory::parse_bytes, ""));
    add_backends(app, "--attention");
    add_recomputes(app, "Of none, qkv and block; default: all");
    app.add_flag("--tape", args_.tape, "Instead, print the tape, for the first attention and recompute mode")
        ->excludes("--json");
    app.add_option("--dot", args_.dot, "Instead, write that tape to a Graphviz file");
  }

  void add_score_flags(CLI::App& app) {
    app.add_option("--softcap", args_.softcap, "C: scores become C tanh(score / C)");
    app.add_option("--window", args_.window, "Keys to the left and to the right; -1 is unbounded")
        ->expected(2)
        ->allow_extra_args(false);
  }

  void add_attend() {
    CLI::App& app =
        add(app_, "attend", "One attention call on safetensors files", attend, "dropout attention");
    app.add_option("IN", args_.in,
                   "Has q, k and v; and may have do, mask, bias, alibi_slopes, cu_seqlens_q and cu_seqlens_k")
        ->required();
    app.add_option("OUT", args_.out, "Gets o; m and l when fused; dq, dk, dv and dbias if IN has do")
        ->required();
    const auto set_causal = [this](const CLI::results_t& given) {
      args_.causal = given.empty() || given[0].empty() ? "bottom-right" : given[0];
      return args_.causal == "bottom-right" || args_.causal == "top-left";
    };
    app.add_option("--causal", set_causal, "Aligned bottom-right, or top-left if that follows")
        ->expected(0, 1);
    app.add_option("--scale", args_.scale, "Default: 1 / sqrt(D)");
    add_score_flags(app);
    app.get_option("--dtype")->description("Default: the file's");
  }

  void add_kernel_benchmarks(CLI::App& bench) {
    CLI::App& attention = add(bench, "attention", "Forward and backward over a grid of shapes",
                              bench_attention, "batch heads kv_heads dropout");
    attention.add_option("--seq", args_.lengths, "Sequence lengths")->check(at_least(1));
    attention.add_option("--dim", args_.dims, "Head sizes; default: 64 128")->check(CLI::Range(1, 256));
    attention.get_option("--batch")->description("Default: 16,384 tokens on the GPU, 4,096 on the CPU");
    attention.get_option("--heads")->description("Default: a width of 2,048 on the GPU, 256 on the CPU");
    attention.add_option("--calls", args_.calls, "In the CUDA graph; default: 10")->check(at_least(1));
    attention
        .add_option("--mask", args_.mask, "padding hides a quarter of the keys; bias is dense, and shared")
        ->check(CLI::IsMember({"padding", "bias"}));
    attention.add_flag("--alibi", args_.alibi, "Add ALiBi");
    attention.add_option("--packed", args_.packed, "Sequences of random lengths between these two")
        ->expected(2)
        ->check(at_least(1));
    attention.add_option("--in", args_.in, "Instead of random values: a safetensors file with q, k and v")
        ->excludes("--seq", "--dim", "--batch", "--heads", "--kv-heads", "--packed");
    add_score_flags(attention);
    add_backends(attention, "--backends,--attention");

    CLI::App& decode = add(bench, "decode", "One token's attention over a KV cache, against a copy's speed",
                           bench_decode, "heads kv_heads attention");
    decode.add_option("--batch", args_.batches, "Default: 1 64")->check(at_least(1));
    decode.add_option("--page-size", args_.page_sizes, "0 is contiguous; default: 0 16 64");
    decode.add_option("--dim", args_.dims, "Head sizes; default: 64 128")->check(CLI::Range(1, 256));
    decode.add_option("--cache", args_.cache, "Default: 1GiB")->check(parsed_by(memory::parse_bytes, ""));
  }

  void add_generation_benchmark(CLI::App& bench) {
    CLI::App& app = add(bench, "generate", "Tokens a second, after a prompt of 32", bench_generate,
                        "tokenizer base attention batch graph");
    add_model_folder(app);
    app.get_option("--batch")->description("Texts at a time; default: 1");
    add_sampling_flags(app, "128", "0");
    app.get_option("--tokens")->description("For each text; default: 128")->check(at_least(2));
    app.add_option("--repeats", args_.repeats, "Default: 7")->check(at_least(1));
  }

  void add_bench() {
    CLI::App& bench =
        *app_.add_subcommand("bench", has_task_ ? "Time a training step"
                                                : "Time attention, decoding, generation or a training step")
             ->require_subcommand(1);
    if (!has_task_) add_kernel_benchmarks(bench);
    if (!has_task_) add_generation_benchmark(bench);
    CLI::App& step =
        add(bench, "step",
            has_task_ ? "Forward, backward and the update"
                      : "Forward, backward, clipping and AdamW, with biases and no dropout",
            bench_step, kModel + kFineTuning + " context attention recompute graph fp8 fp8_width");
    step.add_option("--repeats", args_.repeats, "Default: 7; with 0, the first step is the only one")
        ->check(at_least(0));
    step.add_flag("--profile", args_.profile, "Instead, print where the time goes, by op");
    step.add_option("--trace", args_.trace, "Also write one step's ops and memory, for Perfetto");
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
  Group group;
  try {
    group = Group::world();
    return Parser(name, task).run(argc, argv, group);
  } catch (const std::exception& error) {
    // If every rank has this error, rank 0 ends the job before the others repeat it.
    if (group.rank() > 0) std::this_thread::sleep_for(std::chrono::seconds(2));
    const std::string who = group.rank() > 0 ? detail::join(", rank ", group.rank()) : "";
    const bool no_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
    print_note(detail::join(name, who, ": ", no_memory ? "out of memory" : error.what()));
    if (group.size() > 1) group.abort(1);
    return 1;
  }
}

}  // namespace ft::cli

int ft::program_main(int argc, char** argv, const Task& task) { return cli::run_program(argc, argv, &task); }
