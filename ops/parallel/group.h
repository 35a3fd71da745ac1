// Communication between the processes (ranks) of a job that mpirun or srun launched. CPU tensors are sent by
// MPI, and GPU tensors by NCCL.
#pragma once

#include <functional>
#include <utility>

#include "flashtape/core/tensor.h"

namespace ft {

// An asynchronous transfer in progress. It keeps its tensors alive. Do not use them until after wait().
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

// The ranks of a job. Every rank must make the same calls in the same order. Tensors must be contiguous, and
// those that are summed must be f32 or f64.
class Group {
 public:
  Group() = default;  // this process alone, for which every transfer does nothing

  // Returns the whole job, or this process alone if no launcher started several. Call it before the GPU is
  // first used, because it gives each rank the GPU of its local rank, and its share of the machine's threads
  // and memory. Throws if there are several ranks and this build has no MPI.
  static Group world();

  int rank() const { return rank_; }
  int size() const { return size_; }

  // These work in place. all_reduce leaves the sum of x on every rank, reduce leaves it on `root` only, and
  // broadcast copies root's x to every rank.
  [[nodiscard]] Transfer all_reduce(const Tensor& x) const;
  [[nodiscard]] Transfer reduce(const Tensor& x, int root) const;
  [[nodiscard]] Transfer broadcast(const Tensor& x, int root) const;
  // Sends to one other rank while it receives from another.
  [[nodiscard]] Transfer exchange(const Tensor& sent, int to, const Tensor& received, int from) const;
  // Returns the sum of `value` over all ranks. It blocks until every rank has called it.
  double sum(double value) const;

  // Ends every rank at once. Call it after an error on one rank, or the others will wait for that rank for
  // ever.
  [[noreturn]] void abort(int code) const;

 private:
  int rank_ = 0, size_ = 1;
};

}  // namespace ft
