#pragma once

#include <functional>

#include "flashtape/core/files/files.h"

namespace ft::detail {

// A file's name for messages, and where it is read from. The two differ for the copy of a pipe.
struct InputFile {
  InputFile(const Path& path) : name(path), location(path) {}

  // Unless it is a regular file, copies it to a temporary one, so that it can be read more than once.
  void keep();

  Path name, location;
  std::shared_ptr<std::FILE> copy;
};

// The bytes of a file or a pipe. In a build with libarchive, gzip, zstd, xz, bzip2 and lz4 are decompressed.
// A stream that fails its checksum, is cut short, or is followed by anything but zeros, is refused.
class InputStream {
 public:
  explicit InputStream(const InputFile& file);

  // Appends up to `most` bytes. It appends fewer only at the end, and then returns false.
  bool read(std::string& bytes, size_t most);
  const Path& path() const { return path_; }

 private:
  Path path_;
  std::function<size_t(char* to, size_t most)> read_some_;  // returns 0 at the end
};

}  // namespace ft::detail
