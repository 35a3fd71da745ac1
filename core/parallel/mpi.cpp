// An MPI call that fails ends the job by itself, so none is checked.
#include <mpi.h>

#include <cstdlib>
#include <map>
#include <memory>

#include "flashtape/core/machine.h"
#include "flashtape/core/parallel/transport.h"
#include "flashtape/core/parallel/watchdog.h"

namespace ft::detail::mpi {
namespace {

// A transfer that MPI is working on, with the tensors that it reads and writes.
struct InFlight {
  bool is_done() {
    int done = 0;
    MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, MPI_STATUSES_IGNORE);
    return done != 0;
  }
  void wait() {
    const TimedWait timed(description);
    MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
  }

  Collective collective;
  std::string description;
  std::vector<MPI_Request> requests{};
};

// Holds each transfer until it is done, even if its Transfer is dropped. Waiting when that happens instead
// would hide an exception on one rank behind a wait for the others.
std::vector<std::shared_ptr<InFlight>>& unfinished() {
  static auto* const transfers = new std::vector<std::shared_ptr<InFlight>>;  // It outlives the allocator.
  return *transfers;
}

void leave_job() {
  for (const std::shared_ptr<InFlight>& transfer : unfinished()) transfer->wait();
  MPI_Finalize();  // This waits without a limit, since a program may leave rank 0 with more work of its own.
}

// Only a group's members take part in making its communicator, so that can wait for its first transfer.
MPI_Comm communicator_of(const Members& members) {
  static std::map<Members, MPI_Comm> made;
  const auto [place, is_new] = made.try_emplace(members);
  if (!is_new) return place->second;
  const TimedWait timed("the other ranks of a group to join it");
  MPI_Group all{}, part{};
  MPI_Comm_group(MPI_COMM_WORLD, &all);
  MPI_Group_incl(all, static_cast<int>(members.size()), members.data(), &part);
  MPI_Comm_create_group(MPI_COMM_WORLD, part, 0, &place->second);
  MPI_Group_free(&part);
  MPI_Group_free(&all);
  return place->second;
}

// MPI counts in ints, so a large tensor goes in pieces. Calls f(address, count) for each.
template <class F>
void in_pieces(const Tensor& x, size_t element_bytes, const F& f) {
  constexpr size_t kMostBytes = size_t{1} << 30;
  auto* data = static_cast<std::byte*>(const_cast<void*>(x.raw()));
  for (size_t at = 0; at < x.bytes(); at += kMostBytes)
    f(data + at, static_cast<int>(std::min(kMostBytes, x.bytes() - at) / element_bytes));
}

void post(const Collective& c, MPI_Comm comm, std::vector<MPI_Request>& requests) {
  const auto next = [&] { return &requests.emplace_back(); };
  int rank = 0;
  MPI_Comm_rank(comm, &rank);
  MPI_Datatype real = c.x.dtype() == DType::f64 ? MPI_DOUBLE : MPI_FLOAT;
  switch (c.kind) {
    case Collective::exchange:
      in_pieces(c.received, 1, [&](void* at, int n) { MPI_Irecv(at, n, MPI_BYTE, c.from, 0, comm, next()); });
      return in_pieces(c.x, 1, [&](void* at, int n) { MPI_Isend(at, n, MPI_BYTE, c.root, 0, comm, next()); });
    case Collective::broadcast:
      return in_pieces(c.x, 1, [&](void* at, int n) { MPI_Ibcast(at, n, MPI_BYTE, c.root, comm, next()); });
    case Collective::all_reduce:
      return in_pieces(c.x, size_of(c.x.dtype()), [&](void* at, int n) {
        MPI_Iallreduce(MPI_IN_PLACE, at, n, real, MPI_SUM, comm, next());
      });
    case Collective::reduce:
      return in_pieces(c.x, size_of(c.x.dtype()), [&](void* at, int n) {
        const bool is_root = rank == c.root;
        MPI_Ireduce(is_root ? MPI_IN_PLACE : at, is_root ? at : nullptr, n, real, MPI_SUM, c.root, comm,
                    next());
      });
    case Collective::all_gather:
    case Collective::reduce_scatter:  // Each rank is the root for its own part.
      const auto kind = c.kind == Collective::all_gather ? Collective::broadcast : Collective::reduce;
      for (int root = 0; root < c.x.dim(0); ++root) post({kind, c.x.select(0, root), root}, comm, requests);
  }
}

}  // namespace

Place join(int launched) {
  const TimedWait timed("the other ranks to start");
  int started = 0, provided = 0;
  MPI_Initialized(&started);
  if (started == 0) {
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    std::atexit(leave_job);
  }
  Place place{};
  MPI_Comm_rank(MPI_COMM_WORLD, &place.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &place.size);
  set_rank_in_messages(place.rank);
  require(place.size == launched, "the launcher started ", launched, " processes, but MPI joined ",
          place.size, ": use the mpirun of the MPI that Flashtape was built with, or srun --mpi=pmix",
          how_to_run_alone());
  MPI_Comm local{};
  MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &local);
  MPI_Comm_rank(local, &place.local_rank);
  int local_size = 0;
  MPI_Comm_size(local, &local_size);
  for (int rank = 0; rank < local_size; ++rank) {  // each rank in turn tells the others its cores
    std::vector<int>& cores = place.local_cores.emplace_back(machine::allowed_cores());
    int count = static_cast<int>(cores.size());
    MPI_Bcast(&count, 1, MPI_INT, rank, local);
    cores.resize(count);
    MPI_Bcast(cores.data(), count, MPI_INT, rank, local);
  }
  MPI_Comm_free(&local);
  return place;
}

Transfer start(const Collective& c, const Members& members) {
  // Only the list holds a transfer that was dropped.
  std::erase_if(unfinished(), [](const auto& other) { return other.use_count() == 1 && other->is_done(); });
  const auto transfer = std::make_shared<InFlight>(InFlight{c, describe_transfer(c.kind, members)});
  (c.kind == Collective::exchange ? c.received : c.x).mutable_raw();  // marks it as changed
  post(c, communicator_of(members), transfer->requests);
  unfinished().push_back(transfer);
  return Transfer([transfer](bool block) {
    if (block) transfer->wait();
    if (transfer->is_done()) std::erase(unfinished(), transfer);
  });
}

void abort(int code) { MPI_Abort(MPI_COMM_WORLD, code); }

}  // namespace ft::detail::mpi
