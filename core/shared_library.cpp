#include "flashtape/core/shared_library.h"

#include <dlfcn.h>

#include "flashtape/core/error.h"

namespace ft::detail {

SharedLibrary::SharedLibrary(std::initializer_list<std::string> files) {
  for (const std::string& file : files) {
    handle_ = dlopen(file.c_str(), RTLD_NOW);
    if (handle_ != nullptr) {
      error_.clear();
      return;
    }
    if (error_.empty()) error_ = dlerror();
  }
}

void* SharedLibrary::address_of(const char* name) const {
  require(handle_ != nullptr, error_);
  void* address = dlsym(handle_, name);
  if (address == nullptr) fail(dlerror(), "; the library may be too old");
  return address;
}

}  // namespace ft::detail
