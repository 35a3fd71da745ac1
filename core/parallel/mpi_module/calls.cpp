// An MPI call that fails ends the job by itself, so none is checked.
#include "flashtape/core/parallel/mpi_module/calls.h"

#include <mpi.h>

#include <algorithm>
#include <map>

namespace ft::detail::mpi {
namespace {

int was_started_by_program = 0;

Place join_world(const std::vector<int>& own_cores) {
  int provided = 0;
  MPI_Initialized(&was_started_by_program);
  if (was_started_by_program == 0) MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
  Place place{};
  MPI_Comm_rank(MPI_COMM_WORLD, &place.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &place.size);
  MPI_Comm local{};
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &local);
  MPI_Comm_rank(local, &place.local_rank);
  int local_size = 0;
  MPI_Comm_size(local, &local_size);
  for (int rank = 0; rank < local_size; ++rank) {  // each rank in turn tells the others its cores
    std::vector<int>& cores = place.local_cores.emplace_back(own_cores);
    int count = static_cast<int>(cores.size());
    MPI_Bcast(&count, 1, MPI_INT, rank, local);
    cores.resize(count);
    MPI_Bcast(cores.data(), count, MPI_INT, rank, local);
  }
  MPI_Comm_free(&local);
  return place;
}

void leave_world() {
  if (was_started_by_program == 0) MPI_Finalize();
}

// Only a group's members take part in making its communicator, so that can wait for its first transfer.
MPI_Comm communicator_of(const std::vector<int>& members) {
  static std::map<std::vector<int>, MPI_Comm> made;
  const auto [place, is_new] = made.try_emplace(members);
  if (!is_new) return place->second;
  MPI_Group all{}, part{};
  MPI_Comm_group(MPI_COMM_WORLD, &all);
  MPI_Group_incl(all, static_cast<int>(members.size()), members.data(), &part);
  MPI_Comm_create_group(MPI_COMM_WORLD, part, 0, &place->second);
  MPI_Group_free(&part);
  MPI_Group_free(&all);
  return place->second;
}

int post_piece(const Message& m, void* at, int bytes, MPI_Comm comm, MPI_Request* request) {
  MPI_Datatype real = m.element_bytes == sizeof(double) ? MPI_DOUBLE : MPI_FLOAT;
  const int count = bytes / static_cast<int>(m.element_bytes);
  int rank = 0;
  MPI_Comm_rank(comm, &rank);
  switch (m.kind) {
    case Message::send: return MPI_Isend(at, bytes, MPI_BYTE, m.peer, 0, comm, request);
    case Message::receive: return MPI_Irecv(at, bytes, MPI_BYTE, m.peer, 0, comm, request);
    case Message::broadcast: return MPI_Ibcast(at, bytes, MPI_BYTE, m.peer, comm, request);
    case Message::all_reduce: return MPI_Iallreduce(MPI_IN_PLACE, at, count, real, MPI_SUM, comm, request);
    case Message::reduce: break;
  }
  const bool is_root = rank == m.peer;
  return MPI_Ireduce(is_root ? MPI_IN_PLACE : at, is_root ? at : nullptr, count, real, MPI_SUM, m.peer, comm,
                     request);
}

Progress post(const std::vector<Message>& messages, const std::vector<int>& members) {
  constexpr size_t kMostBytes = size_t{1} << 30;  // MPI counts in ints, so a large buffer goes in pieces.
  MPI_Comm comm = communicator_of(members);
  std::vector<MPI_Request> requests;
  for (const Message& m : messages) {
    for (size_t at = 0; at < m.bytes; at += kMostBytes)
      post_piece(m, static_cast<std::byte*>(m.data) + at,
                 static_cast<int>(std::min(kMostBytes, m.bytes - at)), comm, &requests.emplace_back());
  }
  return [requests](bool block) mutable {
    const int count = static_cast<int>(requests.size());
    int done = 1;
    block ? MPI_Waitall(count, requests.data(), MPI_STATUSES_IGNORE)
          : MPI_Testall(count, requests.data(), &done, MPI_STATUSES_IGNORE);
    return done != 0;
  };
}

}  // namespace
}  // namespace ft::detail::mpi

const ft::detail::mpi::Calls* flashtape_mpi_calls() {
  using namespace ft::detail::mpi;
  static constexpr Calls kCalls{join_world, leave_world, post,
                                [](int code) { MPI_Abort(MPI_COMM_WORLD, code); }};
  return &kCalls;
}
