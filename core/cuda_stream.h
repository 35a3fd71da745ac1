// Flashtape's CUDA stream, for programs with kernels of their own. <flashtape/flashtape.h> leaves this header
// out: include it as <flashtape/cuda.h>. It needs a build with CUDA.
#pragma once

#include <cuda_runtime.h>

namespace ft {

// The stream on which Flashtape queues all of its GPU work. A kernel that is launched on it runs after the
// ops that made its inputs and before those that read its results, so it needs no synchronisation, and it
// becomes part of a step's CUDA graph.
cudaStream_t cuda_stream();

}  // namespace ft
