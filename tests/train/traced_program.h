// Runs the program under ptrace, so that a fault can strike at an exact moment. Files change only in system
// calls, so the moments before those calls are all that can matter.
#pragma once

#include <fcntl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <csignal>
#include <set>

#include "train/program.h"

namespace test {

enum class Fault : uint8_t { none, kill, full_disk, closed_pipe };

struct TracedOutcome {
  int code;     // as a shell gives it
  int moments;  // that passed before the fault, or the end
};

inline bool changes_files(uint64_t call) {
  static const std::set<uint64_t> kCalls{
#ifdef SYS_rename  // older calls, which not every processor has
      SYS_rename, SYS_link,  SYS_unlink, SYS_mkdir,    SYS_rmdir,
#endif
      SYS_write,  SYS_fsync, SYS_linkat, SYS_renameat, SYS_renameat2, SYS_unlinkat, SYS_mkdirat, SYS_flock};
  return kCalls.contains(call);
}

// The program's output goes to a pipe that nobody reads, so it must be short.
inline TracedOutcome run_with_fault(const TempFolder& folder, const std::string& arguments, Fault fault,
                                    int moment) {
  std::vector<std::string> words{program_path()};
  std::istringstream line(arguments);
  for (std::string word; line >> word;) words.push_back(word);
  std::vector<char*> argv(words.size() + 1);
  std::ranges::transform(words, argv.begin(), [](std::string& word) { return word.data(); });
  std::array<const char*, 2> environment{"ASAN_OPTIONS=detect_leaks=0",
                                         nullptr};  // that check needs ptrace itself
  const std::string working_folder = folder / "";
  std::array<int, 2> output{};
  REQUIRE(pipe2(output.data(), O_CLOEXEC) == 0);

  const pid_t child = fork();
  if (child == 0) {
    dup2(output[1], STDOUT_FILENO);
    dup2(output[1], STDERR_FILENO);
    if (chdir(working_folder.c_str()) == 0 && ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) == 0)
      execve(argv[0], argv.data(), const_cast<char**>(environment.data()));
    _exit(127);
  }
  close(output[1]);
  int status = 0, moments = 0;
  waitpid(child, &status, 0);
  REQUIRE_MESSAGE(WIFSTOPPED(status), "this test needs ptrace");
  ptrace(PTRACE_SETOPTIONS, child, nullptr, PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL);
  for (long signal = 0; ptrace(PTRACE_SYSCALL, child, nullptr, signal) == 0;) {
    if (waitpid(child, &status, 0) != child || !WIFSTOPPED(status)) break;
    signal = WSTOPSIG(status) == (SIGTRAP | 0x80) ? 0 : WSTOPSIG(status);
    __ptrace_syscall_info call{};
    ptrace(PTRACE_GET_SYSCALL_INFO, child, sizeof(call), &call);
    if (call.op != PTRACE_SYSCALL_INFO_ENTRY || !changes_files(call.entry.nr) || moments++ != moment)
      continue;
    if (fault == Fault::kill) kill(child, SIGKILL);
    if (fault == Fault::closed_pipe) close(std::exchange(output[0], -1));
    const rlimit no_room{0, 0};  // from now on, every write to a file fails
    if (fault == Fault::full_disk) prlimit(child, RLIMIT_FSIZE, &no_room, nullptr);
  }
  if (WIFSTOPPED(status)) waitpid(child, &status, 0);
  close(output[0]);
  return {WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status), moments};
}

}  // namespace test
