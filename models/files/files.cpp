#include "flashtape/models/files/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#ifdef __SSE4_2__
#include <nmmintrin.h>
#endif

#include "flashtape/core/error.h"
#include "flashtape/models/files/text_reader.h"

namespace ft::detail {

File open_for_reading(const Path& path) {
  std::error_code ignored;
  require(!std::filesystem::is_directory(path, ignored), "cannot read ", path.string(), ": it is a folder");
  File file(std::fopen(path.c_str(), "rbe"));
  if (!file) fail("cannot read ", path.string(), ": ", std::strerror(errno));
  return file;
}

std::string read_small_file(const Path& path) {
  return TextReader(path, "", "Save it as UTF-8").read_all(size_t{256} << 20);
}

uint64_t size_of_file(const File& file, const Path& path) {
  struct stat status {};
  require(fstat(fileno(file.get()), &status) == 0 && S_ISREG(status.st_mode), "cannot read ", path.string(),
          ": it is not a regular file");
  return status.st_size;
}

bool present(const Path& path) {
  std::error_code ignored;
  return std::filesystem::exists(path, ignored);
}

void make_folder(const Path& path) {
  std::error_code error;
  std::filesystem::create_directories(path, error);
  require(!error, "cannot make the folder ", path.string(), ": ", error.message());
}

AtomicFile::AtomicFile(Path path) : path_(std::move(path)), partial_(path_.string() + ".partial") {
  std::error_code ignored;
  require(!present(path_) || std::filesystem::is_regular_file(path_, ignored), "cannot write ",
          path_.string(), ": it exists and is not a regular file");
  file_.reset(std::fopen(partial_.c_str(), "wbe"));
  check(file_ != nullptr);
}

AtomicFile::~AtomicFile() { std::remove(partial_.c_str()); }

void AtomicFile::write(const void* data, size_t bytes) {
  check(bytes == 0 || std::fwrite(data, 1, bytes, file_.get()) == bytes);
}

void AtomicFile::rewrite(uint64_t offset, const void* data, size_t bytes) {
  check(fseeko(file_.get(), static_cast<off_t>(offset), SEEK_SET) == 0);
  write(data, bytes);
  check(fseeko(file_.get(), 0, SEEK_END) == 0);
}

// The folder is synced too, so that the new name outlasts a power cut. Some file systems cannot do that.
void AtomicFile::commit() {
  check(std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0);
  check(std::rename(partial_.c_str(), path_.c_str()) == 0);
  const int folder = open((path_.parent_path() / ".").c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return;
  fsync(folder);
  close(folder);
}

void AtomicFile::check(bool succeeded) const {
  if (!succeeded) fail("cannot write ", path_.string(), ": ", std::strerror(errno));
}

void write_small_file(const Path& path, std::string_view text) {
  AtomicFile file(path);
  file.write(text.data(), text.size());
  file.commit();
}

uint32_t crc32c(const void* data, size_t bytes, uint32_t before) {
  static constexpr auto kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      table[byte] = byte;
      for (int bit = 0; bit < 8; ++bit) table[byte] = table[byte] >> 1 ^ (table[byte] & 1) * 0x82F63B78;
    }
    return table;
  }();
  const auto* next = static_cast<const unsigned char*>(data);
  uint64_t crc = ~before;
#ifdef __SSE4_2__
  for (uint64_t word = 0; bytes >= 8; bytes -= 8, next += 8) {
    std::memcpy(&word, next, 8);
    crc = _mm_crc32_u64(crc, word);
  }
#endif
  for (; bytes > 0; --bytes) crc = crc >> 8 ^ kTable[(crc ^ *next++) & 0xFF];
  return ~static_cast<uint32_t>(crc);
}

}  // namespace ft::detail
