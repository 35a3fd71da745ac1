// transport.h for builds without MPI.
#include "flashtape/core/parallel/transport.h"

namespace ft::detail::mpi {

Place join(int launched) {
  fail("this was launched as ", launched,
       " ranks, but this build of Flashtape has no MPI. Install it (on Debian, "
       "libopenmpi-dev and openmpi-bin), and build again in an empty build folder",
       how_to_run_alone());
}

Transfer start(const Collective& /*c*/, const Members& /*members*/) { return {}; }
void abort(int /*code*/) {}

}  // namespace ft::detail::mpi
