// A CUDA graph keeps the numbers that the host gave its kernels when it was recorded. Ops note the ones that
// a model chooses, so that Replay can tell whether two runs of the same work agree on them.
#pragma once

#include <bit>
#include <cstdint>

namespace ft::detail {

// A hash of all that this thread has noted since it was last set to 0.
inline thread_local uint64_t host_values = 0;

template <class... Numbers>
void note_host_values(Numbers... numbers) {
  ((host_values = (std::rotl(host_values, 23) ^ std::bit_cast<uint64_t>(static_cast<double>(numbers))) *
                  0x9E3779B97F4A7C15),
   ...);
}

}  // namespace ft::detail
