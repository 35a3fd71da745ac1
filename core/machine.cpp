#include "flashtape/core/machine.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cmath>
#include <fstream>
#include <optional>

namespace ft::detail::machine {
namespace {

// The number after the word `key` in a file; with no key, the file's first word.
std::optional<size_t> read_number(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

// The folders of this process's control group and of those above it. A line of /proc/self/cgroup is
// "NUMBER:CONTROLLERS:/PATH". Version 2 names no controllers, and version 1 has a tree of folders for each.
std::vector<std::string> control_groups(const std::string& root, const std::string& controller) {
  std::vector<std::string> folders;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string number, controllers, path;
       std::getline(file, number, ':') && std::getline(file, controllers, ':') && std::getline(file, path);) {
    const bool version2 = controllers.empty();
    if (!version2 && ("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
    const std::string tree = root + "/sys/fs/cgroup" + (version2 ? "" : "/" + controller);
    for (; path.starts_with('/'); path.resize(path.rfind('/'))) folders.push_back(tree + path);
    folders.push_back(tree);
  }
  return folders;
}

}  // namespace

size_t available_bytes(const std::string& root) {
  auto available = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  if (const auto kib = read_number(root + "/proc/meminfo", "MemAvailable:")) available = *kib * 1024;
  const auto fit = [&](std::optional<size_t> limit, std::optional<size_t> used) {
    if (limit) available = std::min(available, *limit - std::min(*limit, used.value_or(0)));
  };
  for (const std::string& group : control_groups(root, "memory")) {
    const std::string statistics = group + "/memory.stat";
    fit(read_number(group + "/memory.max"), read_number(statistics, "anon"));
    fit(read_number(group + "/memory.high"), read_number(statistics, "anon"));
    fit(read_number(statistics, "hierarchical_memory_limit"), read_number(statistics, "total_rss"));
  }
  if (rlimit addresses{}; getrlimit(RLIMIT_AS, &addresses) == 0) {
    fit(addresses.rlim_cur, read_number("/proc/self/status", "VmSize:").value_or(0) * 1024 + (256 << 20));
  }
  return available;
}

int cores_in_quota(const std::string& root) {
  double cores = INT_MAX;
  for (const std::string& group : control_groups(root, "cpu")) {
    double quota = 0, period = 0;  // in microseconds; a quota of "max" or -1 is none
    std::ifstream(group + "/cpu.max") >> quota >> period;
    std::ifstream(group + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(group + "/cpu.cfs_period_us") >> period;
    if (quota > 0 && period > 0) cores = std::min(cores, std::ceil(quota / period));
  }
  return static_cast<int>(cores);
}

std::vector<int> allowed_cores() {
  cpu_set_t mask{};
  sched_getaffinity(0, sizeof(mask), &mask);
  std::vector<int> cores;
  for (int core = 0; core < CPU_SETSIZE; ++core) {
    if (CPU_ISSET(core, &mask)) cores.push_back(core);
  }
  return cores;
}

int share_of_cores(std::span<const std::vector<int>> allowed, size_t process, int quota) {
  double share = 0;
  for (const int core : allowed[process]) {
    const auto may_use_it = [core](const std::vector<int>& cores) {
      return std::ranges::binary_search(cores, core);
    };
    share += 1 / static_cast<double>(std::ranges::count_if(allowed, may_use_it));
  }
  const int whole_cores = static_cast<int>(share + 1e-6);  // three thirds may add up to just under 1
  return std::max(1, std::min(whole_cores, quota / static_cast<int>(allowed.size())));
}

double seconds_waited_for_a_core() {
  double running_ns = 0, waiting_ns = 0;
  std::ifstream("/proc/thread-self/schedstat") >> running_ns >> waiting_ns;
  return waiting_ns / 1e9;
}

}  // namespace ft::detail::machine
