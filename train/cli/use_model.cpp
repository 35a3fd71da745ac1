// The commands that use a saved model.
#include <cmath>

#include "flashtape/core/files/output.h"
#include "flashtape/models/formats/family.h"
#include "flashtape/models/formats/hugging_face_folder.h"
#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"
#include "flashtape/train/run/prepare.h"

namespace ft::cli {
namespace {

SavedLanguageModel load(const Context& context, Device device, DType dtype) {
  const std::optional<std::string>& name = context.settings.tokenizer;
  SavedLanguageModel saved =
      load_language_model(context.args.model, {.device = device,
                                               .dtype = dtype,
                                               .attention = context.backend(),
                                               .with_tokenizer = !name,
                                               .context = context.settings.context.value_or(0)});
  if (!name) return saved;
  saved.tokenizer = name == "byte" ? Tokenizer::bytes() : load_tokenizer(*name);
  print_note(detail::describe_other_tokenizer(context.args.model, *saved.tokenizer));
  return saved;
}

// With no prompt, the model starts as it would after a line end, or else after its first token.
std::vector<int32_t> encode_prompt(const Tokenizer& tokenizer, const std::string& prompt) {
  int64_t dropped = 0;
  std::vector<int32_t> ids = tokenizer.encode(prompt, &dropped);
  print_note(detail::describe_dropped(dropped));
  for (int32_t id = 0; ids.empty() && id < tokenizer.size(); ++id) {
    if (tokenizer.piece(id) == "\n") ids = {id};
  }
  return ids.empty() ? std::vector{0} : ids;
}

}  // namespace

int sample(const Context& context) {
  const Arguments& args = context.args;
  const SavedLanguageModel saved = load(context, context.device, context.dtype);
  if (!saved.tokenizer) fail("the model in ", args.model, " has no tokenizer; name one with --tokenizer");
  const Tokenizer& tokenizer = *saved.tokenizer;
  std::vector<std::vector<int32_t>> prompts;
  for (const std::string& prompt : args.prompts)
    prompts.insert(prompts.end(), args.samples, encode_prompt(tokenizer, prompt));
  SamplingOptions options = args.sampling;
  options.seed = context.seed;
  options.vocab = tokenizer.size();
  if (args.stop_at_end) options.stop_token = tokenizer.end_of_text();
  note_no_effect(args.stop_at_end && !options.stop_token, "--stop-at-end",
                 "with a tokenizer that has no <|endoftext|>");
  note_no_effect(options.temperature == 0 && options.top_k > 1, "--top-k", "at --temperature 0");
  note_no_effect(options.temperature == 0 && options.top_p < 1, "--top-p", "at --temperature 0");

  if (prompts.size() == 1 && !args.json) {
    StreamDecoder decoder(tokenizer);
    options.on_token = [&](int, int32_t id) { print_text(decoder.add(id)); };
    print_text(args.prompts[0]);
    generate(*saved.model, prompts[0], options);
    print_text(decoder.finish() + "\n");
    return 0;
  }
  for (int index = 0; const std::vector<int32_t>& ids : generate_batch(*saved.model, prompts, options)) {
    const std::string text = tokenizer.decode(ids);
    args.json
        ? print_json({{"text", text}, {"ids", ids}})
        : print_text((index > 0 ? "--------\n" : "") + args.prompts[index / args.samples] + text + "\n");
    ++index;
  }
  return 0;
}

int eval(const Context& context) {
  const SavedLanguageModel saved = load(context, context.device, context.dtype);
  const GptConfig& config = saved.config();
  int64_t dropped = 0;
  const Dataset data = context.corpus().dataset(saved.tokenizer, config.vocab, &dropped);
  print_note(detail::describe_dropped(dropped));
  const detail::Stopwatch watch;
  const auto on_progress = [&](const Evaluation& so_far) {
    const double rate = static_cast<double>(so_far.tokens) / watch.seconds();
    show_progress(fmt::format("token {}/{}  loss {:.3f}  {:.0f} tokens/s  {}  {} left", so_far.tokens,
                              data.size() - 1, so_far.loss, rate,
                              memory::format_bytes(memory::usage(context.device).peak),
                              format_seconds(static_cast<double>(data.size() - so_far.tokens) / rate)));
    return true;
  };
  const int window = context.settings.context.value_or(config.context);
  const int batch = context.settings.batch.value_or(std::max(1, 4096 / window));
  const Evaluation result =
      evaluate(*saved.model, data,
               {.batch = batch,
                .context = window,
                .on_progress = on_progress,
                .document_start = detail::document_start(context.settings, saved.tokenizer),
                .token_bytes = saved.tokenizer ? saved.tokenizer->byte_counts() : std::vector<int>()});
  if (context.args.json) {
    print_json({{"loss", result.loss},
                {"tokens", result.tokens},
                {"perplexity", std::exp(result.loss)},
                {"bits_per_byte", or_null(result.bits_per_byte)}});
  } else {
    const std::string bits =
        result.bits_per_byte ? fmt::format("; {:.4f} bits per byte", *result.bits_per_byte) : "";
    print_line(fmt::format("loss {:.4f} (perplexity {:.2f}) over {} tokens{}", result.loss,
                           std::exp(result.loss), result.tokens, bits));
  }
  return 0;
}

int export_folder(const Context& context) {
  const std::string& out = context.args.out;
  const bool is_a_retry = detail::Transaction::finish(detail::Path(out) / detail::kModelFile);
  if (const std::vector<detail::Path> there = detail::all_model_files(out); !there.empty() && !is_a_retry) {
    require(context.args.overwrite, out, " already holds ",
            holds_model(out) ? "a model" : there[0].filename().string(),
            "; choose another --out, or pass --overwrite");
  }
  outlive_output();
  require(context.settings.dtype.value_or("f32") == "f32", "export writes the master weights, in f32 only");
  const SavedModel saved = detail::as_gpt(
      load(context, Device::cpu, DType::f32),
      "a speedrun model cannot be exported: transformers has no architecture with its value tables and its "
      "guesses from the text so far");
  export_model(out, saved);
  const std::string form(detail::family_that_holds(saved.model.config()).model_type);
  if (context.args.json) {
    print_json({{"out", out}, {"model_type", form}, {"tokenizer", saved.tokenizer.has_value()}});
  } else {
    print_line(fmt::format(
        "Wrote a {} model{} to {}; transformers loads it with from_pretrained", form,
        saved.tokenizer ? " and its tokenizer" : " with no tokenizer (--tokenizer adds one)", out));
  }
  return 0;
}

}  // namespace ft::cli
