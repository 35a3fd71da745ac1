#include <cmath>
#include <numeric>

#include "flashtape/train/cli/command.h"
#include "flashtape/train/tasks/chat_examples.h"

namespace ft::cli {
namespace {

struct EvalCommand : ModelCommand {
  EvalCommand(CLI::App& parent, const Task& own)
      : ModelCommand(parent, own, "eval",
                     "Measure a model's loss and perplexity on text, or on the replies in chats",
                     detail::kEval) {
    app.add_flag("--each", each, "Print each document's or chat's log-probability, instead of the mean loss");
    set_help("--data", "Data to score: text files, rows of text or chats, token files (.bin) or folders")
        ->required();
    set_help("--context", "Sequence length, in tokens; default: the model's context");
    set_help("--batch", "Batch size, in sequences; default: as many as fit in 4096 tokens");
    describe_use({"--each", "--context"}, {"eval --model runs/mine --data test.txt"});
  }
  int run() override;

  bool each = false;
};

constexpr const char* kEachColumns = "{:>15} {:>12} {:>7}  {}";

void print_mean_loss(const EvalCommand& command, const SavedLanguageModel& saved, const BatchSource& data,
                     int window) {
  const detail::Stopwatch watch;
  const auto on_progress = [&](const Evaluation& so_far) {
    show_progress(fmt::format("{:.0f}%  loss {:.3f}  {:.0f} tokens/s  {}  {} left", 100 * so_far.done,
                              so_far.loss, static_cast<double>(so_far.tokens) / watch.seconds(),
                              memory::format_bytes(memory::usage(command.device).peak),
                              format_seconds(watch.seconds() * (1 / so_far.done - 1))));
    return true;
  };
  const Evaluation result =
      evaluate(*saved.model, data,
               {.batch = command.settings.batch.value_or(std::max(1, 4096 / window)),
                .context = window,
                .on_progress = on_progress,
                .token_bytes = saved.tokenizer ? saved.tokenizer->byte_counts() : std::vector<int>()});
  if (command.json) {
    print_json({{"loss", result.loss},
                {"tokens", result.tokens},
                {"perplexity", std::exp(result.loss)},
                {"bits_per_byte", or_null(result.bits_per_byte)}});
  } else {
    const std::string bits =
        result.bits_per_byte ? fmt::format("; {:.4f} bits per byte", *result.bits_per_byte) : "";
    print_line(fmt::format("loss {:.4f} (perplexity {:.2f}) over {} {}tokens{}", result.loss,
                           std::exp(result.loss), result.tokens, !data.facts().is_text ? "scored " : "",
                           bits));
  }
}

void print_heading(const EvalCommand& command) {
  if (!command.json)
    print_line(fmt::format(kEachColumns, "log-probability", "without end", "tokens", "place"));
}

// The last token of a reply ends it, which a multiple-choice test may not want to count.
void print_score(const EvalCommand& command, const std::vector<double>& of_tokens, const RowPlace& place,
                 bool has_end) {
  const double total = std::accumulate(of_tokens.begin(), of_tokens.end(), 0.0);
  const double without_end = has_end ? total - of_tokens.back() : total;
  if (!command.json)
    return print_line(fmt::format(kEachColumns, fmt::format("{:.4f}", total),
                                  fmt::format("{:.4f}", without_end), of_tokens.size(), place.to_string()));
  print_json({{"file", place.file.string()},
              {"row", place.number > 0 ? Json(place.number) : Json()},
              {"log_probability", total},
              {"without_end", without_end},
              {"tokens", of_tokens.size()}});
}

void evaluate_chats(const EvalCommand& command, const SavedLanguageModel& saved, const Corpus& corpus,
                    int window) {
  const ChatFormat format = detail::format_for_data(command.settings, saved);
  print_note("Chat format: " + format.name());
  note_no_effect(command.settings.pack == true, "--pack", "on chats, which are always packed");
  detail::ChatExamples chats(corpus, command.settings, format, command.tokenizer_of(saved), print_note);
  chats.keep_those_that_fit(window, command.settings.context.has_value(), saved.model->context(), print_note);
  if (!command.each) {
    // Rows need be no longer than the examples make worthwhile.
    const auto row = static_cast<int>(std::min<int64_t>(window, std::max<int64_t>(1024, chats.longest())));
    return print_mean_loss(command, saved, PackedExamples(std::move(chats.examples), row), row);
  }
  print_heading(command);
  for (size_t i = 0; i < chats.examples.size(); ++i)
    print_score(command, log_probabilities(*saved.model, chats.examples[i], window), chats.place_of(i),
                /*has_end=*/true);
}

// So that its first token is scored too, a document follows the token that starts or ends one, if there is
// any.
void score_documents(const EvalCommand& command, const SavedLanguageModel& saved, const Corpus& corpus,
                     int window) {
  const Tokenizer& tokenizer = command.tokenizer_of(saved);
  const std::optional<int32_t> before = tokenizer.start_token() ? std::nullopt : tokenizer.end_of_text();
  int64_t dropped = 0;
  print_heading(command);
  corpus.read_documents([&](std::string_view text, const RowPlace& place) {
    TokenExample example;
    if (before) example.append(*before, false);
    for (const int32_t id :
         detail::explaining(place.to_string(), [&] { return tokenizer.encode(text, &dropped); }))
      example.append(id, true);
    print_score(command, log_probabilities(*saved.model, example, window), place, /*has_end=*/false);
  });
  print_note(detail::describe_dropped(dropped));
}

int EvalCommand::run() {
  const SavedLanguageModel saved = load();
  const Corpus files = corpus();
  const int window = detail::context_for(*saved.model, settings.context.value_or(0));
  if (detail::is_chat_data(files, settings,
                           /*has_trained_model=*/true)) {
    evaluate_chats(*this, saved, files, window);
  } else if (each) {
    score_documents(*this, saved, files, window);
  } else {
    int64_t dropped = 0;
    const Dataset data = files.dataset(saved.tokenizer, saved.model->vocab(), &dropped);
    print_note(detail::describe_dropped(dropped));
    print_mean_loss(*this, saved, detail::packed_as_asked(data, settings, saved.tokenizer), window);
  }
  return 0;
}

}  // namespace

std::unique_ptr<Command> add_eval(CLI::App& parent, const Task& task) {
  return std::make_unique<EvalCommand>(parent, task);
}

}  // namespace ft::cli
