// The processes of a job that mpirun or srun launched. CPU tensors move by MPI, and GPU tensors by NCCL.
#pragma once

#include <functional>
#include <utility>

#include "flashtape/core/tensor.h"

namespace ft {

// A transfer that has started. It keeps its tensors alive, and they must be left alone until wait().
class Transfer {
 public:
  Transfer() = default;
  explicit Transfer(std::function<void(bool block)> advance) : advance_(std::move(advance)) {}

  // On the GPU only later kernels wait, and the host goes on.
  void wait() {
    if (advance_) std::exchange(advance_, nullptr)(true);
  }
  // MPI moves data only while it is being called.
  void poll() const {
    if (advance_) advance_(false);
  }

 private:
  std::function<void(bool)> advance_;
};

// Every rank must make the same calls in the same order. Tensors are contiguous, and sums are of f32 or f64.
class Group {
 public:
  Group() = default;  // this process alone, for which every transfer does nothing

  // The whole job, or this process if no launcher started several. Call it before the GPU is first used: each
  // rank takes the GPU of its number on its machine, and its share of the machine's threads and memory.
  // Throws if there are several ranks and this build has no MPI.
  static Group world();

  int rank() const { return rank_; }
  int size() const { return size_; }

  // In place: on every rank, or only on `root`.
  [[nodiscard]] Transfer all_reduce(const Tensor& x) const;
  [[nodiscard]] Transfer reduce(const Tensor& x, int root) const;
  [[nodiscard]] Transfer broadcast(const Tensor& x, int root) const;
  // Sends to one other rank while it receives from another.
  [[nodiscard]] Transfer exchange(const Tensor& sent, int to, const Tensor& received, int from) const;
  // Waits.
  double sum(double value) const;

  // Ends every rank at once. An error on one must, or the others would wait for it for ever.
  [[noreturn]] void abort(int code) const;

 private:
  int rank_ = 0, size_ = 1;
};

}  // namespace ft
