// What MPI and NCCL each do for a Group. mpi.cpp and nccl.cu implement it.
#pragma once

#include "flashtape/core/parallel/group.h"
#include "flashtape/core/parallel/mpi_module/calls.h"

namespace ft::detail {

// The job's number for each rank of a group.
using Members = std::vector<int>;

// Ranks are numbered within the group.
struct Collective {
  enum Kind { all_reduce, reduce, broadcast, exchange, all_gather, reduce_scatter };
  Kind kind;
  Tensor x;
  int root = 0;  // or where an exchange sends x
  Tensor received{};
  int from = 0;
};

// For messages, such as "an all-reduce among ranks 0, 2".
std::string describe_transfer(Collective::Kind kind, const Members& members);

namespace mpi {

Place join(int launched);
std::string how_to_run_alone();  // ends the message of a job that cannot be joined
Transfer start(const Collective& c, const Members& members);
void abort(int code);

}  // namespace mpi

namespace nccl {
Transfer start(const Collective& c, const Group& group, const Members& members);
}

}  // namespace ft::detail
