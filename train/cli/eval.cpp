#include <cmath>

#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"
#include "flashtape/train/run/prepare.h"

namespace ft::cli {

int eval(const Context& context) {
  const SavedLanguageModel saved = load_to_use(context, context.device, context.dtype);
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

}  // namespace ft::cli
