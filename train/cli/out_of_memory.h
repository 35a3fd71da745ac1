// The program's last words when memory other than that of tensors runs out.
#pragma once

#include <cxxabi.h>
#include <sys/resource.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <new>
#include <typeinfo>

namespace ft::cli {

// This allocates nothing.
inline void print_out_of_memory() {
  rusage usage{};
  rlimit limit{};
  getrusage(RUSAGE_SELF, &usage);
  getrlimit(RLIMIT_AS, &limit);
  std::fprintf(stderr, "flashtape: out of memory: more is needed than the %ld MiB in use",
               usage.ru_maxrss >> 10);
  if (limit.rlim_cur != RLIM_INFINITY)
    std::fprintf(stderr, ", and ulimit -v allows %lu MiB of addresses", limit.rlim_cur >> 20);
  std::fputs("\n", stderr);
}

// A JSON tree allocates in its destructor, where no exception can be caught.
inline void explain_out_of_memory_in_destructors() {
  static const std::terminate_handler usual = std::set_terminate([] {
    const std::type_info* type = abi::__cxa_current_exception_type();
    if (type == nullptr || *type != typeid(std::bad_alloc)) usual();
    print_out_of_memory();
    std::_Exit(1);
  });
}

}  // namespace ft::cli
