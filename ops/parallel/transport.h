// What MPI and NCCL each do for a Group. mpi.cpp (or no_mpi.cpp) and nccl.cu implement it.
#pragma once

#include "flashtape/ops/parallel/group.h"

namespace ft::detail {

struct Collective {
  enum Kind { all_reduce, reduce, broadcast, exchange };
  Kind kind;
  Tensor x;
  int root = 0;  // or where an exchange sends x
  Tensor received{};
  int from = 0;
};

namespace mpi {

struct Place {
  int rank, size, local_rank;
  std::vector<std::vector<int>> local_cores;  // the cores that each rank on this machine may use
};

Place join(int launched);
Transfer start(const Collective& c);
void abort(int code);

}  // namespace mpi

namespace nccl {
Transfer start(const Collective& c, const Group& group);
}

}  // namespace ft::detail
