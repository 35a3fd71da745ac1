#pragma once

#include "flashtape/core/files/files.h"

struct archive;  // libarchive's

namespace ft::detail {

// The bytes of a file or a pipe. In a build with libarchive, gzip, zstd, xz, bzip2 and lz4 are decompressed.
class InputStream {
 public:
  explicit InputStream(Path path);

  // Appends up to `most` bytes. It appends fewer only at the end, and then returns false.
  bool read(std::string& bytes, size_t most);
  const Path& path() const { return path_; }

 private:
  size_t read_some(char* to, size_t most);

  Path path_;
  File file_;
  std::shared_ptr<archive> archive_;  // null if the file is empty
};

}  // namespace ft::detail
