// Reading and writing files, with errors that name the file and the cause.
#pragma once

#include <cstdio>
#include <filesystem>
#include <memory>

namespace ft::detail {

struct CloseFile {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, CloseFile>;

File open_for_reading(const std::filesystem::path& path);

// Writes beside `path`, and on commit() moves the result over it. Without a commit nothing changes.
class AtomicFile {
 public:
  explicit AtomicFile(std::filesystem::path path);
  AtomicFile(const AtomicFile&) = delete;
  AtomicFile& operator=(const AtomicFile&) = delete;
  ~AtomicFile();

  void write(const void* data, size_t bytes);
  void commit();

 private:
  void check(bool succeeded) const;

  std::filesystem::path path_, partial_;
  File file_;
};

}  // namespace ft::detail
