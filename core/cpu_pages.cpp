#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "flashtape/core/arena.h"
#include "flashtape/core/error.h"
#include "flashtape/core/machine.h"

namespace ft::detail {
namespace {

class CpuPages final : public Pages {
 public:
  // A tenth is left for everything that is not a tensor.
  CpuPages() : capacity_(machine::available_bytes() / 10 * 9 / kGranule * kGranule) {
    void* range = mmap(nullptr, capacity_ + kGranule, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    require(range != MAP_FAILED, "cannot reserve addresses for ", capacity_, " bytes of memory");
    base_ = static_cast<std::byte*>(range) + (kGranule - reinterpret_cast<uintptr_t>(range) % kGranule);
#ifdef MADV_HUGEPAGE
    madvise(base_, capacity_, MADV_HUGEPAGE);
#endif
  }

  void* address(size_t offset, size_t /*bytes*/) const override { return base_ + offset; }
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

// No kernel runs in a dry run, but the host may still write and read a tensor, so blocks need real addresses.
// Where addresses are limited (ulimit -v), the blocks that lie beyond the mapped range overlap at its end.
// That does no harm, since their values mean nothing.
class DryPages final : public Pages {
 public:
  DryPages() {
    while (!map() && mapped_ > kGranule) mapped_ /= 2;
    if (mapped_ < kCapacity) {  // leaves most of the addresses that remain to the rest of the program
      munmap(base_, mapped_);
      mapped_ /= 4;
      require(map(), "cannot reserve addresses for a dry run");
    }
  }
  ~DryPages() override { munmap(base_, mapped_); }

  void* address(size_t offset, size_t bytes) const override {
    const size_t last_place = (mapped_ - std::min(bytes, mapped_)) / Arena::kAlignment * Arena::kAlignment;
    return static_cast<std::byte*>(base_) + std::min(offset, last_place);
  }
  size_t capacity() const override { return kCapacity; }
  bool grow(size_t /*from*/, size_t /*to*/) override { return true; }
  size_t shrink(size_t /*from*/, size_t to) override { return to; }
  void* allocate_alone(size_t /*bytes*/) override { return nullptr; }
  void free_alone(void* /*block*/) override {}

 private:
  static constexpr size_t kCapacity = size_t{1} << 44;

  bool map() {
    base_ =
        mmap(nullptr, mapped_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    return base_ != MAP_FAILED;
  }

  size_t mapped_ = kCapacity;
  void* base_ = nullptr;
};

}  // namespace

std::unique_ptr<Pages> make_dry_pages() { return std::make_unique<DryPages>(); }
std::unique_ptr<Pages> make_cpu_pages() { return std::make_unique<CpuPages>(); }

}  // namespace ft::detail
