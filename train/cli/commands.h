// The program's commands. program.cpp fills Arguments from the command line; each command is a thin call into
// the library.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "flashtape/flashtape.h"

namespace ft::cli {

struct Arguments {
  const Task* task = nullptr;  // of a program with its own model
  Settings settings;
  bool json = false;
  std::chrono::steady_clock::time_point started = std::chrono::steady_clock::now();  // before the device is

  // train
  std::string config;
  bool resume = false, overwrite = false, find_nan = false;
  std::optional<int> stop_at;

  // eval, export and tokenize
  std::string model, out;
  std::string format, weights = "f32";
  bool each = false;

  // sample and chat
  std::vector<std::string> prompts, prompt_files, stop_strings;
  int samples = 1;
  bool stop_at_end = false;
  std::optional<int> tokens, top_k;
  std::optional<double> temperature, top_p, min_p, repetition_penalty;
  std::optional<std::string> system, message;

  // compare, plan, report and bench
  std::vector<std::string> backends, recomputes, runs;
  std::string report, svg, axes, csv, budget, dot, trace;
  std::optional<int> ranks;
  bool tape = false, profile = false;
  std::vector<int> lengths;
  std::vector<int> dims{64, 128};
  int repeats = 7;
  int calls = 10;
  std::string mask, cache = "1GiB";
  bool alibi = false;
  std::vector<int> packed, batches{1, 64}, page_sizes{0, 16, 64};

  // attend
  std::string in, causal;
  std::optional<double> scale;
  double softcap = 0;
  std::vector<int64_t> window{-1, -1};
};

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

struct Context : Settings::Compute {
  Context(const Arguments& given, const Settings& resolved, Settings::Compute compute);

  std::vector<Backend> backends(const std::vector<Backend>& by_default) const;
  Backend backend() const { return parse_backend(settings.attention.value_or("fused")); }
  std::vector<Recompute> recomputes(const std::vector<Recompute>& by_default) const;
  StepSetup step_setup(std::string_view default_preset) const;
  Corpus corpus() const;
  SamplingOptions sampling_over(
      SamplingOptions options) const;  // with the flags' values where they are given
  // Every file that the command reads, but for its data.
  std::vector<std::filesystem::path> input_files() const;
  // Throws now, before any work is done, if an output cannot be written or would replace one of those files
  // or of `more_inputs`; or without --overwrite, if it would replace a file that is not of its kind.
  void check_outputs(const std::vector<Output>& outputs,
                     const std::vector<std::filesystem::path>& more_inputs = {}) const;

  const Arguments& args;
  Settings settings;  // the flags', over the config file's
  uint64_t seed;
};

// The folder of a path or a hub name, with a progress line for any download.
std::filesystem::path find_with_progress(const std::string& model);
// The model of --model, frozen, with the tokenizer of --tokenizer if that is given.
SavedLanguageModel load_to_use(const Context& context, Device device, DType dtype, bool keep_adapter = false);
// Throws if it has none.
const Tokenizer& tokenizer_of(const Context& context, const SavedLanguageModel& saved);

// Writes an output with write(), in one Transaction. Unless --overwrite is given, it throws if `obstacle`
// describes something that is in the way: first, and again at the last moment, since another process may have
// been faster.
void write_unless_taken(const Context& context, const std::filesystem::path& main_file,
                        const std::function<std::string()>& obstacle, const std::function<void()>& write);
// The obstacle, if one of these files exists.
std::string first_present(const std::vector<std::filesystem::path>& files);

// Does nothing if the path is empty.
void write_output(const std::string& path, const std::function<std::string()>& contents);

// Tells the user if a flag was given where it does nothing.
void note_no_effect(bool is_so, const char* flag, const char* where);
void note_on_generation_config(const SavedLanguageModel& saved);
void note_on_fp8(const Settings& settings, Device device);

// Each returns the program's exit code.
int run_program(int argc, char** argv, const Task* task);
int demo(const Context& context);
int train(const Context& context);
int sample(const Context& context);
int eval(const Context& context);
int chat(const Context& context);
int export_command(const Context& context);
int tokenize(const Context& context);
int compare(const Context& context);
int plan(const Context& context);
int report(const Context& context);
int attend(const Context& context);
int bench_attention(const Context& context);
int bench_decode(const Context& context);
int bench_generate(const Context& context);
int bench_step(const Context& context);

}  // namespace ft::cli
