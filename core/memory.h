// Flashtape records the size of every tensor that it allocates, by device, role and scope. We call this
// record the ledger, and every memory figure that Flashtape reports is read from it. This header also has the
// memory limit and dry runs.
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

// What a tensor's memory is used for. `saved` is a temporary that a tape keeps for backward. Gradients of
// activations count as temporaries.
enum class Role : uint8_t { parameter, gradient, optimizer, saved, temporary };

inline constexpr std::array kRoles{Role::parameter, Role::gradient, Role::optimizer, Role::saved,
                                   Role::temporary};

std::string_view name_of(Role role);

// While a Scope lives, the ledger records this thread's allocations under `name`. Scopes nest, which gives
// paths such as "block3/attention".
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

// One device's memory, in bytes.
struct Usage {
  size_t live = 0;      // held by tensors now
  size_t peak = 0;      // the maximum of `live` since reset_peak
  size_t reserved = 0;  // taken from the system: the live bytes plus those cached for reuse
  BytesByRole live_by_role;
  BytesByRole peak_by_role;  // at the moment of the peak
};

struct Holding {
  std::string scope;
  Role role;
  size_t bytes;
};

Usage usage(Device device);
// Returns the live bytes of each scope and role, largest first.
std::vector<Holding> holdings(Device device);
// Returns the peak of the live bytes in exactly this scope, without nested ones, since reset_peak.
size_t peak_in_scope(Device device, std::string_view scope);
void reset_peak(Device device);
// Gives cached memory back to the system, as far as live tensors allow.
void release_cache(Device device);

// The limit on reserved bytes: an allocation that would exceed it throws OutOfMemory. Its default, which is
// also its maximum, is the memory that was free on the GPU, or 90% of the memory that was available on the
// CPU.
size_t limit(Device device);
void set_limit(Device device, size_t bytes);

// Shows how much memory real code would need, without running it. While a DryRun lives, kernels do not run,
// and this thread's new tensors get no memory, so their values are meaningless. They are recorded in separate
// ledgers, which start with no limit. It works for either device, and assumes an H100 if there is no GPU.
// Existing tensors and parameters are left unchanged. Nothing created during a dry run may be used after it.
class DryRun {
 public:
  DryRun();
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;
  ~DryRun();

 private:
  struct Outer;
  std::unique_ptr<Outer> outer_;  // the state to restore
};

struct DebugOptions {
  bool poison = false;   // fill new blocks with NaN, to expose reads of uninitialised memory
  bool isolate = false;  // allocate each block separately, so ASan and compute-sanitizer see overruns
};
void set_debug(const DebugOptions& options);

// Formats 1536 as "1.5 KiB".
std::string format_bytes(size_t bytes);
// Parses a size such as "8GiB", "500 MB" or "1024".
size_t parse_bytes(std::string_view text);

}  // namespace memory

namespace detail {
bool dry_run();
}

}  // namespace ft
