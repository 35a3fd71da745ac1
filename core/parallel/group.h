// Communication between the processes (ranks) of a job that mpirun or srun launched. CPU tensors are sent by
// MPI, and GPU tensors by NCCL.
#pragma once

#include <functional>
#include <utility>

#include "flashtape/core/tensor.h"

namespace ft {
namespace detail {
struct Collective;
}

// An asynchronous transfer in progress. Do not use its tensors until after wait(). They stay alive until it
// ends, even if it is dropped without a wait.
class Transfer {
 public:
  Transfer() = default;
  explicit Transfer(std::function<void(bool block)> advance) : advance_(std::move(advance)) {}

  // Waits for the transfer to finish. On the GPU, only later kernels wait, and the host continues.
  void wait() {
    if (advance_) std::exchange(advance_, nullptr)(true);
  }
  // Lets the transfer progress without blocking. MPI moves data only while it is being called.
  void poll() const {
    if (advance_) advance_(false);
  }

 private:
  std::function<void(bool)> advance_;
};

// The ranks of a job, or some of them. Every rank of a group must make the same calls in the same order.
// Tensors must be contiguous. Those that are summed must be floating, and on the CPU f32 or f64.
class Group {
 public:
  Group() = default;  // this process alone, for which every transfer does nothing

  // Returns the whole job, or this process alone if no launcher started several. Call it before the GPU is
  // first used, because it gives each rank the GPU of its local rank, and its share of the machine's threads
  // and memory. Throws if there are several ranks and MPI does not load.
  static Group world();

  // Returns the view that one rank would have of a job that is not running. It serves a memory::DryRun, in
  // which transfers do nothing. Outside one, its transfers throw.
  static Group planned(int size, int rank = 0);

  int rank() const { return rank_; }
  int size() const { return size_; }
  bool operator==(const Group&) const = default;

  // Returns the group of the ranks that have the same colour as this one, in their present order.
  // `colour_of` is called for every rank of this group, so no communication is needed.
  Group split(const std::function<int(int rank)>& colour_of) const;

  // These work in place. all_reduce leaves the sum of x on every rank, reduce leaves it on `root` only, and
  // broadcast copies root's x to every rank.
  [[nodiscard]] Transfer all_reduce(const Tensor& x) const;
  [[nodiscard]] Transfer reduce(const Tensor& x, int root) const;
  [[nodiscard]] Transfer broadcast(const Tensor& x, int root) const;
  // In these two, x is [size(), ...], and rank r owns x[r]. all_gather copies each rank's own part to every
  // rank. reduce_scatter leaves the sum of all ranks' x[r] in rank r's x[r].
  [[nodiscard]] Transfer all_gather(const Tensor& x) const;
  [[nodiscard]] Transfer reduce_scatter(const Tensor& x) const;
  // Sends to one other rank while it receives from another.
  [[nodiscard]] Transfer exchange(const Tensor& sent, int to, const Tensor& received, int from) const;
  // Returns the sum of `value` over all ranks. It blocks until every rank has called it.
  double sum(double value) const;

  // Ends every rank of the job at once. Call it after an error on one rank, or the others will wait for that
  // rank until the time limit.
  [[noreturn]] void abort(int code) const;

  // The longest that this process waits for other ranks, in seconds. If a transfer takes longer, or NCCL
  // reports a broken link, the process prints the cause and exits with 1, and the launcher ends the job.
  static constexpr double kDefaultTimeLimit = 600;
  static double time_limit();
  static void set_time_limit(double seconds);

 private:
  Group(const std::vector<int>& members, int rank, bool is_planned);
  Transfer start(const detail::Collective& collective) const;

  // Derivatives can capture only plain values, so this points into a list that lasts as long as the process.
  const std::vector<int>* members_ = nullptr;  // the job's number for each rank
  int rank_ = 0, size_ = 1;
  bool is_planned_ = false;
};

}  // namespace ft
