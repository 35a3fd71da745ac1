// Decisions about the machine. Where the hardware or the limit is not to hand, its answers are made up.
#include "flashtape/core/machine.h"

#include <omp.h>

#include "flashtape/core/team_size.h"
#include "flashtape/ops/matmul/gemm.h"
#include "train/program.h"

using namespace test;

namespace {

namespace machine = detail::machine;
using detail::gpu::DriverAnswers;

using detail::gpu::Build;

const Build kDefaultBuild{13000, {80, 90}, true};

// What is decided about a working H100 after `change`.
detail::gpu::Support judged(const std::function<void(DriverAnswers&)>& change,
                            const Build& build = kDefaultBuild) {
  DriverAnswers answers{
      .device_node = true, .driver_version = 13000, .name = "H100", .capability = 90, .virtual_memory = true};
  change(answers);
  return detail::gpu::judge(build, answers);
}

detail::gpu::Support judged(int capability, const Build& build = kDefaultBuild) {
  return judged([=](DriverAnswers& a) { a.capability = capability; }, build);
}

void check_refused(const detail::gpu::Support& support, const std::string& saying) {
  CHECK_MESSAGE(support.why_unavailable.find(saying) != std::string::npos, support.why_unavailable);
  CHECK(support.note == "The GPU is not used: " + support.why_unavailable);
}

}  // namespace

TEST_CASE("machine: a GPU that cannot be used is refused when it is chosen, with a note that says why") {
  check_refused(judged([](DriverAnswers& a) { a.driver_version = 12020, a.listing_error = "insufficient"; }),
                "the driver supports CUDA 12.2, and Flashtape was built with CUDA 13.0; update the driver");
  check_refused(judged([](DriverAnswers& a) { a.name = "Tesla T4", a.capability = 75; }),
                "Tesla T4 has compute capability 7.5");
  check_refused(judged([](DriverAnswers& a) { a.virtual_memory = false; }), "virtual memory API");
  check_refused(judged([](DriverAnswers& a) { a.driver_version = 0; }), "libcuda");
  check_refused(judged([](DriverAnswers& a) { a.listing_error = "unknown error"; }), "unknown error");
  check_refused(judged(120, {13010, {80, 90}, true}), "the driver cannot compile its PTX");
  check_refused(judged(90, {13000, {89}, false}), "-DCMAKE_CUDA_ARCHITECTURES=90-real");
  check_refused(judged(80, {13000, {86}, true}), "no machine code");
}

TEST_CASE(
    "machine: there is no note without a GPU or with a working one, but there is for kernels from PTX") {
  for (const auto& absent :
       {judged([](DriverAnswers& a) { a = {}; }), judged([](DriverAnswers& a) { a.lists_no_gpu = true; })})
    CHECK((!absent.why_unavailable.empty() && absent.note.empty()));
  for (const auto& working :
       {judged(89), judged(90, {13010, {90}, false}), judged(120, {13010, {120}, false})})
    CHECK((working.why_unavailable.empty() && working.note.empty()));
  CHECK((judged(120).why_unavailable.empty() &&
         judged(120).note.find("can take minutes") != std::string::npos));
}

// GPU tests are skipped if there seems to be no GPU, so a wrong verdict would hide them all.
TEST_CASE("machine: the tests and the program agree on whether there is a GPU") {
  const Outcome program = run_in(TempFolder(), "attend in out --device cuda");
  CHECK(program.failed(1, cuda_available() ? "cannot read in" : "CUDA is not available"));
}

TEST_CASE("machine: GELU goes inside the product only where a kernel exists, and is not the slower way") {
  const auto times = [](double inside, double apart) { return [=] { return std::vector{inside, apart}; }; };
  CHECK(detail::applies_gelu_inside(true, times(1.0, 1.2)));
  CHECK_FALSE(detail::applies_gelu_inside(true, times(1.3, 1.2)));
  CHECK_FALSE(detail::applies_gelu_inside(false, times(0, 1.2)));
  CHECK(detail::applies_gelu_inside(true, nullptr));
  CHECK_FALSE(detail::applies_gelu_inside(false, nullptr));
}

