// Reads and writes files of token ids, in two formats. nanoGPT's is bare uint16. llm.c's has a header of 256
// int32 (a magic number, a version, the token count, and zeros), and then uint16 or uint32.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>

namespace ft {
namespace detail {
class AtomicFile;
}

// An open file of either format. Tokens are read from it on demand.
class TokenFile {
 public:
  // `bits` is the size of an id in a file that has no header: 16, 32 or 64. With 0, it assumes 16 bits, and
  // throws if the file appears to have another size. Reading an id of `vocab` or more throws.
  TokenFile(std::filesystem::path path, int vocab, int bits = 0);

  int64_t size() const { return size_; }  // in tokens
  void read(int64_t first, std::span<int32_t> out) const;

 private:
  bool read_header(uint64_t bytes);

  std::filesystem::path path_;
  int vocab_;
  std::shared_ptr<std::FILE> file_;
  int64_t offset_ = 0;  // the byte offset of the first token
  int64_t size_ = 0;
  int token_bytes_ = 2;
};

// Where the tokenizer that made a token file is kept: NAME.tokenizer.json beside NAME.bin.
inline std::filesystem::path tokenizer_path_of(std::filesystem::path token_file) {
  return token_file.replace_extension(".tokenizer.json");
}

// Writes llm.c's format, with uint16 ids if the vocabulary fits and otherwise uint32. The file appears
// atomically on commit().
class TokenFileWriter {
 public:
  TokenFileWriter(const std::filesystem::path& path, int vocab);
  ~TokenFileWriter();

  void add(std::span<const int32_t> ids);
  int64_t size() const { return size_; }
  void commit();

 private:
  std::unique_ptr<detail::AtomicFile> file_;
  int vocab_;
  int64_t size_ = 0;
};

}  // namespace ft
