#include "flashtape/models/files.h"

#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "flashtape/core/error.h"

namespace ft::detail {

File open_for_reading(const std::filesystem::path& path) {
  std::error_code ignored;
  require(!std::filesystem::is_directory(path, ignored), "cannot read ", path.string(), ": it is a folder");
  File file(std::fopen(path.c_str(), "rb"));
  if (!file) fail("cannot read ", path.string(), ": ", std::strerror(errno));
  return file;
}

AtomicFile::AtomicFile(std::filesystem::path path)
    : path_(std::move(path)), partial_(path_.string() + ".partial") {
  std::error_code ignored;
  require(!std::filesystem::exists(path_, ignored) || std::filesystem::is_regular_file(path_, ignored),
          "cannot write ", path_.string(), ": it exists and is not a regular file");
  file_.reset(std::fopen(partial_.c_str(), "wb"));
  check(file_ != nullptr);
}

AtomicFile::~AtomicFile() { std::remove(partial_.c_str()); }

void AtomicFile::write(const void* data, size_t bytes) {
  check(bytes == 0 || std::fwrite(data, 1, bytes, file_.get()) == bytes);
}

void AtomicFile::commit() {
  check(std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0);
  check(std::rename(partial_.c_str(), path_.c_str()) == 0);
}

void AtomicFile::check(bool succeeded) const {
  if (!succeeded) fail("cannot write ", path_.string(), ": ", std::strerror(errno));
}

}  // namespace ft::detail
