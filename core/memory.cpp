#include "flashtape/core/memory.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <unordered_map>
#include <unordered_set>

#include "flashtape/core/arena.h"
#include "flashtape/core/error.h"
#include "flashtape/core/gpu.h"
#include "flashtape/core/kernel.h"
#include "flashtape/core/random.h"
#include "flashtape/core/storage.h"

namespace ft {

struct detail::Ledger {
  explicit Ledger(std::unique_ptr<Pages> pages) : arena(std::move(pages)), limit(arena.pages().capacity()) {}

  // If memory is short, jobs that run side by side give up their blocks, and run in turn from there on.
  std::optional<size_t> allocate(size_t bytes) {
    if (freed_by_jobs.empty()) return arena.allocate(bytes, limit);
    if (const auto block = freed_by_jobs.back().extract(bytes)) return block.mapped();
    if (const std::optional<size_t> offset = arena.allocate(bytes, limit)) return offset;
    gpu::await_earlier_branches();
    free_blocks_of_jobs();
    return arena.allocate(bytes, limit);
  }
  void free(size_t offset, size_t bytes) {
    freed_by_jobs.empty() ? arena.free(offset, bytes) : void(freed_by_jobs.back().emplace(bytes, offset));
  }
  void free_blocks_of_jobs() {
    for (const auto& blocks : std::exchange(freed_by_jobs, {})) {
      for (const auto& [bytes, offset] : blocks) arena.free(offset, bytes);
    }
  }

  std::recursive_mutex mutex;
  Arena arena;
  size_t limit;
  memory::Usage usage;
  std::unordered_set<const Storage*> blocks;
  struct Bytes {
    size_t live = 0, peak = 0;
  };
  std::unordered_map<const std::string*, Bytes> by_scope;
  // While jobs run side by side, the blocks that each has freed, as sizes and offsets. Its kernels may still
  // be using them, so only that job can have them again.
  std::vector<std::multimap<size_t, size_t>> freed_by_jobs;
  uint64_t events = 0, last_trim = 0;  // allocations and trims are numbered together
};

namespace {

using detail::Ledger;
using detail::Storage;
using memory::format_bytes;

thread_local std::array<std::shared_ptr<Ledger>, 2> dry_ledgers;
thread_local std::vector<std::function<void()>> dry_run_undos;

// The real ones are never destroyed: tensors in static variables may outlive anything else.
const std::shared_ptr<Ledger>& ledger_of(Device device) {
  if (detail::dry_run()) return dry_ledgers[static_cast<size_t>(device)];
  if (device == Device::cpu) {
    static auto* const cpu = new std::shared_ptr(std::make_shared<Ledger>(detail::make_cpu_pages()));
    return *cpu;
  }
  static auto* const gpu = new std::shared_ptr(std::make_shared<Ledger>(detail::gpu::make_pages()));
  return *gpu;
}

// A ledger, locked for as long as this lives.
class Locked {
 public:
  explicit Locked(Ledger& ledger) : ledger_(ledger), lock_(ledger_.mutex) {}
  explicit Locked(Device device) : Locked(*ledger_of(device)) {}
  Ledger* operator->() const { return &ledger_; }

