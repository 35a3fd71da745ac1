#include "flashtape/train/data/token_file.h"

#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <vector>

#include "flashtape/core/error.h"
#include "flashtape/models/files/files.h"

namespace ft {
namespace {

using namespace detail;

struct Header {
  int32_t magic, version, count;
  std::array<int32_t, 253> zeros{};
};

constexpr Header kNarrow{20240520, 1, 0}, kWide{20240801, 7, 0};

bool needs_wide(int vocab) { return vocab > 1 << 16; }

}  // namespace

TokenFile::TokenFile(Path path, int vocab) : path_(std::move(path)), vocab_(vocab) {
  const File file = open_for_reading(path_);
  const uint64_t bytes = size_of_file(file, path_);
  require(bytes > 0, "cannot read ", path_.string(), " as tokens: it is empty");
  void* data = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, fileno(file.get()), 0);
  if (data == MAP_FAILED) fail("cannot map ", path_.string(), ": ", std::strerror(errno));
  mapping_.reset(static_cast<std::byte*>(data), [bytes](void* mapped) { munmap(mapped, bytes); });
  madvise(data, bytes, MADV_RANDOM);
  read_header(bytes);
  std::vector<int32_t> start(std::min<int64_t>(size_, 4096));
  read(0, start);  // the wrong tokenizer, or a file that holds no tokens, shows at once
}

void TokenFile::read_header(uint64_t bytes) {
  const auto expect = [&](bool condition, const auto&... problem) {
    require(condition, "cannot read ", path_.string(), " as tokens: ", problem...);
  };
  Header header{};
  std::memcpy(static_cast<void*>(&header), mapping_.get(), std::min(bytes, sizeof(header)));
  wide_ = header.magic == kWide.magic;
  if (!wide_ && header.magic != kNarrow.magic) {
    const bool like_header = bytes > sizeof(header) && header.count > 0 && header.zeros == kNarrow.zeros;
    expect(!like_header, "its header has the unknown magic number ", header.magic);
    expect(bytes % 2 == 0, "it has no header, and its odd size fits no uint16 tokens; it may be truncated");
    tokens_ = mapping_.get();
    size_ = static_cast<int64_t>(bytes / 2);
    return;
  }
  expect(bytes >= sizeof(header), "it is truncated within its header");
  expect(header.version == (wide_ ? kWide : kNarrow).version, "its version, ", header.version,
         ", is unknown");
  const auto found = static_cast<int64_t>(bytes - sizeof(header)),
             expected = int64_t{header.count} * (wide_ ? 4 : 2);
  expect(found == expected, found < expected ? "it is truncated: " : "", "its header counts ", header.count,
         " tokens, which take ", expected, " bytes, but ", found, " follow");
  tokens_ = mapping_.get() + sizeof(header);
  size_ = header.count;
}

void TokenFile::read(int64_t first, std::span<int32_t> out) const {
  require(0 <= first && first <= size_ - std::ssize(out), path_.native(), " has only ", size_, " tokens");
  for (int64_t at = first; int32_t & id : out) {
    const uint32_t value = wide_ ? reinterpret_cast<const uint32_t*>(tokens_)[at]
                                 : reinterpret_cast<const uint16_t*>(tokens_)[at];
    require(value < static_cast<uint32_t>(vocab_), path_.native(), " has token ", value, " at position ",
            at++, ", outside the vocabulary of ", vocab_, "; pass the --tokenizer that made it, or --vocab");
    id = static_cast<int32_t>(value);
  }
}

TokenFileWriter::TokenFileWriter(const Path& path, int vocab)
    : file_(std::make_unique<AtomicFile>(path)), vocab_(vocab) {
  file_->write(&kNarrow, sizeof(Header));
}

TokenFileWriter::~TokenFileWriter() = default;

void TokenFileWriter::add(std::span<const int32_t> ids) {
  require(size_ + std::ssize(ids) <= INT32_MAX,
          "a token file holds under 2^31 tokens; tokenize the data in parts");
  for (const int32_t id : ids)
    require(0 <= id && id < vocab_, "token ", id, " is outside the vocabulary of ", vocab_);
  size_ += std::ssize(ids);
  if (needs_wide(vocab_)) return file_->write(ids.data(), ids.size_bytes());
  const std::vector<uint16_t> narrow(ids.begin(), ids.end());
  file_->write(narrow.data(), 2 * narrow.size());
}

void TokenFileWriter::commit() {
  Header header = needs_wide(vocab_) ? kWide : kNarrow;
  header.count = static_cast<int32_t>(size_);
  file_->rewrite(0, &header, sizeof(header));
  file_->commit();
}

}  // namespace ft
