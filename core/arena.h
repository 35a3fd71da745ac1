// Where blocks go: one range of addresses for each device, backed by memory from the bottom up.
// Freed neighbours merge, so a step reuses the memory of the last whatever its sizes.
#pragma once

#include <cstddef>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <utility>

namespace ft::detail {

// The system's side of an arena. Offsets are multiples of kGranule.
class Pages {
 public:
  static constexpr size_t kGranule = size_t{2} << 20;

  virtual ~Pages() = default;
  // Where the block at this offset lies.
  virtual void* address(size_t offset, size_t bytes) const = 0;
  // The most that can be backed without harm to the machine.
  virtual size_t capacity() const = 0;
  // Backs [from, to) with memory, or returns false.
  virtual bool grow(size_t from, size_t to) = 0;
  // Gives back what it can of [to, from), and returns the new end.
  virtual size_t shrink(size_t from, size_t to) = 0;
  // A block outside the range, whose bounds a sanitizer knows. Null if there is no room.
  virtual void* allocate_alone(size_t bytes) = 0;
  virtual void free_alone(void* block) = 0;
};

std::unique_ptr<Pages> make_cpu_pages();
// For a dry run: addresses that cost memory only where the host writes to them.
std::unique_ptr<Pages> make_dry_pages();

class Arena {
 public:
  static constexpr size_t kAlignment = 256;

  explicit Arena(std::unique_ptr<Pages> pages) : pages_(std::move(pages)) {}

  // The block's offset, or none if it cannot be placed below `limit`.
  std::optional<size_t> allocate(size_t bytes, size_t limit);
  void free(size_t offset, size_t bytes);
  // Returns the memory above the highest live block to the system.
  void trim();

  size_t reserved() const { return reserved_; }
  Pages& pages() const { return *pages_; }

 private:
  bool raise_top(size_t bytes, size_t limit);
  void add_hole(size_t offset, size_t bytes);
  void remove_hole(size_t offset, size_t bytes);

  std::unique_ptr<Pages> pages_;
  size_t top_ = 0;  // the end of the highest live block
  size_t reserved_ = 0;
  std::map<size_t, size_t> holes_;                     // offset to size, below top_
  std::set<std::pair<size_t, size_t>> holes_by_size_;  // (size, offset)
};

}  // namespace ft::detail
