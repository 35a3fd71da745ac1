// Launches the program, or the tests themselves, on several ranks of this machine.
#pragma once

#include "train/program.h"

namespace test {

inline bool has_mpi() { return FLASHTAPE_WITH_MPI != 0 && std::system("command -v mpirun >/dev/null") == 0; }

// On loopback only. Ranks can share one GPU if NCCL takes them for different machines.
inline std::string on_ranks(int ranks) {
  return detail::join(
      "timeout 120 mpirun --allow-run-as-root --oversubscribe --bind-to none --mca btl self,vader --mca pml "
      "ob1 ",
      "--mca oob_tcp_if_include lo --mca mpi_yield_when_idle 1 -np ", ranks,
      R"( sh -c 'echo $$ >.pid$OMPI_COMM_WORLD_RANK; OMP_NUM_THREADS=1 NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 )",
      R"(NCCL_HOSTID=rank$OMPI_COMM_WORLD_RANK exec "$0" "$@"')");
}

struct Job {
  explicit Job(Device device = Device::cpu)
      : flags(detail::join("train --data a.txt --layers 2 --heads 2 --width 32 --batch 6 --accumulate 2 "
                           "--steps 50 --warmup 5 --eval-every 0 --log-every 1 ",
                           "--dtype f32 --json --device ", device, " ")) {
    folder.write("a.txt", wordy_text(2000));
  }

  // Of every step, and then the held-out one.
  std::vector<double> losses(int ranks, const std::string& more) const {
    const std::vector<Json> rows = run_in(folder, flags + more, ranks > 1 ? on_ranks(ranks) : "").rows();
    std::vector<double> result;
    result.reserve(rows.size() + 1);
    for (const Json& row : rows) result.push_back(row["train_loss"]);
    if (rows.back()["finished"]) result.push_back(rows.back()["val_loss"]);
    return result;
  }

  void check_follows(const std::vector<double>& expected, int ranks, const std::string& more) const {
    const double difference = largest_difference(losses(ranks, more + " --out many --overwrite"), expected);
    MESSAGE(ranks, " ranks, ", more, ": losses differ by ", difference);
    CHECK(difference < 1e-4);
  }

  // Runs the tests that match the pattern on each of these ranks.
  Outcome run_tests(int ranks, const std::string& pattern) const {
    const std::string tests = std::filesystem::read_symlink("/proc/self/exe");
    const std::string command = detail::join("cd ", folder / "", " && ", on_ranks(ranks), " ", tests,
                                             " --no-skip -tc='", pattern, "' >.out 2>.errors");
    const int status = std::system(command.c_str());
    return {WEXITSTATUS(status), bytes_of(folder / ".out"), bytes_of(folder / ".errors")};
  }

  void check_on_each_rank(int ranks, const std::string& pattern) const {
    const Outcome outcome = run_tests(ranks, pattern);
    CHECK_MESSAGE(outcome.code == 0, outcome.out, outcome.errors);
    CHECK(outcome.out.find("1 passed") != std::string::npos);
    if (std::getenv("FLASHTAPE_TEST_FULL") != nullptr) MESSAGE(outcome.out);
  }

  TempFolder folder;
  std::string flags;
};

}  // namespace test
