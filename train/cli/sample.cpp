#include "flashtape/core/input/text_reader.h"
#include "flashtape/train/cli/command.h"

namespace ft::cli {
namespace {

struct SampleCommand : GeneratingCommand {
  SampleCommand(CLI::App& parent, const Task& own)
      : GeneratingCommand(parent, own, "sample", "Generate text from a model", detail::kSample) {
    app.add_option("--prompt", given_prompts, "Text to continue; may be repeated")->allow_extra_args(false);
    app.add_option("--prompt-file", prompt_files, "Use this file's text as a prompt; may be repeated")
        ->allow_extra_args(false);
    app.add_option("--samples", samples, "Number of samples for each prompt; default: 1")
        ->check(CLI::Range(1, 65536).description(""));
    add_sampling_flags("500", "0.8");
    app.add_option("--stop", stop_strings, "End a sample before this text; may be repeated")
        ->allow_extra_args(false);
    app.add_flag("--stop-at-end", stop_at_end, "End a sample at the model's end-of-sequence tokens");
    describe_use({"--prompt", "--samples", "--tokens", "--temperature", "--top-p", "--seed"},
                 {"sample --model runs/mine --prompt \"The \" --tokens 200 --top-p 0.9"});
  }
  int run() override;

  std::vector<std::string> given_prompts, prompt_files, stop_strings;
  int samples = 1;
  bool stop_at_end = false;
};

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

std::vector<std::string> prompts_of(const SampleCommand& command) {
  std::vector<std::string> prompts = command.given_prompts;
  for (const std::string& file : command.prompt_files) prompts.push_back(detail::read_small_file(file));
  return prompts.empty() ? std::vector<std::string>{""} : prompts;
}

SamplingOptions sampling_of(const SampleCommand& command, const SavedLanguageModel& saved,
                            const Tokenizer& tokenizer) {
  SamplingOptions options = command.sampling_over({.tokens = 500});
  options.vocab = tokenizer.size();
  saved.companions.suppress_tokens(options);
  note_on_generation_config(saved);
  if (!command.stop_at_end) return options;
  options.stop_tokens = saved.companions.end_tokens(tokenizer);
  if (const std::optional<int32_t> end = tokenizer.end_of_text()) options.stop_tokens.push_back(*end);
  note_no_effect(options.stop_tokens.empty(), "--stop-at-end", "with a tokenizer that has no <|endoftext|>");
  return options;
}

int SampleCommand::run() {
  const std::vector<std::string> prompts = prompts_of(*this);
  const SavedLanguageModel saved = load();
  const Tokenizer& tokenizer = tokenizer_of(saved);
  std::vector<std::vector<int32_t>> starts;
  for (const std::string& prompt : prompts) {
    const std::vector<int32_t> ids = encode_prompt(tokenizer, prompt);
    if (const int room = saved.model->context(); std::ssize(ids) > room)
      print_note(fmt::format(
          "A prompt has {} tokens, and the model's context is {}, so it does not see the first {}",
          ids.size(), room, ids.size() - room));
    starts.insert(starts.end(), samples, ids);
  }

  const bool streams = starts.size() == 1 && !json;
  std::vector<StreamDecoder> decoders(starts.size(), StreamDecoder(tokenizer, stop_strings));
  std::vector<std::string> texts(starts.size());
  int64_t drawn = 0;
  SamplingOptions options = sampling_of(*this, saved, tokenizer);
  options.should_stop = [&](int sequence) { return decoders[sequence].stopped(); };
  options.on_token = [&](int sequence, int32_t id) {
    ++drawn;
    texts[sequence] += decoders[sequence].add(id);
    if (streams) print_text(std::exchange(texts[sequence], ""));
  };
  if (streams) print_text(prompts[0]);
  const detail::Stopwatch watch;
  const std::vector<std::vector<int32_t>> results = generate_batch(*saved.model, starts, options);
  const double seconds = watch.seconds();

  for (size_t index = 0; index < results.size(); ++index) {
    const std::string text = texts[index] + decoders[index].finish();
    if (json) {
      print_json({{"text", text}, {"ids", results[index]}});
    } else {
      print_text((index > 0 ? "--------\n" : "") + (streams ? "" : prompts[index / samples]) + text + "\n");
    }
  }
  print_note(fmt::format("{} tokens in {:.2f} s: {:.1f} tokens/s", drawn, seconds,
                         static_cast<double>(drawn) / seconds));
  return 0;
}

}  // namespace

std::unique_ptr<Command> add_sample(CLI::App& parent, const Task& task) {
  return std::make_unique<SampleCommand>(parent, task);
}

}  // namespace ft::cli
