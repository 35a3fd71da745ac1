// The ledger: every tensor's bytes, by device, role and scope. All memory figures are read from here.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "flashtape/core/device.h"

namespace ft {

// `saved` is a temporary that a tape keeps for backward. Gradients of activations are temporaries.
enum class Role : uint8_t { parameter, gradient, optimizer, saved, temporary };

inline constexpr std::array kRoles{Role::parameter, Role::gradient, Role::optimizer, Role::saved,
                                   Role::temporary};

std::string_view name_of(Role role);

// While it lives, this thread's allocations are booked under `name`, inside any enclosing scope:
// "block3/attention".
class Scope {
 public:
  explicit Scope(std::string_view name);
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope();

 private:
  const std::string* outer_;
};

namespace memory {

class BytesByRole {
 public:
  size_t operator[](Role role) const { return bytes_[static_cast<size_t>(role)]; }
  size_t& operator[](Role role) { return bytes_[static_cast<size_t>(role)]; }

 private:
  std::array<size_t, 5> bytes_{};
};

struct Usage {
  size_t live = 0;      // held by tensors now
  size_t peak = 0;      // the most that was live since reset_peak
  size_t reserved = 0;  // taken from the system: live, and cached for reuse
  BytesByRole live_by_role;
  BytesByRole peak_by_role;  // at the moment of the peak
};

struct Holding {
  std::string scope;
  Role role;
  size_t bytes;
};

Usage usage(Device device);
// The live bytes of each scope and role, largest first.
std::vector<Holding> holdings(Device device);
// The most bytes that were allocated in exactly this scope and live at once, since reset_peak.
size_t peak_in_scope(Device device, std::string_view scope);
void reset_peak(Device device);
// Gives cached memory back to the system, as far as live tensors allow.
void release_cache(Device device);

// An allocation that would take more than the limit from the system throws OutOfMemory. It starts at, and
// never exceeds, the memory that was free on the GPU, or nine tenths of the memory that was available on the
// CPU.
size_t limit(Device device);
void set_limit(Device device, size_t bytes);

// While it lives, this thread's new tensors are booked in ledgers of their own, which hold no memory and
// start with no limit, and kernels do not run. So real code shows what it would need, on either device, with
// no GPU: one that is absent is taken to be an H100. Values that are read mean nothing. Tensors and
// parameters from before it stay as they were, and what was made within it must not be used after it.
class DryRun {
 public:
  DryRun();
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;
  ~DryRun();

 private:
  struct Outer;
  std::unique_ptr<Outer> outer_;  // what to go back to
};

struct DebugOptions {
  bool poison = false;   // fill fresh blocks with NaN, to expose reads of what nothing wrote
  bool isolate = false;  // one system allocation a block, so that ASan and compute-sanitizer see overruns
};
void set_debug(const DebugOptions& options);

// 1536 as "1.5 KiB"; and back, from the likes of "8GiB", "500 MB" or "1024".
std::string format_bytes(size_t bytes);
size_t parse_bytes(std::string_view text);

}  // namespace memory

namespace detail {
bool dry_run();
}

}  // namespace ft
