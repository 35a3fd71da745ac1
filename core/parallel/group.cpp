#include <unistd.h>

#include <array>
#include <cstdlib>
#include <mutex>
#include <numeric>
#include <set>

#include "flashtape/core/gpu.h"
#include "flashtape/core/kernel.h"
#include "flashtape/core/machine.h"
#include "flashtape/core/parallel/transport.h"

namespace ft {
namespace {

using namespace detail;

// As Open MPI, MPICH and Slurm tell it. MPI is not started for one process, since that takes a while.
constexpr std::array kRankCounts{"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"};
int launched_ranks() {
  for (const char* name : kRankCounts) {
    if (const char* value = std::getenv(name)) return std::atoi(value);
  }
  return 1;
}

Members first_ranks(int count) {
  Members members(count);
  std::iota(members.begin(), members.end(), 0);
  return members;
}

// Returns the one lasting copy of this list.
const Members* lasting(const Members& members) {
  static std::mutex mutex;
  static auto* const all = new std::set<Members>;
  const std::lock_guard lock(mutex);
  return &*all->insert(members).first;
}

}  // namespace

std::string detail::mpi::how_to_run_alone() {
  std::string advice = ". To train in this process alone, first run: unset";
  for (const char* name : kRankCounts) advice += std::getenv(name) != nullptr ? detail::join(' ', name) : "";
  return advice;
}

std::string detail::describe_transfer(Collective::Kind kind, const Members& members) {
  constexpr std::array kNames{"an all-reduce", "a reduce",      "a broadcast",
                              "an exchange",   "an all-gather", "a reduce-scatter"};
  const std::string between = members.size() == 3  ? join(members[1], ", ")
                              : members.size() > 3 ? join(members[1], ", ..., ")
                                                   : "";
  return join(kNames.at(kind), " among ranks ", members.front(), ", ", between, members.back());
}

Group::Group(const Members& members, int rank, bool is_planned) {
  if (members.size() == 1) return;  // All groups of one are equal.
  members_ = lasting(members);
  rank_ = rank;
  size_ = static_cast<int>(members.size());
  is_planned_ = is_planned;
}

Group Group::planned(int size, int rank) {
  require(0 <= rank && rank < size && size <= 1 << 20,
          "a planned job needs from 1 to 2^20 ranks, and one of them; got rank ", rank, " of ", size);
  return {first_ranks(size), rank, true};
}

Group Group::split(const std::function<int(int)>& colour_of) const {
  if (size_ == 1) return *this;
  const int own_colour = colour_of(rank_);
  Members members;
  int new_rank = 0;
  for (int rank = 0; rank < size_; ++rank) {
    if (rank == rank_) new_rank = static_cast<int>(members.size());
    if (colour_of(rank) == own_colour) members.push_back(members_->at(rank));
  }
  return {members, new_rank, is_planned_};
}

Transfer Group::start(const Collective& c) const {
  if (size_ == 1 || dry_run()) return {};
  require(!is_planned_, "a planned group has no other ranks to communicate with; use it in a dry run");
  const bool sums = c.kind == Collective::all_reduce || c.kind == Collective::reduce ||
                    c.kind == Collective::reduce_scatter;
  const bool can_sum =
      is_floating(c.x.dtype()) && (c.x.device() == Device::cuda || size_of(c.x.dtype()) >= 4);
  require(
      c.x.is_contiguous() && (!sums || can_sum),
      "a transfer needs a contiguous tensor, and a sum a floating one, which on the CPU is f32 or f64; got ",
      c.x);
  require(0 <= std::min(c.root, c.from) && std::max(c.root, c.from) < size_, "there are only ", size_,
          " ranks");
  const bool has_parts = c.kind == Collective::all_gather || c.kind == Collective::reduce_scatter;
  require(!has_parts || (c.x.rank() >= 1 && c.x.dim(0) == size_), "expected a part for each of ", size_,
          " ranks, got ", c.x);
  if constexpr (kBuiltWithCuda) {
    if (c.x.device() == Device::cuda) return nccl::start(c, *this, *members_);
  }
  return mpi::start(c, *members_);
}

Group Group::world() {
  static const Group result = [] {
    if (launched_ranks() <= 1) return Group();
    require(std::getenv("SLURM_PTY_PORT") == nullptr || isatty(STDIN_FILENO) == 0, "this is the terminal of ",
            launched_ranks(), " tasks of srun --pty, and the others will not join it",
            mpi::how_to_run_alone());
    const mpi::Place place = mpi::join(launched_ranks());
    gpu::preferred_ordinal = place.local_rank;
    if (std::getenv("OMP_NUM_THREADS") == nullptr)
      set_thread_count(
          machine::share_of_cores(place.local_cores, place.local_rank, machine::cores_in_quota()));
    memory::set_limit(Device::cpu, memory::limit(Device::cpu) / place.local_cores.size());
    return Group(first_ranks(place.size), place.rank, false);
  }();
  return result;
}

Transfer Group::all_reduce(const Tensor& x) const { return start({Collective::all_reduce, x}); }
Transfer Group::reduce(const Tensor& x, int root) const { return start({Collective::reduce, x, root}); }
Transfer Group::broadcast(const Tensor& x, int root) const { return start({Collective::broadcast, x, root}); }
Transfer Group::all_gather(const Tensor& x) const { return start({Collective::all_gather, x}); }
Transfer Group::reduce_scatter(const Tensor& x) const { return start({Collective::reduce_scatter, x}); }

Transfer Group::exchange(const Tensor& sent, int to, const Tensor& received, int from) const {
  require(to != rank_ && from != rank_ && received.is_contiguous() && received.device() == sent.device(),
          "an exchange is with other ranks, and into a contiguous tensor on the same device");
  return start({Collective::exchange, sent, to, received, from});
}

double Group::sum(double value) const {
  if (size_ == 1) return value;
  const Tensor x = Tensor::full({}, value, DType::f64);
  all_reduce(x).wait();
  return x.item();
}

void Group::abort(int code) const {
  if (size_ > 1 && !is_planned_) mpi::abort(code);
  std::_Exit(code);
}

}  // namespace ft