 private:
  Ledger& ledger_;
  std::lock_guard<std::recursive_mutex> lock_;
};

memory::DebugOptions debug;

const std::string* intern(std::string path) {
  static std::mutex mutex;
  static auto* const paths = new std::set<std::string>;
  const std::lock_guard lock(mutex);
  return &*paths->insert(std::move(path)).first;
}

std::string out_of_memory_message(const Storage& wanted) {
  const auto within = [](const std::string& scope) { return scope.empty() ? "" : " in " + scope; };
  const memory::Usage usage = memory::usage(wanted.device);
  std::ostringstream text;
  text << "out of memory on " << wanted.device << ": " << format_bytes(wanted.bytes) << " more is needed"
       << within(*wanted.scope) << ", with " << format_bytes(usage.live) << " in use and a limit of "
       << format_bytes(memory::limit(wanted.device));
  const std::vector<memory::Holding> held = memory::holdings(wanted.device);
  for (const Role role : kRoles) {
    if (usage.live_by_role[role] == 0) continue;
    text << "\n  " << name_of(role) << ": " << format_bytes(usage.live_by_role[role]);
    int listed = 0;
    for (const memory::Holding& holding : held) {
      if (holding.role != role || holding.scope.empty() || ++listed > 3) continue;
      text << (listed == 1 ? ", of which " : ", ") << format_bytes(holding.bytes) << within(holding.scope);
    }
  }
  return text.str();
}

}  // namespace

std::string_view name_of(Role role) {
  constexpr std::array kNames{"parameters", "gradients", "optimizer", "saved for backward", "temporaries"};
  return kNames[static_cast<size_t>(role)];
}

const std::string*& detail::current_scope() {
  thread_local const std::string* path = intern("");
  return path;
}

Scope::Scope(std::string_view name) : outer_(detail::current_scope()) {
  detail::current_scope() = intern((outer_->empty() ? "" : *outer_ + "/").append(name));
}

Scope::~Scope() { detail::current_scope() = outer_; }

Storage::Storage(size_t size, Device where, Role role)
    : bytes(size),
      device(where),
      scope(current_scope()),
      ledger_(ledger_of(device)),
      role_(role),
      isolated_(debug.isolate && !dry_run()) {
  const Locked ledger(*ledger_);
  if (bytes == 0) return;
  memory::Usage& usage = ledger->usage;
  if (bytes <= ledger->limit && usage.live <= ledger->limit - bytes) {
    if (isolated_) {
      data = ledger->arena.pages().allocate_alone(bytes);
    } else if (const std::optional<size_t> offset = ledger->allocate(bytes)) {
      offset_ = *offset;
      data = ledger->arena.pages().address(offset_, bytes);
    }
  }
  if (data == nullptr) throw OutOfMemory(out_of_memory_message(*this));
  ledger->blocks.insert(this);
  serial = ++ledger->events;
  usage.live += bytes;
  usage.live_by_role[role] += bytes;
  if (usage.live > usage.peak) usage.peak = usage.live, usage.peak_by_role = usage.live_by_role;
  Ledger::Bytes& in_scope = ledger->by_scope[scope];
  in_scope.peak = std::max(in_scope.peak, in_scope.live += bytes);
  // All ones is a NaN in every floating type.
  if (!debug.poison || dry_run()) return;
  device == Device::cpu ? void(std::memset(data, 0xFF, bytes)) : gpu::set_bytes(data, 0xFF, bytes);
}

Storage::Storage(void* borrowed, Device where, std::shared_ptr<void> owner)
    : Storage(size_t{0}, where, Role::temporary) {
  data = borrowed;
  owner_ = std::move(owner);
}

bool Storage::outlives_dry_run() const { return dry_run() && ledger_ != ledger_of(device); }

// On the GPU, kernels may still be using the block. That is safe: its next user queues on the same stream.
Storage::~Storage() {
  if (bytes == 0) return;
  const Locked ledger(*ledger_);
  isolated_ ? ledger->arena.pages().free_alone(data) : ledger->free(offset_, bytes);
  ledger->blocks.erase(this);
  ledger->usage.live -= bytes;
  ledger->by_scope[scope].live -= bytes;
  ledger->usage.live_by_role[role()] -= bytes;
}

void Storage::change_savers(int change) {
  const Locked ledger(*ledger_);
  ledger->usage.live_by_role[role()] -= bytes;
  savers_ += change;
  ledger->usage.live_by_role[role()] += bytes;
}

// Memory is handled alike with and without a graph, so that a plan and the first step foresee what a graph
// needs.
void detail::side_by_side(Device device, const std::vector<std::function<void()>>& jobs) {
  if (device == Device::cpu) {
    for (const auto& job : jobs) job();
    return;
  }
  const Locked ledger(device);
  require(ledger->freed_by_jobs.empty(), "jobs that run side by side cannot start others");
  const std::shared_ptr<void> on_exit(nullptr, [&](void*) { ledger->free_blocks_of_jobs(); });
  const auto run_job = [&](size_t i) {
    const bool is_short_of_memory = i > 0 && ledger->freed_by_jobs.empty();
    is_short_of_memory ? gpu::await_earlier_branches() : void(ledger->freed_by_jobs.emplace_back());
    jobs[i]();
  };
  if (!dry_run() && gpu::is_capturing()) return gpu::capture_branches(jobs.size(), run_job);
  for (size_t i = 0; i < jobs.size(); ++i) run_job(i);
}

bool detail::dry_run() { return dry_ledgers[0] != nullptr; }

void detail::undo_after_dry_run(std::function<void()> undo) { dry_run_undos.push_back(std::move(undo)); }

uint64_t detail::ledger_mark(Device device) { return Locked(device)->events; }

bool detail::disturbed_since(Device device, uint64_t mark) {
  const Locked ledger(device);
  return ledger->last_trim > mark ||
         std::ranges::any_of(ledger->blocks, [mark](const Storage* block) { return block->serial > mark; });
}

void detail::disturb(Device device) {
  const Locked ledger(device);
  ledger->last_trim = ++ledger->events;
}

bool detail::isolates_blocks() { return debug.isolate; }

namespace memory {

struct DryRun::Outer {
  std::array<std::shared_ptr<Ledger>, 2> ledgers;
  random::State random;
  size_t undos = dry_run_undos.size();
  std::vector<Tensor> steps{};
};

// A real run's first block on a device is the step of its random numbers.
DryRun::DryRun() : outer_(std::make_unique<Outer>(Outer{dry_ledgers, random::state()})) {
  for (auto& ledger : dry_ledgers) ledger = std::make_shared<Ledger>(detail::make_dry_pages());
  for (const Device device : {Device::cpu, Device::cuda})
    outer_->steps.push_back(Tensor::empty({}, DType::i32, device));
}

DryRun::~DryRun() {
  for (; dry_run_undos.size() > outer_->undos; dry_run_undos.pop_back()) dry_run_undos.back()();
  random::set_state(outer_->random);
  dry_ledgers = outer_->ledgers;
}

Usage usage(Device device) {
  const Locked ledger(device);
  Usage result = ledger->usage;
  result.reserved = ledger->arena.reserved();
  return result;
}

std::vector<Holding> holdings(Device device) {
  const Locked ledger(device);
  std::map<std::pair<std::string, Role>, size_t> totals;
  for (const Storage* block : ledger->blocks) totals[{*block->scope, block->role()}] += block->bytes;
  std::vector<Holding> result;
  result.reserve(totals.size());
  for (const auto& [key, bytes] : totals) result.push_back({key.first, key.second, bytes});
  std::stable_sort(result.begin(), result.end(), [](auto& a, auto& b) { return a.bytes > b.bytes; });
  return result;
}

void reset_peak(Device device) {
  const Locked ledger(device);
  ledger->usage.peak = ledger->usage.live;
  ledger->usage.peak_by_role = ledger->usage.live_by_role;
  for (auto& [scope, bytes] : ledger->by_scope) bytes.peak = bytes.live;
}

size_t peak_in_scope(Device device, std::string_view scope) {
  return Locked(device)->by_scope[intern(std::string(scope))].peak;
}

void release_cache(Device device) {
  const Locked ledger(device);
  ledger->arena.trim();
  ledger->last_trim = ++ledger->events;
}

size_t limit(Device device) { return Locked(device)->limit; }
void set_debug(const DebugOptions& options) { debug = options; }

void set_limit(Device device, size_t bytes) {
  const Locked ledger(device);
  ledger->limit = std::min(bytes, ledger->arena.pages().capacity());
}

}  // namespace memory
}  // namespace ft
