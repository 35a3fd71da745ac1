// The GPU and the stream that Flashtape uses, for programs with GPU work of their own.
// <flashtape/flashtape.h> leaves this header out: include it as <flashtape/cuda.h>. Its functions throw if
// there is no usable GPU.
#pragma once

#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#else  // A program that only passes streams on needs no toolkit.
using cudaStream_t = struct CUstream_st*;
#endif

namespace ft {

// The GPU's number, as cudaSetDevice() takes it.
int cuda_device();

// The stream on which Flashtape queues all of its GPU work. A kernel that is launched on it runs after the
// ops that made its inputs and before those that read its results, so it needs no synchronisation, and it
// becomes part of a step's CUDA graph.
cudaStream_t cuda_stream();

// Makes every thread's later work go to `stream`, which may be the default stream, 0. It first waits, on the
// GPU, for all that is queued on the previous stream, and so each stream must live until the next has been
// set. Setting the same stream again costs next to nothing. Throws if either stream is recording a CUDA
// graph.
void set_cuda_stream(cudaStream_t stream);

}  // namespace ft
