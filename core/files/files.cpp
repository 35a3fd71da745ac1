#include "flashtape/core/files/files.h"

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>

#ifdef __SSE4_2__
#include <nmmintrin.h>
#endif

#include "flashtape/core/error.h"

namespace ft::detail {

File open_for_reading(const Path& path) {
  std::error_code ignored;
  require(!std::filesystem::is_directory(path, ignored), "cannot read ", path.string(), ": it is a folder");
  File file(std::fopen(path.c_str(), "rbe"));
  if (!file) fail("cannot read ", path.string(), ": ", std::strerror(errno));
  return file;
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

bool same_file(const Path& a, const Path& b) {
  std::error_code ignored;
  return std::filesystem::equivalent(a, b, ignored);
}

bool read_at(std::FILE* file, uint64_t offset, void* to, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    const ssize_t got =
        pread(fileno(file), static_cast<char*>(to) + done, bytes - done, static_cast<off_t>(offset + done));
    if (got <= 0) return false;
    done += got;
  }
  return true;
}

std::string bytes_at(std::FILE* file, uint64_t offset, size_t most) {
  std::string bytes(most, '\0');
  bytes.resize(std::max<ssize_t>(0, pread(fileno(file), bytes.data(), most, static_cast<off_t>(offset))));
  return bytes;
}

std::string environment(const std::string& name, const std::string& fallback) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr && *value != 0 ? value : fallback;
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
