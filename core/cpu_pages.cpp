#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <string>

#include "flashtape/core/arena.h"
#include "flashtape/core/error.h"

namespace ft::detail {
namespace {

// The number after the word `key` in a file; with no key, the file's first word.
std::optional<size_t> read_number(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  size_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

// What this process can take before the kernel kills something: the machine's available memory, and the room
// left in its control group (a container's or a batch job's) and those above it.
size_t available_bytes() {
  auto available = static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
  if (const auto kib = read_number("/proc/meminfo", "MemAvailable:")) available = *kib * 1024;
  const auto fit = [&](std::optional<size_t> limit, std::optional<size_t> used) {
    if (limit) available = std::min(available, *limit - std::min(*limit, used.value_or(0)));
  };
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (!line.starts_with("0::/")) continue;
    for (std::string group = line.substr(3) + "/"; !group.empty();) {
      group.resize(group.rfind('/'));
      const std::string folder = "/sys/fs/cgroup" + group;
      fit(read_number(folder + "/memory.max"), read_number(folder + "/memory.stat", "anon"));
    }
  }
  const std::string version1 = "/sys/fs/cgroup/memory/memory.stat";
  fit(read_number(version1, "hierarchical_memory_limit"), read_number(version1, "total_rss"));
  if (rlimit addresses{}; getrlimit(RLIMIT_AS, &addresses) == 0) {
    fit(addresses.rlim_cur, read_number("/proc/self/status", "VmSize:").value_or(0) * 1024 + (256 << 20));
  }
  return available;
}

class CpuPages final : public Pages {
 public:
  // A tenth is left for everything that is not a tensor.
  CpuPages() : capacity_(available_bytes() / 10 * 9 / kGranule * kGranule) {
    void* range = mmap(nullptr, capacity_ + kGranule, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(range != MAP_FAILED, "cannot reserve addresses for ", capacity_, " bytes of memory");
    base_ = static_cast<std::byte*>(range) + (kGranule - reinterpret_cast<uintptr_t>(range) % kGranule);
#ifdef MADV_HUGEPAGE
    madvise(base_, capacity_, MADV_HUGEPAGE);
#endif
  }

  std::byte* base() const override { return base_; }
  size_t capacity() const override { return capacity_; }

  bool grow(size_t from, size_t to) override {
    return mprotect(base_ + from, to - from, PROT_READ | PROT_WRITE) == 0;
  }

  size_t shrink(size_t from, size_t to) override {
    madvise(base_ + to, from - to, MADV_DONTNEED);
    mprotect(base_ + to, from - to, PROT_NONE);
    return to;
  }

  void* allocate_alone(size_t bytes) override {
    void* block = nullptr;
    return posix_memalign(&block, Arena::kAlignment, bytes) == 0 ? block : nullptr;
  }
  void free_alone(void* block) override { std::free(block); }

 private:
  size_t capacity_;
  std::byte* base_;
};

class DryPages final : public Pages {
 public:
  DryPages() {
    for (; capacity_ > 0; capacity_ /= 2) {
      base_ = mmap(nullptr, capacity_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
                   -1, 0);
      if (base_ != MAP_FAILED) break;
    }
  }
  ~DryPages() override { munmap(base_, capacity_); }

  std::byte* base() const override { return static_cast<std::byte*>(base_); }
  size_t capacity() const override { return capacity_; }
  bool grow(size_t /*from*/, size_t /*to*/) override { return true; }
  size_t shrink(size_t /*from*/, size_t to) override { return to; }
  void* allocate_alone(size_t /*bytes*/) override { return nullptr; }
  void free_alone(void* /*block*/) override {}

 private:
  size_t capacity_ = size_t{1} << 44;
  void* base_;
};

}  // namespace

std::unique_ptr<Pages> make_dry_pages() { return std::make_unique<DryPages>(); }
std::unique_ptr<Pages> make_cpu_pages() { return std::make_unique<CpuPages>(); }

}  // namespace ft::detail
