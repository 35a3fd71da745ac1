// What the program's commands share. Each command is a file of its own, with its flags and a thin call into
// the library.
#pragma once

#include "flashtape/flashtape.h"
#include "flashtape/train/cli/flag_checks.h"
#include "flashtape/train/cli/output.h"
#include "flashtape/train/tasks/data_settings.h"
#include "flashtape/train/tasks/settings_table.h"

namespace ft::cli {

// How to tell a file that a command has written before, which it may replace without --overwrite.
struct FileKind {
  const char* name;
  std::string_view mark;  // is in its first bytes
};
constexpr FileKind kPageFile{"a page of Flashtape's", "<title>Flashtape"};
constexpr FileKind kChartFile{"a chart of Flashtape's", "<svg xmlns='http://www.w3.org/2000/svg' width='"};
constexpr FileKind kTableFile{"a table of compare's", "attention,recompute,"};
constexpr FileKind kGraphFile{"a graph of a tape", "digraph tape"};
constexpr FileKind kTraceFile{"a trace", R"({"traceEvents")"};
constexpr FileKind kAttentionFile{"a result of attend's", R"("o":{)"};

struct Output {
  std::filesystem::path path;  // empty if it was not asked for
  std::optional<FileKind> kind{};
};

// A command's constructor declares its flags, and ends with describe_use().
struct Command {
  // `takes` is the command's bit of detail::Commands, which gives it the flags of those settings.
  Command(CLI::App& parent, const Task& own, const char* name, const char* help, int takes);
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;
  virtual ~Command() = default;

  // The program calls these in turn, once the flags are parsed.
  virtual void check_usage() {}  // throws a CLI::ParseError
  virtual bool joins_ranks() const { return false; }
  virtual void apply_settings();  // to the process, and to `device` and `dtype`
  virtual int run() = 0;          // returns the exit code

  // These declare flags.
  bool has_own_model() const { return task.model != nullptr; }
  // Replaces the help of a setting's flag, whose meaning or default differs here.
  CLI::Option* set_help(const char* flag, const char* help);
  void add_overwrite();
  void add_backends(const std::string& names, std::vector<std::string>& into, const std::string& by_default);
  // The help lists the `everyday` flags first, and ends with the examples.
  void describe_use(std::initializer_list<const char*> everyday, std::initializer_list<const char*> examples);

  // These are for run().
  uint64_t seed() const { return settings.seed.value_or(0); }
  Backend backend() const { return parse_backend(settings.attention.value_or("fused")); }
  Corpus corpus() const;
  // Every file that the command reads, but for its data.
  std::vector<std::filesystem::path> input_files() const;
  // Throws now, before any work is done, if an output cannot be written or would replace one of those files
  // or of `more_inputs`; or without --overwrite, if it would replace a file that is not of its kind.
  void check_outputs(const std::vector<Output>& outputs,
                     const std::vector<std::filesystem::path>& more_inputs = {}) const;
  // Writes an output with write(), in one Transaction. Unless --overwrite is given, it throws if `obstacle`
  // describes something that is in the way: first, and again at the last moment, since another process may
  // have been faster.
  void write_unless_taken(const std::filesystem::path& main_file,
                          const std::function<std::string()>& obstacle,
                          const std::function<void()>& write) const;

  CLI::App& app;
  const Task& task;
  Settings flags;             // as they were typed
  Settings settings;          // those, over the config file's
  std::string config, input;  // `input` is the model or the file that the command reads
  Device device = Device::cpu;
  DType dtype = DType::f32;
  bool json = false, overwrite = false;
};

// A command that uses the model of --model.
struct ModelCommand : Command {
  ModelCommand(CLI::App& parent, const Task& own, const char* name, const char* help, int takes);

  // The model is frozen, and has the tokenizer of --tokenizer if that is given.
  SavedLanguageModel load(bool keep_adapter = false) const;
  const Tokenizer& tokenizer_of(const SavedLanguageModel& saved) const;  // throws if it has none
};

struct GeneratingCommand : ModelCommand {
  using ModelCommand::ModelCommand;

  // The three defaults are for the help. `filters` is that of top-k, top-p, min-p and the penalty.
  void add_sampling_flags(const std::string& usual_tokens, const std::string& usual_temperature,
                          const std::string& filters = "off");
  SamplingOptions sampling_over(
      SamplingOptions options) const;  // with the flags' values where they are given

  std::optional<int> tokens, top_k;
  std::optional<double> temperature, top_p, min_p, repetition_penalty;
};

// A command that looks at the step that `train` would take with the same flags.
struct StepCommand : Command {
  StepCommand(CLI::App& parent, const Task& own, const char* name, const char* help);

  // Lets --attention and --recompute take lists.
  void add_alternatives(const std::string& usual_backends, const std::string& usual_recomputes);
  Resolved resolved(ResolveOptions::Purpose purpose, const Group& group = {}) const;

  std::vector<std::string> backends, recomputes;
};

// A command that calls attention with no model.
struct AttentionCommand : Command {
  AttentionCommand(CLI::App& parent, const Task& own, const char* name, const char* help, int takes);

  double softcap = 0;
  std::vector<int64_t> window{-1, -1};
};

// Returns the values that a list flag names, or if it was not given, the default ones.
template <class T>
std::vector<T> parsed_or(const std::vector<std::string>& names, T (*parse)(std::string_view),
                         const std::vector<T>& by_default) {
  std::vector<T> values(names.size());
  std::ranges::transform(names, values.begin(), parse);
  return values.empty() ? by_default : values;
}

// The folder of a path or a hub name, with a progress line for any download.
std::filesystem::path find_with_progress(const std::string& model);
// An obstacle, if one of these files exists.
std::string first_present(const std::vector<std::filesystem::path>& files);
// Does nothing if the path is empty.
void write_output(const std::string& path, const std::function<std::string()>& contents);

// From now on, Ctrl-C and the like only set stop_signal(), so that the command can save its work. A second
// Ctrl-C ends it at once.
void stop_on_signals();
int stop_signal();  // or 0

// Tells the user if a flag was given where it does nothing.
void note_no_effect(bool is_so, const char* flag, const char* where);
void note_on_generation_config(const SavedLanguageModel& saved);
void note_on_fp8(const Settings& settings, Device device);

// Each adds a command to `parent`.
using AddCommand = std::unique_ptr<Command>(CLI::App& parent, const Task& task);
AddCommand add_demo, add_train, add_sample, add_chat, add_generate, add_eval, add_tokenize, add_export,
    add_report, add_compare, add_plan, add_attend, add_bench_attention, add_bench_decode, add_bench_generate,
    add_bench_step;

}  // namespace ft::cli
