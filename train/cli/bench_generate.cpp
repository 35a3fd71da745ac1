#include <sys/resource.h>

#include "flashtape/train/cli/command.h"

namespace ft::cli {
namespace {

struct GenerationBench : GeneratingCommand {
  GenerationBench(CLI::App& parent, const Task& own)
      : GeneratingCommand(parent, own, "generate",
                          "Measure a model's tokens per second after a 32-token prompt",
                          detail::kBenchGenerate) {
    set_help("--batch", "Number of sequences to generate at once; default: 1");
    add_sampling_flags("128", "0");
    set_help("--tokens", "Number of tokens to generate per sequence; default: 128")->check(at_least(2));
    app.add_option("--repeats", repeats, "Number of timed rounds; default: 7")->check(at_least(1));
    describe_use({"--batch", "--tokens"}, {"bench generate --model HuggingFaceTB/SmolLM2-135M --batch 8"});
  }
  int run() override;

  int repeats = 7;
};

// The prompts are random tokens, and reading them counts in the time.
int GenerationBench::run() {
  constexpr int kPromptTokens = 32;
  const SavedLanguageModel saved = load();
  SamplingOptions options = sampling_over({.tokens = 128, .temperature = 0});
  const int batch = settings.batch.value_or(1), new_tokens = options.tokens;
  if (kPromptTokens + new_tokens > saved.model->context())
    print_note("The texts outgrow the model's context, and each token after that costs a whole window");
  std::vector<std::vector<int32_t>> prompts(batch);
  for (std::vector<int32_t>& prompt : prompts)
    prompt = random::integers({kPromptTokens}, saved.model->vocab()).to_vector<int32_t>();

  std::vector<double> seconds, step_seconds;
  for (int repeat = 0; repeat <= repeats; ++repeat) {
    show_progress("timing generation");
    const detail::Stopwatch watch;
    std::optional<double> first_token;
    options.on_token = [&](int, int32_t) { first_token = first_token.value_or(watch.seconds()); };
    generate_batch(*saved.model, prompts, options);
    if (repeat == 0) continue;  // which warms up
    seconds.push_back(watch.seconds());
    step_seconds.push_back((seconds.back() - first_token.value_or(0)) / (new_tokens - 1));
  }
  const auto median = [](std::vector<double>& values) {
    return std::ranges::sort(values), values[values.size() / 2];
  };
  const double tokens_per_s = 1.0 * batch * new_tokens / median(seconds),
               step_ms = 1e3 * median(step_seconds);
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const auto weight_bytes = static_cast<double>(saved.model->parameters().element_count() * size_of(dtype));
  const double weights_mib = weight_bytes / 0x1p20,
               resident_mib = static_cast<double>(usage.ru_maxrss) / 1024;
  if (json) {
    print_json({{"batch", batch},
                {"tokens_per_s", tokens_per_s},
                {"step_ms", step_ms},
                {"weights_mib", weights_mib},
                {"resident_mib", resident_mib},
                {"threads", thread_count()}});
  } else {
    print_line(fmt::format(
        "{}, batch {}, on {}:\n{:.1f} tokens/s with the prompt's time, {:.2f} ms a step after it; "
        "{:.0f} MiB of weights, {:.0f} MiB resident at most",
        describe(*saved.model, task.name), batch, describe(device), tokens_per_s, step_ms, weights_mib,
        resident_mib));
  }
  return 0;
}

}  // namespace

std::unique_ptr<Command> add_bench_generate(CLI::App& parent, const Task& task) {
  return std::make_unique<GenerationBench>(parent, task);
}

}  // namespace ft::cli