TEST_CASE("machine: a container's limits, in cgroups version 2") {
  const TempFolder root;
  root.write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n");
  root.write("proc/self/cgroup", "0::/\n");
  root.write("sys/fs/cgroup/cpu.max", "max 100000\n");
  root.write("sys/fs/cgroup/memory.max", "max\n");
  CHECK(machine::cores_in_quota(root / "") == INT32_MAX);
  CHECK(machine::available_bytes(root / "") == 8000 * 1024);

  root.write("proc/self/cgroup", "0::/job/step\n");
  root.write("sys/fs/cgroup/job/cpu.max", "250000 100000\n");
  root.write("sys/fs/cgroup/job/step/cpu.max", "800000 100000\n");
  root.write("sys/fs/cgroup/job/memory.max", "5000\n");
  root.write("sys/fs/cgroup/job/memory.stat", "anon 1000\nfile 3000\n");
  CHECK(machine::cores_in_quota(root / "") == 3);
  CHECK(machine::available_bytes(root / "") == 4000);
}

TEST_CASE("machine: a Slurm job's nested limits, in cgroups version 1") {
  const TempFolder root;
  root.write("proc/self/cgroup",
             "7:cpuset:/other\n5:cpu,cpuacct:/slurm/job_7/step_0\n4:memory:/slurm/job_7/step_0\n0::/\n");
  root.write("sys/fs/cgroup/memory/memory.stat",
             "hierarchical_memory_limit 9223372036854771712\ntotal_rss 90000\n");
  root.write("sys/fs/cgroup/memory/slurm/job_7/step_0/memory.stat",
             "hierarchical_memory_limit 7000\ntotal_rss 500\n");
  for (const auto& [group, quota] : {std::pair("", "-1"), {"slurm/job_7/", "200000"}, {"other/", "100000"}}) {
    root.write(detail::join("sys/fs/cgroup/cpu/", group, "cpu.cfs_quota_us"), quota);
    root.write(detail::join("sys/fs/cgroup/cpu/", group, "cpu.cfs_period_us"), "100000");
  }
  CHECK(machine::cores_in_quota(root / "") == 2);
  CHECK(machine::available_bytes(root / "") == 6500);
}

TEST_CASE("machine: ranks share the cores that their affinity masks have in common, and the quota") {
  using Masks = std::vector<std::vector<int>>;
  CHECK(machine::share_of_cores(Masks(3, {0, 1, 2, 3, 4, 5}), 1, INT32_MAX) == 2);
  CHECK(machine::share_of_cores(Masks(3, {0, 1, 2, 3, 4, 5}), 1, 4) == 1);
  CHECK(machine::share_of_cores(Masks(4, {8, 9}), 0, INT32_MAX) == 1);
  CHECK(machine::share_of_cores(Masks{{0, 1, 2}, {3}}, 0, INT32_MAX) == 3);
  CHECK(machine::share_of_cores(Masks{{0, 1, 2, 3}, {0, 1, 2, 3}, {4, 5, 6, 7}}, 0, INT32_MAX) == 2);
}

TEST_CASE("machine: threads give way to a busy process, and come back when it ends") {
  constexpr double kPeriod = detail::TeamSize::kPeriod;
  for (const int threads : {2, 16}) {
    detail::TeamSize team;
    const auto periods_at_full_size = [&](int periods, int free_cores) {
      int full = 0;
      for (int period = 0; period < periods; ++period) {
        full += team.of(threads) == threads ? 1 : 0;
        CHECK(team.of(threads) >= threads - 1);
        const double waiting = team.of(threads) > free_cores ? 0.5 : 0.03;
        team.update(kPeriod, waiting * kPeriod);
      }
      return full;
    };
    CHECK(periods_at_full_size(100, threads) == 100);
    CHECK(periods_at_full_size(1000, threads - 1) < 20);
    CHECK(periods_at_full_size(1000, threads) > 870);
  }
}

TEST_CASE("machine: results do not depend on how many of the threads run") {
  const int threads = thread_count();
  const auto gradients = [] {
    set_thread_count(4);
    random::seed(1);
    const Gpt model({.layers = 1, .heads = 1, .width = 64, .context = 600});
    const Tensor ids = random::integers({1, 600}, 65);
    Tape tape;
    tape.backward(model.loss(ids, ids));
    return model.parameters().flat().grad.to_vector<double>();
  };
  const std::vector<double> on_all = gradients();
  const int levels = omp_get_max_active_levels();
  omp_set_max_active_levels(0);  // each parallel region now gets one thread
  CHECK(largest_difference(gradients(), on_all) == 0);
  omp_set_max_active_levels(levels);
  set_thread_count(threads);
}
