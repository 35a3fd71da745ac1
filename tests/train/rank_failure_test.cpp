// A job that loses a rank or a link must end, and one that is asked to stop must save.
#include <sys/socket.h>
#include <unistd.h>

#include <set>

#include "train/ranks.h"

using namespace test;

namespace {

// A job that would run for hours. The flags of the device follow.
const std::string kEndlessRun =
    "train --data a.txt --layers 1 --heads 2 --width 32 --context 16 --steps 1000000 --eval-every 0 --json "
    "--out run ";

// A launcher that runs a shell command once the job has printed its first step.
std::string then(const std::string& action, const std::string& launcher) {
  return "rm -f .out && { (for i in $(seq 6000); do [ -s .out ] && break; sleep 0.01; done; " + action +
         ") & } && " + launcher;
}

double seconds_since_written(const std::string& path) {
  return std::chrono::duration<double>(std::filesystem::file_time_type::clock::now() -
                                       std::filesystem::last_write_time(path))
      .count();
}

void check_stopped_rank(Device device) {
  const Job job;
  const std::string train =
      detail::join(kEndlessRun, "--checkpoint-every 5 --device ", device, " --tensor 2 ");
  int step = run_in(job.folder, train + "--stop-at 5", on_ranks(2)).rows().back()["step"];
  const int limit = device == Device::cuda ? 15 : 3;  // NCCL takes seconds to connect.
  for (const int rank : {0, 1}) {
    const std::string stop = detail::join("sleep 0.2; touch .stopped; kill -STOP $(cat .pid", rank, ")");
    const Outcome ended =
        run_in(job.folder, detail::join(train, "--resume --timeout ", limit), then(stop, on_ranks(2)));
    REQUIRE_MESSAGE(!ended.out.empty(), ended.errors);
    MESSAGE("with a limit of ", limit, " s, the job ended ", seconds_since_written(job.folder / ".stopped"),
            " s after rank ", rank, " stopped: ",
            ended.errors.substr(std::min(ended.errors.size(), ended.errors.find("flashtape, rank")), 150));
    CHECK_MESSAGE(ended.failed(1, detail::join("waited ", limit, " s for")),
                  ended.errors);  // The code is not that of the test's own limit.
    const int resumed_at = json_lines(ended.out.substr(0, ended.out.find('\n') + 1)).at(0)["step"];
    CHECK(std::exchange(step, resumed_at) <= resumed_at);
  }
  CHECK(run_in(job.folder, train + "--resume --timeout 600 --stop-at 1", on_ranks(2)).rows().back()["step"] >=
        5);
}

std::set<int> own_network_sockets() {
  std::set<int> sockets;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    const int descriptor = std::stoi(entry.path().filename());
    sockaddr_storage peer{};
    socklen_t size = sizeof(peer);
    const bool is_connected = getpeername(descriptor, reinterpret_cast<sockaddr*>(&peer), &size) == 0;
    if (is_connected && peer.ss_family != AF_UNIX) sockets.insert(descriptor);
  }
  return sockets;
}

}  // namespace

