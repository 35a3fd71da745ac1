// Answers the prompts of a data file.
#include <csignal>
#include <cstring>
#include <numeric>

#include "flashtape/train/cli/command.h"
#include "flashtape/train/tasks/answers.h"

namespace ft::cli {
namespace {

using detail::ChatRow;

struct GenerateCommand : GeneratingCommand {
  GenerateCommand(CLI::App& parent, const Task& own)
      : GeneratingCommand(parent, own, "generate", "Answer each prompt of a file, and score the replies",
                          detail::kGenerate) {
    set_help("--data",
             "Rows of prompts or chats. A row's last reply is not shown to the model: it is the reference")
        ->required();
    app.add_option("--out", out, "Write the replies to this JSON Lines file, instead of printing them");
    app.add_option("--samples", samples, "Number of replies to each prompt; default: 1")
        ->check(CLI::Range(1, 65536).description(""));
    set_help("--reward", "Score each reply: exact, json, regex:PATTERN or command:PROGRAM");
    set_help("--batch", "Most replies to generate at once; default: 1024 on the GPU, 64 on the CPU");
    set_help("--chat-format",
             "Chat template: a name such as chatml, a .jinja file, or plain; default: the model's own, else "
             "plain");
    add_sampling_flags("512", "the model's generation config, or 0; or 1 for several --samples",
                       "the model's, or off");
    app.add_flag("--overwrite", overwrite, "Replace the file of --out");
    describe_use(
        {"--out", "--samples", "--reward", "--tokens", "--temperature"},
        {"generate --model runs/tuned --data test.jsonl --out replies.jsonl",
         "generate --model runs/tuned --data test.jsonl --samples 8 --reward \"command:python3 score.py\""});
  }
  int run() override;

  std::string out;
  int samples = 1;
};

// Scores replies as they end, and writes each as soon as all before it are written.
class ReplyLog {
 public:
  ReplyLog(const GenerateCommand& command, const std::vector<ChatRow>& rows, const detail::Examiner& examiner)
      : command_(command), rows_(rows), examiner_(examiner) {}

  // If a reward fails, or the command is to stop, the replies that are left are kept without one.
  void add(const std::vector<Generation>& generations) {
    for (const Generation& generation : generations) {
      const std::vector<float>& of_tokens = generation.log_probabilities;
      const Answer answer = examiner_.answer_to(row_of(generation.request), generation);
      held_[generation.request] = {answer, std::accumulate(of_tokens.begin(), of_tokens.end(), 0.0)};
      ++replies, cut_short += answer.is_cut_short ? 1 : 0;
      references_ += answer.reference ? 1 : 0, matches_ += answer.matches_reference() ? 1 : 0;
    }
    for (auto at = generations.begin(); at != generations.end() && stop_signal() == 0; ++at) {
      Reply& reply = held_[at->request];
      if (examiner_.has_reward())
        rewards_ += reply.reward.emplace(examiner_.reward_of(row_of(at->request), reply.answer)), ++scored_;
      reply.is_done = true;
      while (held_.contains(written_) && held_.begin()->second.is_done) write_first();
    }
  }
  void write_all_held() {
    while (!held_.empty()) write_first();
  }

  std::optional<double> exact_match() const {
    return references_ > 0 ? std::optional(matches_ / references_) : std::nullopt;
  }
  std::optional<double> reward() const {
    return scored_ > 0 ? std::optional(rewards_ / scored_) : std::nullopt;
  }
  std::string describe_scores(const char* separator) const {
    const std::optional<double> share = exact_match(), mean = reward();
    return (share ? fmt::format("{}exact match {:.1f}%", separator, 100 * *share) : "") +
           (mean ? fmt::format("{}mean reward {:.4g}", separator, *mean) : "");
  }

  int64_t replies = 0, cut_short = 0;

 private:
  struct Reply {
    Answer answer;
    double log_probability = 0;
    std::optional<double> reward{};
    bool is_done = false;
  };

  const ChatRow& row_of(int64_t request) const { return rows_[request / command_.samples]; }

  void write_first() {
    const auto first = held_.extract(held_.begin());
    const auto& [answer, log_probability, score, is_done] = first.mapped();
    const RowPlace& place = row_of(first.key()).place;
    written_ = first.key() + 1;
    Fields fields{{"row", place.number},
                  {"text", answer.text},
                  {"ids", answer.ids},
                  {"finish", answer.is_cut_short ? "length" : "stop"},
                  {"log_probability", log_probability},
                  {"reward", or_null(score)}};
    if (rows_.front().place.file != rows_.back().place.file)
      fields.insert(fields.begin(), {"file", place.file.string()});
    if (!command_.out.empty()) return append(detail::to_text(fields) + "\n");
    if (command_.json) return print_json(fields);
    print_line(fmt::format("-------- {}{}\n{}", place.to_string(),
                           score ? fmt::format(": reward {:.4g}", *score) : "", answer.text));
  }

