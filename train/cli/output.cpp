#include "flashtape/train/cli/output.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <cstring>

#include "flashtape/core/files/utf8.h"
#include "flashtape/models/formats/model_file.h"
#include "flashtape/train/tasks/preset.h"

namespace ft::cli {
namespace {

bool progress_showing = false, outlives_output = false;
int first_output_error = 0;

// Control codes and bytes that are not UTF-8 become \x1b and the like. JSON has already escaped all control
// codes but those from U+007F on, so these get a form that is JSON too.
std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto [status, code, bytes] = detail::decode_utf8(text);
    if (status != detail::Decoded::ok || (code < ' ' && code != '\n' && code != '\t')) {
      for (const char byte : text.substr(0, bytes))
        result += fmt::format("\\x{:02x}", static_cast<unsigned char>(byte));
    } else if (0x7F <= code && code <= 0x9F) {
      result += fmt::format("\\u{:04x}", static_cast<unsigned>(code));
    } else {
      result += text.substr(0, bytes);
    }
    text.remove_prefix(bytes);
  }
  return result;
}

// Notes that cannot be written are no reason to stop, unless their reader has gone.
void write_to(std::FILE* stream, std::string_view text) {
  if (std::fwrite(text.data(), 1, text.size(), stream) == text.size() && std::fflush(stream) == 0) return;
  if (stream == stderr && errno != EPIPE) return;
  if (first_output_error == 0) first_output_error = errno;
  require(outlives_output || stream == stderr,
          "cannot write to standard output: ", std::strerror(first_output_error));
}

void print_to(std::FILE* stream, const std::string& text) {
  clear_progress();
  write_to(stream, printable(text) + "\n");
}

}  // namespace

void outlive_output() {
  std::signal(SIGPIPE, SIG_IGN);
  outlives_output = true;
}

int output_error() { return first_output_error; }

void print_line(const std::string& text) { print_to(stdout, text); }

void print_note(const std::string& text) {
  if (!text.empty()) print_to(stderr, text);
}

void print_text(const std::string& text) {
  write_to(stdout, isatty(STDOUT_FILENO) != 0 ? printable(text) : text);
}

void print_json(const Fields& fields) { print_line(detail::to_text(fields)); }

void show_progress(const std::string& text) {
  static detail::Stopwatch since_shown;
  const bool terminal = isatty(STDERR_FILENO) != 0;
  if (terminal ? progress_showing && since_shown.seconds() < 0.1 : since_shown.seconds() < 10) return;
  since_shown = {};
  if (!terminal) return print_note(text);
  winsize size{};  // a line that wraps could not be rewritten
  const bool sized = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 1;
  write_to(stderr, "\r" + text.substr(0, sized ? size.ws_col - 1 : 79) + "\033[K");
  progress_showing = true;
}

void show_progress(const TrainReport& report, int steps, const std::string& label) {
  show_progress(fmt::format("{}step {}/{}  loss {:.3f}  {:.0f} tokens/s  {}  {} left{}", label, report.step,
                            steps, report.train_loss, report.tokens_per_s,
                            memory::format_bytes(report.peak_bytes), format_seconds(report.seconds_left),
                            describe_metrics(report, "  ")));
}

std::string describe_metrics(const TrainReport& report, const char* separator) {
  const std::string prefix = report.val_loss ? "val_" : "";
  std::string text;
  for (const auto& [key, value] : report.metrics) {
    std::string name = key;
    std::ranges::replace(name, '_', ' ');
    if (key.starts_with(prefix)) text += fmt::format("{}{} {:.4g}", separator, name, value);
  }
  return text;
}

void clear_progress() {
  if (std::exchange(progress_showing, false)) std::fputs("\r\033[K", stderr);
}

std::string format_seconds(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole >= 3600) return fmt::format("{}h {:02}m", whole / 3600, whole / 60 % 60);
  return whole >= 60 ? fmt::format("{}m {:02}s", whole / 60, whole % 60) : fmt::format("{}s", whole);
}

std::string describe(const Model& model, const std::string& task_name) {
  std::string name = task_name;
  if (const GptConfig* c = detail::config_of(model)) {
    const char* form = dynamic_cast<const Gpt*>(&model) == nullptr ? "speedrun"
                       : c->form == Form::gpt2                     ? "GPT-2 form"
                       : c->out_norms                              ? "Gemma 3 form"
                       : c->qk_norm                                ? "Qwen3 form"
                                                                   : "Llama form";
    name = fmt::format("{}, {}, context {}", form, detail::describe_sizes(*c), c->context);
  }
  return fmt::format("{}: {} parameters in {}", name, format_count(model.parameters().element_count()),
                     name_of(model.dtype()));
}

std::string format_count(int64_t count) {
  return count < 100'000 ? std::to_string(count) : fmt::format("{:.2f}M", static_cast<double>(count) / 1e6);
}

}  // namespace ft::cli