TEST_CASE("ranks: an error or the death of one ends the job, and it resumes" * doctest::skip(!has_mpi())) {
  const Job job;
  const Outcome refused = run_in(job.folder, "train --data missing.txt --out run", on_ranks(2));
  CHECK(refused.failed(1, "missing.txt"));
  CHECK(refused.errors.find("missing.txt") == refused.errors.rfind("missing.txt"));

  const std::string train = kEndlessRun + "--checkpoint-every 1 --shard --device cpu ";
  int step = run_in(job.folder, train + "--stop-at 1", on_ranks(2)).rows().back()["step"];
  const char* asked = std::getenv("FLASHTAPE_TEST_KILLS");
  Dice dice(6);
  double slowest = 0;
  for (int kills = asked != nullptr ? std::atoi(asked) : 2; kills > 0; --kills) {
    const std::string killer = detail::join("sleep ", dice.between(0, 200) * 1e-3, "; kill -KILL $(cat .pid",
                                            dice.between(0, 1), ")");
    const auto start = std::chrono::steady_clock::now();
    const Outcome killed = run_in(job.folder, train + "--resume", then(killer, on_ranks(2)));
    slowest =
        std::max(slowest, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
    REQUIRE_MESSAGE(killed.code == 137, killed.errors);  // and not the time limit's
    const std::vector<Json> rows = json_lines(killed.out.substr(0, killed.out.rfind("}\n") + 1));
    CHECK(rows.front()["step"] > step);
    step = rows.back()["step"];
  }
  MESSAGE("the longest job took ", slowest, " s from its launch to its end");
}

TEST_CASE("ranks: a stopped one ends the job at the time limit, and it resumes" * doctest::skip(!has_mpi())) {
  check_stopped_rank(Device::cpu);
}
TEST_CASE("ranks: a stopped one ends the job at the time limit [gpu]" *
          doctest::skip(!has_mpi() || !cuda_available())) {
  check_stopped_rank(Device::cuda);
}

TEST_CASE("ranks: NCCL's errors and its late transfers end the job [gpu]" *
          doctest::skip(!has_mpi() || !cuda_available())) {
  const Job job;
  const Outcome broken = job.run_tests(2, "rank 1 breaks its links"),
                late = job.run_tests(2, "rank 1 misses a transfer");
  MESSAGE("exit code ", broken.code, ": ", broken.errors.substr(0, 400), "exit code ", late.code, ": ",
          late.errors.substr(0, 400));
  CHECK(broken.failed(1, "NCCL failed during an all-reduce among ranks 0, 1 on the GPU"));
  CHECK(late.failed(1, "rank 0: waited 3 s for an all-reduce among ranks 0, 1 on the GPU"));
}

// The test above launches these two, and they must not return.
TEST_CASE("rank 1 breaks its links" * doctest::skip()) {
  const Group group = Group::world();
  const std::set<int> of_mpi = own_network_sockets();
  const Tensor x = Tensor::zeros({1 << 20}, DType::f32, Device::cuda);
  for (int transfer = 0; transfer < 1000; ++transfer) {
    group.all_reduce(x).wait();
    synchronize(Device::cuda);
    if (group.rank() == 0 || transfer != 3) continue;
    for (const int socket : own_network_sockets()) {
      if (!of_mpi.contains(socket)) shutdown(socket, SHUT_RDWR);
    }
  }
  FAIL("the transfers went on");
}

TEST_CASE("rank 1 misses a transfer" * doctest::skip()) {
  const Group group = Group::world();
  const Tensor x = Tensor::zeros({1000}, DType::f32, Device::cuda);
  group.all_reduce(x).wait();
  synchronize(Device::cuda);
  sleep(1);  // That transfer included connecting, so it must have left the watchdog before the limit falls.
  Group::set_time_limit(3);
  if (group.rank() == 1) pause();
  group.all_reduce(x).wait();
  synchronize(Device::cuda);
  pause();  // The watchdog's abort may let the kernel end before the process does.
}

TEST_CASE("a stop file or SIGUSR1 makes a run save and exit with 0, alone or on ranks") {
  for (const int ranks : has_mpi() ? std::vector{1, 2} : std::vector{1}) {
    const Job job;
    const std::string train = detail::join(kEndlessRun, "--checkpoint-every 0 --device cpu --tensor ", ranks);
    // Under mpirun, the signal goes to the ranks' parent, which must pass it on.
    const std::string launcher =
        ranks > 1 ? on_ranks(ranks) : R"(timeout 120 sh -c 'echo $$ >.pid0; exec "$0" "$@"')";
    const std::string target = ranks > 1 ? "$(cut -d ' ' -f 4 /proc/$(cat .pid0)/stat)" : "$(cat .pid0)";

    const Json by_file = run_in(job.folder, train, then("touch run/STOP", launcher)).rows().back();
    CHECK(by_file["finished"] == false);
    CHECK(!std::filesystem::exists(job.folder / "run/STOP"));
    const std::vector<Json> by_signal =
        run_in(job.folder, train + " --resume --log-every 1", then("kill -USR1 " + target, launcher)).rows();
    CHECK(by_signal.front()["step"] == by_file["step"].get<int>() + 1);
    CHECK(by_signal.back()["finished"] == false);

    job.folder.write("run/STOP", "");  // A request that a crash left behind was to that run alone.
    const int later = by_signal.back()["step"].get<int>() + 5;
    CHECK(run_in(job.folder, detail::join(train, " --resume --stop-at ", later), launcher)
              .rows()
              .back()["step"] == later);
    CHECK(!std::filesystem::exists(job.folder / "run/STOP"));
  }
}
