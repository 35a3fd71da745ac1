#include "flashtape/train/data/token_file.h"

#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "flashtape/core/error.h"
#include "flashtape/core/files/foreign.h"
#include "flashtape/core/files/output.h"

namespace ft {
namespace {

using namespace detail;

struct Header {
  int32_t magic, version, count;
  std::array<int32_t, 253> zeros{};
};

constexpr Header kNarrow{20240520, 1, 0}, kWide{20240801, 7, 0};

bool needs_wide(int vocab) { return vocab > 1 << 16; }

// A corpus may have more shards than the usual limit of 1,024 open files.
bool allow_many_open_files() {
  rlimit limit{};
  if (getrlimit(RLIMIT_NOFILE, &limit) != 0) return false;
  limit.rlim_cur = limit.rlim_max;
  return setrlimit(RLIMIT_NOFILE, &limit) == 0;
}

// Whether these bytes seem to be ids of `width` bytes each. Such ids are under 2^20, so their upper bytes are
// nearly always zero. Narrower ids look like that only if they are all tiny, as those of DNA's four letters
// are.
bool look_like_ids(std::string_view bytes, size_t width) {
  constexpr size_t kFewestToTell = 16;
  if (bytes.size() % width != 0 || bytes.size() < kFewestToTell * width) return false;
  uint64_t all_bits = 0;
  for (size_t at = 0; at < bytes.size(); at += width) {
    uint64_t id = 0;
    std::memcpy(&id, &bytes[at], width);
    all_bits |= id;
  }
  const bool tiny_pairs = all_bits >= 1 << 16 && (all_bits & 0xFF00) == 0;
  return all_bits != 0 && all_bits < 1 << 20 && !tiny_pairs;
}

// What a file with no header is, if it is not 16-bit ids; or "".
std::string why_not_16_bit_ids(std::string_view sample) {
  const auto is_text = [](char c) { return (' ' <= c && c <= '~') || c == '\n' || c == '\r' || c == '\t'; };
  if (sample.size() >= 64 && std::ranges::all_of(sample, is_text))
    return "it holds text. Give it another extension than .bin";
  for (const int bits : {64, 32}) {
    if (look_like_ids(sample, bits / 8))
      return join("it has no header, and its ids seem to have ", bits, " bits, not 16. Pass --token-bits ",
                  bits, ", or --token-bits 16 if that is wrong");
  }
  return "";
}

}  // namespace

TokenFile::TokenFile(Path path, int vocab, int bits) : path_(std::move(path)), vocab_(vocab) {
  [[maybe_unused]] static const bool raised = allow_many_open_files();
  require(bits == 0 || bits == 16 || bits == 32 || bits == 64, "a token has 16, 32 or 64 bits, not ", bits);
  File file = open_for_reading(path_);
  const uint64_t bytes = size_of_file(file, path_);
  file_ = std::move(file);
  require(bytes > 0, "cannot read ", path_.string(), " as tokens: it is empty");
  if (!read_header(bytes)) {
    constexpr size_t kSampleBytes = 1 << 14;
    std::string sample = bytes_at(file_.get(), 0, kSampleBytes);
    refuse_foreign(path_, sample);
    if (bytes > 2 * kSampleBytes)
      sample += bytes_at(file_.get(), bytes / 16 * 8, kSampleBytes);  // the start may be padding
    const std::string problem = bits == 0 ? why_not_16_bit_ids(sample) : "";
    require(problem.empty(), "cannot read ", path_.string(), " as tokens: ", problem);
    token_bytes_ = bits == 0 ? 2 : bits / 8;
    require(bytes % token_bytes_ == 0, "cannot read ", path_.string(),
            " as tokens: it has no header, and its odd size fits no ", 8 * token_bytes_,
            "-bit tokens; it may be truncated");
    size_ = static_cast<int64_t>(bytes) / token_bytes_;
  }
  require(bits == 0 || bits == 8 * token_bytes_, "the header of ", path_.string(), " says that its ids have ",
          8 * token_bytes_, " bits, not ", bits, "; --token-bits is for files with no header");
  std::vector<int32_t> start(std::min<int64_t>(size_, 4096));
  read(0, start);  // the wrong tokenizer, or a file that holds no tokens, shows at once
}

// False if the file has none.
bool TokenFile::read_header(uint64_t bytes) {
  const auto expect = [&](bool condition, const auto&... problem) {
    require(condition, "cannot read ", path_.string(), " as tokens: ", problem...);
  };
  Header header{};
  expect(read_at(file_.get(), 0, &header, std::min(bytes, sizeof(header))), "it is truncated");
  const bool wide = header.magic == kWide.magic;
  if (!wide && header.magic != kNarrow.magic) {
    const bool like_header = bytes > sizeof(header) && header.count > 0 && header.zeros == kNarrow.zeros;
    expect(!like_header, "its header has the unknown magic number ", header.magic);
    return false;
  }
  expect(bytes >= sizeof(header), "it is truncated within its header");
  expect(header.version == (wide ? kWide : kNarrow).version, "its version, ", header.version, ", is unknown");
  token_bytes_ = wide ? 4 : 2;
  offset_ = sizeof(header);
  size_ = header.count;
  const int64_t found = static_cast<int64_t>(bytes) - offset_, expected = size_ * token_bytes_;
  expect(found == expected, found < expected ? "it is truncated: " : "", "its header counts ", header.count,
         " tokens, which take ", expected, " bytes, but ", found, " follow");
  return true;
}

// The file is read and not mapped, because a mapped file that shrinks kills its reader with SIGBUS.
void TokenFile::read(int64_t first, std::span<int32_t> out) const {
  require(0 <= first && first <= size_ - std::ssize(out), path_.native(), " has only ", size_, " tokens");
  const auto read_as = [&]<class Stored>(std::vector<Stored> ids) {
    require(read_at(file_.get(), offset_ + first * token_bytes_, ids.data(), ids.size() * sizeof(Stored)),
            "cannot read ", path_.native(), " to its end: it was truncated or lost while in use");
    for (size_t i = 0; i < ids.size(); ++i) {
      if (ids[i] >= static_cast<uint64_t>(vocab_)) {
        fail(path_.native(), " has token ", ids[i], " at position ", first + i,
             ", outside the vocabulary of ", vocab_, "; pass the --tokenizer that made it, or --vocab");
      }
      out[i] = static_cast<int32_t>(ids[i]);
    }
  };
  if (token_bytes_ == 2) read_as(std::vector<uint16_t>(out.size()));
  if (token_bytes_ == 4) read_as(std::vector<uint32_t>(out.size()));
  if (token_bytes_ == 8) read_as(std::vector<uint64_t>(out.size()));
}

TokenFileWriter::TokenFileWriter(const Path& path, int vocab)
    : file_(std::make_unique<AtomicFile>(path)), vocab_(vocab) {
  file_->write(&kNarrow, sizeof(Header));
}

TokenFileWriter::~TokenFileWriter() = default;

void TokenFileWriter::add(std::span<const int32_t> ids) {
  require(size_ + std::ssize(ids) <= INT32_MAX,
          "a token file holds under 2^31 tokens; tokenize the data in parts");
  uint32_t largest = 0;
  for (const int32_t id : ids) largest = std::max<uint32_t>(largest, id);
  require(std::cmp_less(largest, vocab_), "token ", static_cast<int32_t>(largest),
          " is outside the vocabulary of ", vocab_);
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
