// Generating text, and timing that.
#include <sys/resource.h>

#include "flashtape/core/files/files.h"
#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"
#include "flashtape/train/run/prepare.h"

namespace ft::cli {
namespace {

// With no prompt and no start token, the model starts as it would after a line end, or else after its first
// token.
std::vector<int32_t> encode_prompt(const Tokenizer& tokenizer, const std::string& prompt) {
  int64_t dropped = 0;
  std::vector<int32_t> ids = tokenizer.encode(prompt, &dropped);
  print_note(detail::describe_dropped(dropped));
  for (int32_t id = 0; ids.empty() && id < tokenizer.size(); ++id) {
    if (tokenizer.piece(id) == "\n") ids = {id};
  }
  return ids.empty() ? std::vector{0} : ids;
}

std::vector<std::string> prompts_of(const Arguments& args) {
  std::vector<std::string> prompts = args.prompts;
  for (const std::string& file : args.prompt_files) prompts.push_back(detail::read_small_file(file));
  return prompts.empty() ? std::vector<std::string>{""} : prompts;
}

SamplingOptions sampling_of(const Context& context, const SavedLanguageModel& saved,
                            const Tokenizer& tokenizer) {
  SamplingOptions options = context.sampling_over({.tokens = 500});
  options.vocab = tokenizer.size();
  saved.companions.suppress_tokens(options);
  note_on_generation_config(saved);
  if (!context.args.stop_at_end) return options;
  options.stop_token = tokenizer.end_of_text();
  options.stop_tokens = saved.companions.end_tokens(tokenizer);
  note_no_effect(options.stop_tokens.empty(), "--stop-at-end", "with a tokenizer that has no <|endoftext|>");
  return options;
}

}  // namespace

int sample(const Context& context) {
  const Arguments& args = context.args;
  const std::vector<std::string> prompts = prompts_of(args);
  const SavedLanguageModel saved = load_to_use(context, context.device, context.dtype);
  const Tokenizer& tokenizer = tokenizer_of(context, saved);
  std::vector<std::vector<int32_t>> starts;
  for (const std::string& prompt : prompts) {
    const std::vector<int32_t> ids = encode_prompt(tokenizer, prompt);
    if (const int room = saved.model->context(); std::ssize(ids) > room)
      print_note(fmt::format(
          "A prompt has {} tokens, and the model's context is {}, so it does not see the first {}",
          ids.size(), room, ids.size() - room));
    starts.insert(starts.end(), args.samples, ids);
  }

  const bool streams = starts.size() == 1 && !args.json;
  std::vector<StreamDecoder> decoders(starts.size(), StreamDecoder(tokenizer, args.stop_strings));
  std::vector<std::string> texts(starts.size());
  int64_t tokens = 0;
  SamplingOptions options = sampling_of(context, saved, tokenizer);
  options.should_stop = [&](int sequence) { return decoders[sequence].stopped(); };
  options.on_token = [&](int sequence, int32_t id) {
    ++tokens;
    texts[sequence] += decoders[sequence].add(id);
    if (streams) print_text(std::exchange(texts[sequence], ""));
  };
  if (streams) print_text(prompts[0]);
  const detail::Stopwatch watch;
  const std::vector<std::vector<int32_t>> results = generate_batch(*saved.model, starts, options);
  const double seconds = watch.seconds();

  for (size_t index = 0; index < results.size(); ++index) {
    const std::string text = texts[index] + decoders[index].finish();
    if (args.json) {
      print_json({{"text", text}, {"ids", results[index]}});
    } else {
      print_text((index > 0 ? "--------\n" : "") + (streams ? "" : prompts[index / args.samples]) + text +
                 "\n");
    }
  }
  print_note(fmt::format("{} tokens in {:.2f} s: {:.1f} tokens/s", tokens, seconds,
                         static_cast<double>(tokens) / seconds));
  return 0;
}

// The prompts are random tokens, and reading them counts in the time.
int bench_generate(const Context& context) {
  constexpr int kPromptTokens = 32;
  const SavedLanguageModel saved = load_to_use(context, context.device, context.dtype);
  SamplingOptions options = context.sampling_over({.tokens = 128, .temperature = 0});
  const int batch = context.settings.batch.value_or(1), tokens = options.tokens;
  if (kPromptTokens + tokens > saved.model->context())
    print_note("The texts outgrow the model's context, and each token after that costs a whole window");
  std::vector<std::vector<int32_t>> prompts(batch);
  for (std::vector<int32_t>& prompt : prompts)
    prompt = random::integers({kPromptTokens}, saved.model->vocab()).to_vector<int32_t>();

  std::vector<double> seconds, step_seconds;
  for (int repeat = 0; repeat <= context.args.repeats; ++repeat) {
    show_progress("timing generation");
    const detail::Stopwatch watch;
    std::optional<double> first_token;
    options.on_token = [&](int, int32_t) { first_token = first_token.value_or(watch.seconds()); };
    generate_batch(*saved.model, prompts, options);
    if (repeat == 0) continue;  // which warms up
    seconds.push_back(watch.seconds());
    step_seconds.push_back((seconds.back() - first_token.value_or(0)) / (tokens - 1));
  }
  const auto median = [](std::vector<double>& values) {
    return std::ranges::sort(values), values[values.size() / 2];
  };
  const double tokens_per_s = 1.0 * batch * tokens / median(seconds), step_ms = 1e3 * median(step_seconds);
  rusage usage{};
  getrusage(RUSAGE_SELF, &usage);
  const auto weight_bytes =
      static_cast<double>(saved.model->parameters().element_count() * size_of(context.dtype));
  const double weights_mib = weight_bytes / 0x1p20,
               resident_mib = static_cast<double>(usage.ru_maxrss) / 1024;
  if (context.args.json) {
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
        describe(saved), batch, describe(context.device), tokens_per_s, step_ms, weights_mib, resident_mib));
  }
  return 0;
}

}  // namespace ft::cli
