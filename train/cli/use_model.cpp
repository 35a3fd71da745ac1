// The commands that use a saved model.
#include <cmath>

#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"

namespace ft::cli {
namespace {

SavedModel load(const Context& context) {
  return load_model(context.args.model, {context.device, context.dtype, context.backend()});
}

// With no prompt, the model starts as it would after a line end, or else after its first token.
std::vector<int32_t> start_of_line(const Tokenizer& tokenizer) {
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    if (tokenizer.piece(id) == "\n") return {id};
  }
  return {0};
}

void print_at_once(const std::string& text) {
  fmt::print("{}", text);
  std::fflush(stdout);
}

}  // namespace

int sample(const Context& context) {
  const Arguments& args = context.args;
  const SavedModel saved = load(context);
  const auto prompt =
      args.prompt.empty() ? start_of_line(saved.tokenizer) : saved.tokenizer.encode(args.prompt);
  SamplingOptions options{.tokens = args.tokens, .temperature = args.temperature, .seed = args.seed};
  if (args.json) {
    const std::vector<int32_t> ids = generate(saved.model, prompt, options);
    print_json({{"text", saved.tokenizer.decode(ids)}, {"ids", ids}});
    return 0;
  }
  StreamDecoder decoder(saved.tokenizer);
  options.on_token = [&](int32_t id) { print_at_once(decoder.add(id)); };
  print_at_once(args.prompt);
  generate(saved.model, prompt, options);
  print_line(decoder.finish());
  return 0;
}

int eval(const Context& context) {
  const SavedModel saved = load(context);
  const Dataset data(saved.tokenizer.encode(context.text()));
  const detail::Stopwatch watch;
  const auto on_progress = [&](const Evaluation& so_far) {
    const double rate = static_cast<double>(so_far.tokens) / watch.seconds();
    show_progress(fmt::format("token {}/{}  loss {:.3f}  {:.0f} tokens/s  {}  {} left", so_far.tokens,
                              data.size() - 1, so_far.loss, rate,
                              memory::format_bytes(memory::usage(context.device).peak),
                              format_seconds(static_cast<double>(data.size() - so_far.tokens) / rate)));
  };
  const int batch = context.args.batch.value_or(std::max(1, 4096 / saved.model.config().context));
  const Evaluation result = evaluate(saved.model, data, {.batch = batch, .on_progress = on_progress});
  if (context.args.json) {
    print_json({{"loss", result.loss}, {"tokens", result.tokens}});
  } else {
    print_line(fmt::format("loss {:.4f} (perplexity {:.2f}) over {} tokens", result.loss,
                           std::exp(result.loss), result.tokens));
  }
  return 0;
}

}  // namespace ft::cli
