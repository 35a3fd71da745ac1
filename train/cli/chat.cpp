// A conversation in the terminal. Replies go to stdout, and all else to stderr.
#include <unistd.h>

#include <csignal>
#include <iostream>

#include "flashtape/core/input/text_reader.h"
#include "flashtape/models/formats/model_chat_format.h"
#include "flashtape/train/cli/command.h"

namespace ft::cli {
namespace {

struct ChatCommand : GeneratingCommand {
  ChatCommand(CLI::App& parent, const Task& own)
      : GeneratingCommand(parent, own, "chat", "Chat with an instruction-tuned model in the terminal",
                          detail::kChat) {
    set_help("--context", "Maximum tokens of conversation to keep; default: the model's context, up to 8192");
    app.add_option("--system", system, "System message; default: from the model's template");
    app.add_option("--prompt", only_message, "Reply to this one message and exit, instead of reading stdin");
    app.add_option("--tools", tools, "JSON file with a list of the tools that the model may call");
    set_help("--chat-format",
             "Chat template: a name such as chatml, or a .jinja file; default: the model's own");
    add_sampling_flags("2048", "the model's generation config, or 0", "the model's, or off");
    describe_use({"--system", "--prompt", "--tokens", "--temperature"},
                 {"chat --model HuggingFaceTB/SmolLM2-135M-Instruct",
                  "chat --model runs/tuned --prompt \"Who are you?\""});
  }
  int run() override;

  std::optional<std::string> system, only_message;
  std::string tools;
};

constexpr const char* kChatHelp =
    "End a line with \\ to go on in the next. Ctrl-C cuts a reply short, /tool TEXT gives a tool's result, "
    "/clear starts anew, and /exit or Ctrl-D ends.";

volatile std::sig_atomic_t reply_was_interrupted = 0;

// Ctrl-C ends the reply, and a second one the program.
void interrupt_reply(int /*signal*/) {
  reply_was_interrupted = 1;
  std::signal(SIGINT, SIG_DFL);
}

ChatFormat choose_format(const Settings& settings, const SavedLanguageModel& saved) {
  require(settings.chat_format || saved.companions.chat_template(),
          "the model has no chat template, so it was probably not trained to chat. `sample` continues a text "
          "with it; or ",
          detail::chat_format_choices());
  return detail::choose_chat_format(settings.chat_format, saved);
}

// The file has a JSON list of tools, or an object of variables for the template.
std::string variables_in(const std::string& file) {
  if (file.empty()) return "";
  const std::string text = detail::read_small_file(file);
  return detail::explaining("cannot read the tools in " + file, [&] {
    const detail::OrderedJson json = detail::parse_ordered(text);
    require(json.is_array() || json.contains("tools"), "expected a list, or an object with 'tools'");
    return json.is_array() ? "{\"tools\": " + text + "}" : text;
  });
}

// A line ends with LF, CRLF or CR. This does not wait to see what follows a CR.
bool read_line(std::string& line) {
  static bool after_return = false;
  line.clear();
  for (char c = 0; std::cin.get(c);) {
    if (std::exchange(after_return, c == '\r') && c == '\n') continue;
    if (c == '\r' || c == '\n') return true;
    line += c;
  }
  return !line.empty();
}

// A line that ends with a backslash goes on in the next. Gives nothing at the end of the input.
std::optional<std::string> read_message(bool from_terminal) {
  std::string message;
  for (std::string line;; message.back() = '\n') {
    if (from_terminal) std::fputs(message.empty() ? "\n> " : "  ", stderr);
    if (!read_line(line)) return message.empty() ? std::nullopt : std::optional(message);
    if (line.starts_with("\uFEFF")) line.erase(0, 3);
    message += line;
    if (!line.ends_with('\\')) return message;
  }
}

void reply_to(const Message& message, Conversation& conversation, SamplingOptions sampling, bool json) {
  reply_was_interrupted = 0;
  std::signal(SIGINT, interrupt_reply);
  sampling.should_stop = [](int) { return reply_was_interrupted != 0; };
  sampling.seed += conversation.messages().size();
  const auto on_text = [json](const std::string& piece) {
    if (!json) print_text(piece);
  };
  const Conversation::Reply reply = conversation.reply_to(message, sampling, on_text);
  std::signal(SIGINT, SIG_DFL);
  if (json) {
    print_json({{"text", reply.text}, {"ids", reply.ids}});
  } else {
    print_text("\n");
  }
  if (reply.forgotten_turns > 0)
    print_note("The context was full, so the model has forgotten the start of the conversation");
  if (reply.is_cut_short)
    print_note(fmt::format("The reply was cut after token {}, by {}", reply.ids.size(),
                           std::ssize(reply.ids) == sampling.tokens ? "--tokens" : "the end of the context"));
}

int ChatCommand::run() {
  const SavedLanguageModel saved = load();
  const Tokenizer& tokenizer = tokenizer_of(saved);
  const ChatFormat format = choose_format(settings, saved);
  SamplingOptions defaults = saved.companions.sampling();
  defaults.tokens = 2048;
  SamplingOptions sampling = sampling_over(defaults);
  sampling.stop_tokens = saved.companions.end_tokens(tokenizer);
  Conversation conversation(
      saved.model, tokenizer, format,
      {system, settings.context.value_or(ConversationOptions().context), variables_in(tools)});
  print_note(fmt::format(
      "Model: {}\nChat format: {}; {}", describe(*saved.model, task.name), format.name(),
      sampling.temperature == 0 ? "greedy" : fmt::format("temperature {}", sampling.temperature)));
  note_on_generation_config(saved);
  note_no_effect(settings.context > saved.model->context(), "--context", "beyond the model's own");
  if (only_message) return reply_to({"user", *only_message}, conversation, sampling, json), 0;

  const bool from_terminal = isatty(STDIN_FILENO) != 0;
  if (from_terminal) print_note(kChatHelp);
  while (const std::optional<std::string> message = read_message(from_terminal)) {
    const std::string command = message->substr(0, message->find_last_not_of(" \t\n") + 1);
    if (command == "/exit") break;
    try {
      if (command == "/clear") {
        sampling.seed += conversation.messages().size();  // or the same message would get the same reply
        conversation.clear();
      } else if (command == "/help") {
        print_note(kChatHelp);
      } else if (command.starts_with("/tool ")) {
        reply_to({"tool", command.substr(6)}, conversation, sampling, json);
      } else if (!command.empty()) {
        reply_to({"user", *message}, conversation, sampling, json);
      }
    } catch (const Error& error) {
      if (!from_terminal) throw;
      std::signal(SIGINT, SIG_DFL);
      print_note(error.what());  // The conversation is as it was before that message.
    }
  }
  if (from_terminal) std::fputs("\n", stderr);
  return 0;
}

}  // namespace

std::unique_ptr<Command> add_chat(CLI::App& parent, const Task& task) {
  return std::make_unique<ChatCommand>(parent, task);
}

}  // namespace ft::cli
