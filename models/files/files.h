// Reading and writing files, with errors that name the file and the cause.
#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

namespace ft::detail {

using Path = std::filesystem::path;

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

File open_for_reading(const Path& path);
// All of a JSON file or the like, as UTF-8. The limit is 256 MiB.
std::string read_small_file(const Path& path);
// Of an open file, which must be a regular one.
uint64_t size_of_file(const File& file, const Path& path);
bool present(const Path& path);
void make_folder(const Path& path);

// Writes beside `path`, and on commit() moves the result over it. Without a commit nothing changes.
class AtomicFile {
 public:
  explicit AtomicFile(Path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(const void* data, size_t bytes);
  // Over what was written before, as a header that is known last.
  void rewrite(uint64_t offset, const void* data, size_t bytes);
  void commit();

 private:
  void check(bool succeeded) const;

  Path path_, partial_;
  File file_;
};

void write_small_file(const Path& path, std::string_view text);

// The CRC-32C of some bytes; or of these after others, given theirs.
uint32_t crc32c(const void* data, size_t bytes, uint32_t before = 0);

}  // namespace ft::detail
