// How a job's ranks are arranged. Neighbouring ranks split a model's layers, since they communicate the most.
// The ranks that hold the same share of the model are its replicas. They divide the batch or form rings, and
// may shard the optimiser's state.
#pragma once

#include "flashtape/autograd/parameters.h"

namespace ft::detail {

// The `count` neighbouring ranks of the job that this rank is one of.
inline Group tensor_ranks_of(const Group& job, int count) {
  require(job.size() > 1 || count == 1, "--tensor ", count, " needs several ranks; launch it with mpirun");
  require(count >= 1 && job.size() % count == 0, "--tensor must divide the job's ", job.size(),
          " ranks, but is ", count, ". The numbers that would work are ", list_divisors(job.size()));
  return job.split([count](int rank) { return rank / count; });
}

struct Layout {
  Layout(const Group& job, const Parameters& parameters)
      : tensor(parameters.tensor_ranks()),
        replicas(job.split([count = tensor.size()](int rank) { return rank % count; })) {
    require(
        job.size() % tensor.size() == 0 && tensor == tensor_ranks_of(job, tensor.size()),
        "a model that is split over ranks needs a group that has those ranks side by side, such as the whole "
        "job's");
  }

  Group tensor, replicas;
};

}  // namespace ft::detail
