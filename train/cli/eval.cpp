#include <cmath>
#include <numeric>

#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"
#include "flashtape/train/run/chats.h"

namespace ft::cli {
namespace {

constexpr const char* kEachColumns = "{:>15} {:>12} {:>7}  {}";

void print_mean_loss(const Context& context, const SavedLanguageModel& saved, const BatchSource& data,
                     int window) {
  const detail::Stopwatch watch;
  const auto on_progress = [&](const Evaluation& so_far) {
    show_progress(fmt::format("{:.0f}%  loss {:.3f}  {:.0f} tokens/s  {}  {} left", 100 * so_far.done,
                              so_far.loss, static_cast<double>(so_far.tokens) / watch.seconds(),
                              memory::format_bytes(memory::usage(context.device).peak),
                              format_seconds(watch.seconds() * (1 / so_far.done - 1))));
    return true;
  };
  const Evaluation result =
      evaluate(*saved.model, data,
               {.batch = context.settings.batch.value_or(std::max(1, 4096 / window)),
                .context = window,
                .on_progress = on_progress,
                .document_start =
                    data.packed() ? std::nullopt : detail::document_start(context.settings, saved.tokenizer),
                .token_bytes = saved.tokenizer ? saved.tokenizer->byte_counts() : std::vector<int>()});
  if (context.args.json) {
    print_json({{"loss", result.loss},
                {"tokens", result.tokens},
                {"perplexity", std::exp(result.loss)},
                {"bits_per_byte", or_null(result.bits_per_byte)}});
  } else {
    const std::string bits =
        result.bits_per_byte ? fmt::format("; {:.4f} bits per byte", *result.bits_per_byte) : "";
    print_line(fmt::format("loss {:.4f} (perplexity {:.2f}) over {} {}tokens{}", result.loss,
                           std::exp(result.loss), result.tokens, data.packed() ? "scored " : "", bits));
  }
}

void print_heading(const Context& context) {
  if (!context.args.json)
    print_line(fmt::format(kEachColumns, "log-probability", "without end", "tokens", "place"));
}

// The last token of a reply ends it, which a multiple-choice test may not want to count.
void print_score(const Context& context, const std::vector<double>& of_tokens, const RowPlace& place,
                 bool has_end) {
  const double total = std::accumulate(of_tokens.begin(), of_tokens.end(), 0.0);
  const double without_end = has_end ? total - of_tokens.back() : total;
  if (!context.args.json)
    return print_line(fmt::format(kEachColumns, fmt::format("{:.4f}", total),
                                  fmt::format("{:.4f}", without_end), of_tokens.size(), place.to_string()));
  print_json({{"file", place.file.string()},
              {"row", place.number > 0 ? Json(place.number) : Json()},
              {"log_probability", total},
              {"without_end", without_end},
              {"tokens", of_tokens.size()}});
}

void evaluate_chats(const Context& context, const SavedLanguageModel& saved, const Corpus& corpus,
                    int window) {
  require(saved.is_gpt() || context.args.each,
          "a speedrun model would look back from one packed chat into another; add --each");
  const ChatFormat format = detail::format_for_data(context.settings.chat_format, saved);
  print_note("Chat format: " + format.name);
  note_no_effect(context.settings.pack == true, "--pack", "on chats, which are always packed");
  detail::ChatExamples chats(corpus, context.settings, format, tokenizer_of(context, saved), print_note);
  chats.keep_those_that_fit(window, context.settings.context.has_value(), saved.model->context(), print_note);
  if (!context.args.each) {
    // Rows need be no longer than the examples make worthwhile.
    const auto row = static_cast<int>(std::min<int64_t>(window, std::max<int64_t>(1024, chats.longest())));
    return print_mean_loss(context, saved, PackedExamples(std::move(chats.examples), row), row);
  }
  print_heading(context);
  for (size_t i = 0; i < chats.examples.size(); ++i)
    print_score(context, log_probabilities(*saved.model, chats.examples[i], window), chats.places[i],
                /*has_end=*/true);
}

// So that its first token is scored too, a document follows the token that starts or ends one, if there is
// any.
void score_documents(const Context& context, const SavedLanguageModel& saved, const Corpus& corpus,
                     int window) {
  const Tokenizer& tokenizer = tokenizer_of(context, saved);
  const std::optional<int32_t> before = tokenizer.start_token() ? std::nullopt : tokenizer.end_of_text();
  int64_t dropped = 0;
  print_heading(context);
  corpus.read_documents([&](std::string_view text, const RowPlace& place) {
    TokenExample example;
    if (before) example.append(*before, false);
    for (const int32_t id :
         detail::explaining(place.to_string(), [&] { return tokenizer.encode(text, &dropped); }))
      example.append(id, true);
    print_score(context, log_probabilities(*saved.model, example, window), place, /*has_end=*/false);
  });
  print_note(detail::describe_dropped(dropped));
}

}  // namespace

int eval(const Context& context) {
  const SavedLanguageModel saved = load_to_use(context, context.device, context.dtype);
  const Corpus corpus = context.corpus();
  const int window = detail::context_for(*saved.model, context.settings.context.value_or(0));
  if (detail::is_chat_data(corpus, context.settings, print_note)) {
    evaluate_chats(context, saved, corpus, window);
  } else if (context.args.each) {
    score_documents(context, saved, corpus, window);
  } else {
    int64_t dropped = 0;
    const Dataset data = corpus.dataset(saved.tokenizer, saved.config().vocab, &dropped);
    print_note(detail::describe_dropped(dropped));
    print_mean_loss(context, saved, data, window);
  }
  return 0;
}

}  // namespace ft::cli
