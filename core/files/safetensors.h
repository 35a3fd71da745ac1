#pragma once

#include <cstdio>
#include <filesystem>
#include <map>
#include <memory>
#include <string>

#include "flashtape/core/tensor.h"

namespace ft {

struct Safetensors {
  std::map<std::string, Tensor> tensors;
  std::map<std::string, std::string> metadata{};
  bool checksummed = false;  // the metadata also holds a CRC-32C of the whole file, which readers verify
};

// An open file, from which tensors are read one at a time. I64 is narrowed to i32, and refused if a value
// does not fit; U8 reads as bool. A file that breaks the format or its checksum, or whose header is over 100
// MB, gets an error that names it.
class SafetensorsFile {
 public:
  struct Entry {
    Shape shape;
    DType dtype;
    bool wide;           // I64
    int64_t begin, end;  // within the data
  };

  explicit SafetensorsFile(std::filesystem::path path);

  const std::map<std::string, Entry>& entries() const { return entries_; }
  const std::map<std::string, std::string>& metadata() const { return metadata_; }
  bool checksummed() const { return checksummed_; }

  // Onto the CPU.
  Tensor read(const std::string& name) const;
  // Into a tensor of the same shape. One on the CPU with the same layout needs no other memory.
  void read_into(const std::string& name, const Tensor& target) const;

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

// Every tensor, on the CPU.
Safetensors read_safetensors(const std::filesystem::path& path);

// The file appears whole or not at all; an earlier one stays until then.
void write_safetensors(const std::filesystem::path& path, const Safetensors& contents);

}  // namespace ft
