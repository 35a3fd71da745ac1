#pragma once

#include <initializer_list>
#include <string>

namespace ft::detail {

// A library that is loaded when it is first needed, so that a program starts on a machine that lacks it. It
// stays loaded until the process ends.
class SharedLibrary {
 public:
  // Loads the first of these files that it can. A name with no folder is looked for on the run path too.
  explicit SharedLibrary(std::initializer_list<std::string> files);

  // What the loader said of the first file. It is empty if one of them loaded.
  const std::string& error() const { return error_; }

  template <class Function>
  Function* function(const char* name) const {
    return reinterpret_cast<Function*>(address_of(name));
  }

 private:
  void* address_of(const char* name) const;

  void* handle_ = nullptr;
  std::string error_;
};

}  // namespace ft::detail
