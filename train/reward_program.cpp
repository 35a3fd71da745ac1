// A reward that another program gives: it reads a line of JSON for each answer, and writes a line with a
// number.
#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cmath>
#include <csignal>
#include <cstring>
#include <iomanip>
#include <thread>

#include "flashtape/core/files/files.h"
#include "flashtape/core/files/json.h"
#include "flashtape/train/reward.h"
#include "flashtape/train/stopwatch.h"

namespace ft::detail {
namespace {

// A command is one file's name, or else words, of which those in double quotes may have spaces.
std::vector<std::string> words_of_command(const std::string& command) {
  if (present(command)) return {command};
  std::vector<std::string> words;
  std::istringstream text(command);
  for (std::string word; text >> std::quoted(word);) words.push_back(word);
  require(!words.empty(), "the reward's command names no program");
  return words;
}

struct Pipe {
  Pipe() {
    std::array<int, 2> ends{};
    require(pipe2(ends.data(), O_CLOEXEC) == 0, "cannot make a pipe: ", std::strerror(errno));
    reader.reset(fdopen(ends[0], "r"));
    writer.reset(fdopen(ends[1], "w"));
  }

  File reader, writer;
};

class RewardProgram {
 public:
  RewardProgram(const std::string& command, double timeout)
      : words_(words_of_command(command)), name_("the reward program " + command), timeout_(timeout) {}
  RewardProgram(const RewardProgram&) = delete;
  RewardProgram& operator=(const RewardProgram&) = delete;
  ~RewardProgram() { stop(); }

  double ask(const std::string& line) {
    if (process_ == 0) start();
    try {
      return number_in(exchange(line + "\n"));
    } catch (const Error&) {
      stop();  // What it writes from here on would be taken for the next answer's.
      throw;
    }
  }

 private:
  // The program gets a process group of its own, so that it outlasts a Ctrl-C, after which a run finishes its
  // step. This process keeps the reading end of the program's input open, so that no write raises SIGPIPE.
  void start() {
    input_ = {}, output_ = {};
    fcntl(fileno(input_.writer.get()), F_SETFL, O_NONBLOCK);
    posix_spawn_file_actions_t files;
    posix_spawn_file_actions_init(&files);
    posix_spawn_file_actions_adddup2(&files, fileno(input_.reader.get()), STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&files, fileno(output_.writer.get()), STDOUT_FILENO);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP);
    std::string unbuffered = "PYTHONUNBUFFERED=1";  // or print() would hold its numbers back
    std::vector<char*> arguments, variables{unbuffered.data()};
    arguments.reserve(words_.size() + 1);
    for (std::string& word : words_) arguments.push_back(word.data());
    for (char** variable = environ; *variable != nullptr; ++variable) variables.push_back(*variable);
    arguments.push_back(nullptr), variables.push_back(nullptr);
    pid_t started = 0;
    const int error =
        posix_spawnp(&started, arguments[0], &files, &attributes, arguments.data(), variables.data());
    posix_spawn_file_actions_destroy(&files);
    posix_spawnattr_destroy(&attributes);
    require(error == 0, "cannot start ", name_, ": ", std::strerror(error),
            ". It runs without a shell, so it must be executable, or follow its interpreter, as in "
            "\"command:python3 score.py\"");
    process_ = started;
    output_.writer.reset();
  }

  // Closes the program's input, gives it a second to end, and returns its status.
  int stop() {
    input_.writer.reset();
    if (process_ == 0) return 0;
    const pid_t process = std::exchange(process_, 0);
    siginfo_t ended{};
    for (const Stopwatch watch; watch.seconds() < 1 &&
                                waitid(P_PID, process, &ended, WEXITED | WNOHANG | WNOWAIT) == 0 &&
                                ended.si_pid == 0;)
      std::this_thread::sleep_for(std::chrono::milliseconds(2));
    kill(-process, SIGKILL);
    int status = 0;
    waitpid(process, &status, 0);
    return status;
  }

  // Returns what it has written by the end of its next line.
  std::string exchange(std::string_view unsent) {
    constexpr size_t kLongestLine = 4096;
    std::string received;
    for (const Stopwatch watch; received.find('\n') == std::string::npos && received.size() < kLongestLine;) {
      const double left = timeout_ - watch.seconds();
      require(left > 0, name_, " gave no line within ", timeout_,
              " seconds. It must flush its output after each number, and --reward-timeout gives it longer");
      std::array<pollfd, 2> ends{{{fileno(output_.reader.get()), POLLIN, 0},
                                  {unsent.empty() ? -1 : fileno(input_.writer.get()), POLLOUT, 0}}};
      if (poll(ends.data(), ends.size(), static_cast<int>(1000 * std::min(left, 1.0)) + 1) <= 0) continue;
      if (ends[0].revents == 0) {
        unsent.remove_prefix(std::max<ssize_t>(0, write(ends[1].fd, unsent.data(), unsent.size())));
        continue;
      }
      std::array<char, kLongestLine> bytes{};
      const ssize_t count = read(ends[0].fd, bytes.data(), bytes.size());
      if (count == 0) {
        const int status = stop();
        fail(name_,
             WIFEXITED(status) ? join(" exited with code ", WEXITSTATUS(status))
                               : join(" ended by signal ", WTERMSIG(status)),
             " before it answered. Any message of its own is above");
      }
      received.append(bytes.data(), std::max<ssize_t>(0, count));
      require(unsent.empty(), name_, " wrote ", excerpt(received),
              " unasked. Its other messages belong on stderr");
    }
    return received;
  }

  double number_in(const std::string& text) const {
    std::istringstream stream(text);
    stream.imbue(std::locale::classic());
    double number = 0;
    std::string rest;
    require(stream >> number && !(stream >> rest), name_, " wrote ", excerpt(text),
            ", which is not one finite number, such as 1 or 0.5. Its other messages belong on stderr");
    return number;
  }

  std::vector<std::string> words_;
  std::string name_;
  double timeout_;
  Pipe input_, output_;
  pid_t process_ = 0;
};

}  // namespace

Reward program_reward(const std::string& command, double timeout) {
  return [program = std::make_shared<RewardProgram>(command, timeout)](const Answer& answer) {
    const std::string others = to_text(JsonFields{{"reply", answer.text},
                                                  {"reference", or_null(answer.reference)},
                                                  {"ids", answer.ids},
                                                  {"finish", answer.is_cut_short ? "length" : "stop"}});
    return program->ask("{\"row\": " + answer.row + ", " + others.substr(1));
  };
}

std::string with_absolute_files(const std::string& reward) {
  const std::string kind = "command:";
  if (!reward.starts_with(kind)) return reward;
  std::string command;
  for (std::string word : words_of_command(reward.substr(kind.size()))) {
    if (std::error_code ignored; std::filesystem::is_regular_file(word, ignored))
      word = std::filesystem::absolute(word).lexically_normal();
    const bool is_plain = !word.empty() && word.find_first_of(" \t\n\"") == std::string::npos;
    command += (command.empty() ? "" : " ") + (is_plain ? word : join(std::quoted(word)));
  }
  return kind + command;
}

}  // namespace ft::detail