  // The file is made only now, so that an earlier one is not replaced by nothing.
  void append(const std::string& line) {
    if (!file_) file_.reset(std::fopen(command_.out.c_str(), command_.overwrite ? "we" : "wxe"));
    if (!file_ || std::fputs(line.c_str(), file_.get()) < 0 || std::fflush(file_.get()) != 0)
      fail("cannot write ", command_.out, ": ", std::strerror(errno));
  }

  const GenerateCommand& command_;
  const std::vector<ChatRow>& rows_;
  const detail::Examiner& examiner_;
  std::map<int64_t, Reply> held_;  // by request
  int64_t written_ = 0;
  double references_ = 0, matches_ = 0, scored_ = 0, rewards_ = 0;
  detail::File file_;
};

// Its random numbers follow from a prompt itself, and from how often that has come before. So the order of
// the rows changes no reply.
class Asker {
 public:
  void ask(Generator& generator, const ChatRow& row, SamplingOptions options) {
    std::vector<int32_t> prompt = row.prompt();
    const uint32_t checksum = detail::crc32c(prompt.data(), prompt.size() * sizeof(int32_t));
    options.seed ^= uint64_t{checksum} << 32;
    generator.add(std::move(prompt), std::move(options), asked_[checksum]++);
  }

 private:
  std::map<uint32_t, int> asked_;
};

int GenerateCommand::run() {
  constexpr int64_t kMostPending = 8192;
  const Corpus files = corpus();
  check_outputs({{out}}, files.files());
  require(out.empty() || overwrite || !detail::present(out), out,
          " is already there; choose another --out, or pass --overwrite");
  const SavedLanguageModel saved = load();
  const ChatFormat format = detail::format_for_data(settings, saved);
  print_note("Chat format: " + format.name());
  detail::ChatExamples prompts(files, settings, format, tokenizer_of(saved), print_note,
                               detail::RowKind::prompts);
  if (prompts.longest() > saved.model->context())
    print_note(fmt::format("The longest prompt has {} tokens, and the model sees only the last {}",
                           prompts.longest(), saved.model->context()));
  const std::vector<ChatRow> rows = prompts.take_rows();
  const detail::Examiner examiner(saved, format, settings, task.reward);
  SamplingOptions defaults = saved.companions.sampling();
  defaults.tokens = 512;
  if (samples > 1 && defaults.temperature == 0) defaults.temperature = 1;
  SamplingOptions options = examiner.for_replies(sampling_over(defaults));
  note_on_generation_config(saved);

  int64_t asked = 0, drawn = 0;
  const int64_t all = std::ssize(rows) * samples;
  options.on_token = [&](int, int32_t) { ++drawn; };
  Generator generator(*saved.model, {.batch = settings.batch.value_or(0)});
  Asker asker;
  ReplyLog log(*this, rows, examiner);
  stop_on_signals();
  const detail::Stopwatch watch;
  try {
    while (log.replies < all && stop_signal() == 0) {
      for (; asked < all && generator.pending() < std::max<int64_t>(kMostPending, settings.batch.value_or(0));
           ++asked)
        asker.ask(generator, rows[asked / samples], options);
      log.add(generator.step());
      const double seconds = watch.seconds(),
                   done = static_cast<double>(log.replies) / static_cast<double>(all);
      show_progress(fmt::format("{}/{} replies  {:.0f} tokens/s{}{}", log.replies, all,
                                static_cast<double>(drawn) / seconds, log.describe_scores("  "),
                                done > 0 ? "  " + format_seconds(seconds * (1 / done - 1)) + " left" : ""));
    }
  } catch (const std::exception&) {
    log.write_all_held();
    throw;
  }
  log.write_all_held();

  const double seconds = watch.seconds();
  const bool finished = stop_signal() == 0;
  if (log.cut_short > 0)
    print_note(fmt::format("{} of the replies were cut after {} tokens; --tokens allows more", log.cut_short,
                           options.tokens));
  if (json) {
    print_json({{"replies", log.replies},
                {"exact_match", or_null(log.exact_match())},
                {"reward", or_null(log.reward())},
                {"tokens", drawn},
                {"seconds", seconds},
                {"finished", finished}});
  } else {
    print_line(
        fmt::format("{}{} {} in {}, {:.0f} tokens/s{}{}", finished ? "" : "Stopped after ", log.replies,
                    !finished  ? fmt::format("of {} replies", all)
                    : all == 1 ? "reply"
                               : "replies",
                    format_seconds(seconds), static_cast<double>(drawn) / seconds, log.describe_scores(", "),
                    out.empty() || log.replies == 0 ? "" : "; written to " + out));
  }
  return finished ? 0 : 128 + stop_signal();
}

}  // namespace

std::unique_ptr<Command> add_generate(CLI::App& parent, const Task& task) {
  return std::make_unique<GenerateCommand>(parent, task);
}

}  // namespace ft::cli
