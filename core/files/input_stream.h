#pragma once

#include <functional>

#include "flashtape/core/files/files.h"

namespace ft::detail {

// The bytes of a file or a pipe. In a build with libarchive, gzip, zstd, xz, bzip2 and lz4 are decompressed.
// A stream that fails its checksum, is cut short, or is followed by anything but zeros, is refused.
class InputStream {
 public:
  explicit InputStream(Path path);

  // Appends up to `most` bytes. It appends fewer only at the end, and then returns false.
  bool read(std::string& bytes, size_t most);
  const Path& path() const { return path_; }

 private:
  Path path_;
  std::function<size_t(char* to, size_t most)> read_some_;  // returns 0 at the end
};

}  // namespace ft::detail
