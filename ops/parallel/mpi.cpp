// An MPI call that fails ends the job by itself, so none is checked.
#include <mpi.h>

#include <cstdlib>
#include <memory>

#include "flashtape/core/machine.h"
#include "flashtape/ops/parallel/transport.h"

namespace ft::detail::mpi {
namespace {

// MPI counts in ints, so a large tensor goes in pieces. Calls f(address, count) for each.
template <class F>
void in_pieces(const Tensor& x, size_t element_bytes, const F& f) {
  constexpr size_t kMostBytes = size_t{1} << 30;
  auto* data = static_cast<std::byte*>(const_cast<void*>(x.raw()));
  for (size_t at = 0; at < x.bytes(); at += kMostBytes)
    f(data + at, static_cast<int>(std::min(kMostBytes, x.bytes() - at) / element_bytes));
}

}  // namespace

Place join(int launched) {
  int started = 0, provided = 0;
  MPI_Initialized(&started);
  if (started == 0) {
    MPI_Init_thread(nullptr, nullptr, MPI_THREAD_FUNNELED, &provided);
    std::atexit([] { MPI_Finalize(); });
  }
  Place place{};
  MPI_Comm_rank(MPI_COMM_WORLD, &place.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &place.size);
  require(place.size == launched, "the launcher started ", launched, " processes, but MPI joined ",
          place.size, ": use the mpirun of the MPI that Flashtape was built with, or srun --mpi=pmix");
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

Transfer start(const Collective& c) {
  const auto requests = std::make_shared<std::vector<MPI_Request>>();
  const auto next = [&] { return &requests->emplace_back(); };
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Datatype real = c.x.dtype() == DType::f64 ? MPI_DOUBLE : MPI_FLOAT;
  (c.kind == Collective::exchange ? c.received : c.x).mutable_raw();  // marks it as changed
  if (c.kind == Collective::exchange) {
    in_pieces(c.received, 1,
              [&](void* at, int n) { MPI_Irecv(at, n, MPI_BYTE, c.from, 0, MPI_COMM_WORLD, next()); });
    in_pieces(c.x, 1,
              [&](void* at, int n) { MPI_Isend(at, n, MPI_BYTE, c.root, 0, MPI_COMM_WORLD, next()); });
  } else if (c.kind == Collective::broadcast) {
    in_pieces(c.x, 1, [&](void* at, int n) { MPI_Ibcast(at, n, MPI_BYTE, c.root, MPI_COMM_WORLD, next()); });
  } else {
    in_pieces(c.x, size_of(c.x.dtype()), [&](void* at, int n) {
      c.kind == Collective::all_reduce
          ? MPI_Iallreduce(MPI_IN_PLACE, at, n, real, MPI_SUM, MPI_COMM_WORLD, next())
          : MPI_Ireduce(rank == c.root ? MPI_IN_PLACE : at, rank == c.root ? at : nullptr, n, real, MPI_SUM,
                        c.root, MPI_COMM_WORLD, next());
    });
  }
  return Transfer([requests, held = c](bool block) {
    const int count = static_cast<int>(requests->size());
    int done = 0;
    block ? MPI_Waitall(count, requests->data(), MPI_STATUSES_IGNORE)
          : MPI_Testall(count, requests->data(), &done, MPI_STATUSES_IGNORE);
  });
}

void abort(int code) { MPI_Abort(MPI_COMM_WORLD, code); }

}  // namespace ft::detail::mpi
