#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "flashtape/core/memory.h"

namespace ft::detail {

// The path of this thread's innermost Scope. Paths are interned and never freed.
const std::string*& current_scope();

// Whether the cache was released after the mark was taken, or a block that was allocated after it still
// lives.
uint64_t ledger_mark(Device device);
bool disturbed_since(Device device, uint64_t mark);
// Makes disturbed_since() true for every earlier mark, so that each CUDA graph is recorded again.
void disturb(Device device);

// Whether DebugOptions::isolate is on, under which a freed block's addresses go back to the system.
bool isolates_blocks();

// Has the innermost dry run call `undo` when it ends. Later calls are undone first.
void undo_after_dry_run(std::function<void()> undo);

struct Ledger;

// A block of memory and its entry in the ledger. Tensors share it by reference count.
class Storage {
 public:
  Storage(size_t size, Device where, Role role);
  // Over the user's own memory, which counts as no bytes in the ledger.
  Storage(void* borrowed, Device where, std::shared_ptr<void> owner);
  Storage(const Storage&) = delete;
  Storage& operator=(const Storage&) = delete;
  ~Storage();

  // A temporary is booked as saved while any tape node keeps it, and once however many do.
  void change_savers(int change);
  Role role() const { return role_ == Role::temporary && savers_ > 0 ? Role::saved : role_; }
  bool is_borrowed() const { return bytes == 0 && data != nullptr; }
  // Whether a dry run is going on that began after this was made.
  bool outlives_dry_run() const;
  // False for what a dry run has made, unless it is a copy of real ids.
  bool has_values() const { return !dry_run() || outlives_dry_run() || holds_real_ids; }

  const size_t bytes;
  const Device device;
  const std::string* const scope;
  void* data = nullptr;
  uint64_t serial = 0;
  uint64_t version = 0;  // counts writes, so that a tape can tell that what it saved has changed
  bool holds_real_ids = false;

 private:
  std::shared_ptr<Ledger> ledger_;
  std::shared_ptr<void> owner_;  // of borrowed memory
  size_t offset_ = 0;            // in the arena
  Role role_;
  int savers_ = 0;
  bool isolated_ = false;
};

}  // namespace ft::detail
