// Flashtape's exception types, and the functions fail() and require() that throw them.
#pragma once

#include <initializer_list>
#include <sstream>
#include <stdexcept>
#include <string>

#if __cplusplus < 202002L
#error "Flashtape needs C++20: pass -std=c++20, also to nvcc"
#endif

namespace ft {

// The base of all that Flashtape throws. The message names the op, what it expected and what it got.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// Thrown when an allocation would exceed the memory limit or the device's memory. The message lists what
// holds the memory.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

namespace detail {

// A reference to any value that a stream can print. With it, the code that builds a message is compiled once,
// and not again for each of the hundreds of checks.
class Printable {
 public:
  template <class T>
  explicit Printable(const T& value)
      : value_(&value),
        print_([](std::ostream& out, const void* at) { out << *static_cast<const T*>(at); }) {}
  explicit Printable(const char* text)
      : value_(text),
        print_([](std::ostream& out, const void* at) { out << static_cast<const char*>(at); }) {}
  explicit Printable(std::ios_base& (*manipulator)(std::ios_base&)) : manipulator_(manipulator) {}

  void print(std::ostream& out) const {
    if (manipulator_ != nullptr) return void(manipulator_(out));
    print_(out, value_);
  }

 private:
  const void* value_ = nullptr;
  void (*print_)(std::ostream&, const void*) = nullptr;
  std::ios_base& (*manipulator_)(std::ios_base&) = nullptr;  // such as std::hex
};

std::string join_parts(std::initializer_list<Printable> parts);
[[noreturn]] void throw_error(std::initializer_list<Printable> parts);

template <class... Parts>
std::string join(const Parts&... parts) {
  return join_parts({Printable(parts)...});
}

}  // namespace detail

// Throws an Error whose message is the parts, streamed one after another.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  detail::throw_error({detail::Printable(parts)...});
}

// Calls fail(parts...) unless `condition` holds.
template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

}  // namespace ft
