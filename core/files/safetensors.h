// Reads and writes safetensors files, either whole or one tensor at a time.
#pragma once

#include <cstdio>
#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <string>

#include "flashtape/core/tensor.h"

namespace ft {

// The contents of a file, in memory.
struct Safetensors {
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> metadata{};
  bool checksummed = false;  // the metadata also holds a CRC-32C of the whole file, which readers verify
};

// An open file, from which tensors are read one at a time. I64 is narrowed to i32, which throws if a value
// does not fit, and U8 is read as bool. Throws, naming the file, if it is malformed, fails its checksum, or
// has a header over 100 MB.
class SafetensorsFile {
 public:
  struct Entry {
    Shape shape;
    DType dtype;
    bool wide;           // stored as I64
    int64_t begin, end;  // byte offsets in the file's data section
  };

  explicit SafetensorsFile(std::filesystem::path path);

  const std::map<std::string, Entry>& entries() const { return entries_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }
  bool checksummed() const { return checksummed_; }

  // Reads one tensor onto the CPU. In a dry run, this and read_into() read nothing.
  Tensor read(const std::string& name) const;
  // Reads one tensor into `target`, which must have its shape. If `target` is on the CPU and has the stored
  // layout, no temporary copy is made.
  void read_into(const std::string& name, const Tensor& target) const;
  // Writes a checksummed file with this metadata and the tensors whose names are `wanted`, without holding
  // any of them in memory.
  void copy_to(const std::filesystem::path& path, const std::map<std::string, std::string>& metadata,
               const std::function<bool(const std::string& name)>& wanted) const;

 private:
  void read_header(uint64_t file_bytes);
  void verify_checksum(std::string header, uint64_t file_bytes);
  void read_bytes(uint64_t offset, void* to, size_t bytes) const;
  const Entry& entry(const std::string& name) const;

  std::filesystem::path path_;
  std::shared_ptr<std::FILE> file_;
  uint64_t data_start_ = 0;
  std::map<std::string, Entry> entries_;
  std::map<std::string, std::string> metadata_;
  bool checksummed_ = false;
};

// Reads every tensor onto the CPU.
Safetensors read_safetensors(const std::filesystem::path& path);

// Writes atomically: an existing file is replaced only once the new one is complete.
void write_safetensors(const std::filesystem::path& path, const Safetensors& contents);

}  // namespace ft
