#include <cstdlib>

#include "flashtape/core/gpu.h"
#include "flashtape/core/kernel.h"
#include "flashtape/core/machine.h"
#include "flashtape/ops/parallel/transport.h"

namespace ft {
namespace {

using namespace detail;

// As Open MPI, MPICH and Slurm tell it. MPI is not started for one process, since that takes a while.
int launched_ranks() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    if (const char* value = std::getenv(name)) return std::atoi(value);
  }
  return 1;
}

Transfer start(const Collective& c, const Group& group) {
  if (group.size() == 1) return {};
  const bool sums = c.kind == Collective::all_reduce || c.kind == Collective::reduce;
  require(c.x.is_contiguous() && (!sums || c.x.dtype() == DType::f32 || c.x.dtype() == DType::f64),
          "a transfer needs a contiguous tensor, and a sum f32 or f64, got ", c.x);
  require(0 <= std::min(c.root, c.from) && std::max(c.root, c.from) < group.size(), "there are only ",
          group.size(), " ranks");
  if constexpr (kBuiltWithCuda) {
    if (c.x.device() == Device::cuda) return nccl::start(c, group);
  }
  return mpi::start(c);
}

}  // namespace

Group Group::world() {
  static const Group result = [] {
    Group group;
    if (launched_ranks() <= 1) return group;
    const mpi::Place place = mpi::join(launched_ranks());
    group.rank_ = place.rank;
    group.size_ = place.size;
    gpu::preferred_ordinal = place.local_rank;
    if (std::getenv("OMP_NUM_THREADS") == nullptr)
      set_thread_count(
          machine::share_of_cores(place.local_cores, place.local_rank, machine::cores_in_quota()));
    memory::set_limit(Device::cpu, memory::limit(Device::cpu) / place.local_cores.size());
    return group;
  }();
  return result;
}

Transfer Group::all_reduce(const Tensor& x) const { return start({Collective::all_reduce, x}, *this); }
Transfer Group::reduce(const Tensor& x, int root) const {
  return start({Collective::reduce, x, root}, *this);
}
Transfer Group::broadcast(const Tensor& x, int root) const {
  return start({Collective::broadcast, x, root}, *this);
}

Transfer Group::exchange(const Tensor& sent, int to, const Tensor& received, int from) const {
  require(to != rank_ && from != rank_ && received.is_contiguous() && received.device() == sent.device(),
          "an exchange is with other ranks, and into a contiguous tensor on the same device");
  return start({Collective::exchange, sent, to, received, from}, *this);
}

double Group::sum(double value) const {
  if (size_ == 1) return value;
  const Tensor x = Tensor::full({}, value, DType::f64);
  all_reduce(x).wait();
  return x.item();
}

void Group::abort(int code) const {
  if (size_ > 1) mpi::abort(code);
  std::_Exit(code);
}

}  // namespace ft
