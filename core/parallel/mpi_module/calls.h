// The calls of MPI that mpi.cpp needs. They are in a module of their own, which only the ranks of a job load,
// so that no program depends on MPI's libraries. The module uses nothing else of Flashtape.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

namespace ft::detail::mpi {

struct Place {
  int rank, size, local_rank;
  std::vector<std::vector<int>> local_cores;  // the cores that each rank on this machine may use
};

// One operation on a buffer, in place.
struct Message {
  enum Kind { all_reduce, reduce, broadcast, send, receive };
  Kind kind;
  void* data;
  size_t bytes;
  size_t element_bytes;  // of the floating numbers that are summed
  int peer;              // the root, or the other rank, numbered within the group
};

// Lets messages progress, to their end if `block` is set, and returns whether all of them are done.
using Progress = std::function<bool(bool block)>;

struct Calls {
  Place (*join)(const std::vector<int>& own_cores);
  void (*leave)();  // This does nothing if the program started MPI itself.
  // `members` has the job's number for each rank of the group. Their first call waits for all of them.
  Progress (*post)(const std::vector<Message>& messages, const std::vector<int>& members);
  void (*abort)(int code);
};

}  // namespace ft::detail::mpi

extern "C" const ft::detail::mpi::Calls* flashtape_mpi_calls();
