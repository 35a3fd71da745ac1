// Reading files, with errors that name the file and the cause. output.h writes them.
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
// Of an open file, which must be a regular one.
uint64_t size_of_file(const File& file, const Path& path);
// Fills `to` from an offset of an open file. False if the file ends before that.
[[nodiscard]] bool read_at(std::FILE* file, uint64_t offset, void* to, size_t bytes);
// As many of `most` bytes as the file has from that offset on.
std::string bytes_at(std::FILE* file, uint64_t offset, size_t most);
bool present(const Path& path);
// Whether both exist and are one file, under whatever names.
bool same_file(const Path& a, const Path& b);

// An environment variable, or `fallback` if it is unset or empty.
std::string environment(const std::string& name, const std::string& fallback = "");

// The CRC-32C of some bytes; or of these after others, given theirs.
uint32_t crc32c(const void* data, size_t bytes, uint32_t before = 0);

}  // namespace ft::detail
