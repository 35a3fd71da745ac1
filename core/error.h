#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace ft {

// Everything that Flashtape throws. The message names the op, what it expected and what it got.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

// An allocation passed the limit or the device's memory. The message lists who holds what.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

namespace detail {

template <class... Parts>
std::string join(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

}  // namespace detail

// Throws an Error whose message is the parts, streamed one after another.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(const Parts&... parts) {
  throw Error(detail::join(parts...));
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

}  // namespace ft
