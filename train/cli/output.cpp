#include "flashtape/train/cli/output.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cmath>

namespace ft::cli {
namespace {

bool progress_showing = false;

void print_to(std::FILE* stream, const std::string& text) {
  clear_progress();
  fmt::print(stream, "{}\n", text);
  require(std::fflush(stream) == 0 || stream == stderr, "cannot write to standard output");
}

}  // namespace

void print_line(const std::string& text) { print_to(stdout, text); }

void print_note(const std::string& text) {
  if (!text.empty()) print_to(stderr, text);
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
  fmt::print(stderr, "\r{}\033[K", text.substr(0, sized ? size.ws_col - 1 : 79));
  progress_showing = true;
}

void show_progress(const TrainReport& report, int steps, const std::string& label) {
  show_progress(fmt::format("{}step {}/{}  loss {:.3f}  {:.0f} tokens/s  {}  {} left", label, report.step,
                            steps, report.train_loss, report.tokens_per_s,
                            memory::format_bytes(report.peak_bytes), format_seconds(report.seconds_left)));
}

void clear_progress() {
  if (std::exchange(progress_showing, false)) std::fputs("\r\033[K", stderr);
}

std::string format_seconds(double seconds) {
  const int64_t whole = std::llround(seconds);
  if (whole >= 3600) return fmt::format("{}h {:02}m", whole / 3600, whole / 60 % 60);
  return whole >= 60 ? fmt::format("{}m {:02}s", whole / 60, whole % 60) : fmt::format("{}s", whole);
}

std::string describe(const Gpt& model) {
  const GptConfig& c = model.config();
  return fmt::format("{} form, {} layers, {} heads, width {}, context {}: {:.2f}M parameters in {}",
                     c.form == Form::gpt2 ? "GPT-2" : "Llama", c.layers, c.heads, c.width, c.context,
                     static_cast<double>(model.parameters().element_count()) / 1e6,
                     name_of(model.parameters().dtype()));
}

}  // namespace ft::cli
