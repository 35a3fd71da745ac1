// Turns collectives on the CPU into MPI's messages, and limits the time that they may take.
#include <cstdlib>
#include <memory>

#include "flashtape/core/machine.h"
#include "flashtape/core/parallel/transport.h"
#include "flashtape/core/parallel/watchdog.h"
#include "flashtape/core/shared_library.h"

namespace ft::detail::mpi {
namespace {

const Calls* calls = nullptr;  // from join() on

// A transfer that MPI is working on, with the tensors that it reads and writes.
struct InFlight {
  bool is_done() const { return progress(/*block=*/false); }
  void wait() const {
    const TimedWait timed(description);
    progress(/*block=*/true);
  }

  Collective collective;
  std::string description;
  Progress progress;
};

// Holds each transfer until it is done, even if its Transfer is dropped. Waiting when that happens instead
// would hide an exception on one rank behind a wait for the others.
std::vector<std::shared_ptr<InFlight>>& unfinished() {
  static auto* const transfers = new std::vector<std::shared_ptr<InFlight>>;  // It outlives the allocator.
  return *transfers;
}

void leave_job() {
  for (const std::shared_ptr<InFlight>& transfer : unfinished()) transfer->wait();
  calls->leave();  // This waits without a limit, since a program may leave rank 0 with more work of its own.
}

std::vector<Message> messages_of(const Collective& c) {
  const auto message = [](Message::Kind kind, const Tensor& x, int peer) {
    void* data = kind == Message::send ? const_cast<void*>(x.raw()) : x.mutable_raw();
    return Message{kind, data, x.bytes(), size_of(x.dtype()), peer};
  };
  switch (c.kind) {
    case Collective::all_reduce: return {message(Message::all_reduce, c.x, 0)};
    case Collective::reduce: return {message(Message::reduce, c.x, c.root)};
    case Collective::broadcast: return {message(Message::broadcast, c.x, c.root)};
    case Collective::exchange:
      return {message(Message::receive, c.received, c.from), message(Message::send, c.x, c.root)};
    case Collective::all_gather:
    case Collective::reduce_scatter: break;
  }
  // Each rank is the root for its own part.
  const auto kind = c.kind == Collective::all_gather ? Message::broadcast : Message::reduce;
  std::vector<Message> parts(c.x.dim(0));
  for (int root = 0; root < c.x.dim(0); ++root) parts[root] = message(kind, c.x.select(0, root), root);
  return parts;
}

}  // namespace

Place join(int launched) {
  const SharedLibrary module{"libflashtape_mpi.so"};
  require(module.error().empty(), "this was launched as ", launched, " ranks, but Flashtape has no MPI (",
          module.error(),
          "). A package needs Open MPI (on Debian, openmpi-bin). A build from source also needs "
          "libopenmpi-dev, and then an empty build folder",
          how_to_run_alone());
  calls = module.function<decltype(flashtape_mpi_calls)>("flashtape_mpi_calls")();
  const TimedWait timed("the other ranks to start");
  Place place = calls->join(machine::allowed_cores());
  std::atexit(leave_job);
  set_rank_in_messages(place.rank);
  require(place.size == launched, "the launcher started ", launched, " processes, but MPI joined ",
          place.size, ": use the mpirun of the MPI that Flashtape was built with, or srun --mpi=pmix",
          how_to_run_alone());
  return place;
}

Transfer start(const Collective& c, const Members& members) {
  // Only the list holds a transfer that was dropped.
  std::erase_if(unfinished(), [](const auto& other) { return other.use_count() == 1 && other->is_done(); });
  const TimedWait timed("the other ranks of a group to join it");
  const auto transfer = std::make_shared<InFlight>(
      InFlight{c, describe_transfer(c.kind, members), calls->post(messages_of(c), members)});
  unfinished().push_back(transfer);
  return Transfer([transfer](bool block) {
    if (block) transfer->wait();
    if (transfer->is_done()) std::erase(unfinished(), transfer);
  });
}

void abort(int code) { calls->abort(code); }

}  // namespace ft::detail::mpi
