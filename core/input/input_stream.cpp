#include "flashtape/core/input/input_stream.h"

#if FLASHTAPE_WITH_LIBARCHIVE
#include <archive.h>
#include <zlib.h>
#endif

#include <cstring>
#include <utility>

#include "flashtape/core/error.h"

namespace ft::detail {
namespace {

// A file as it is stored, chunk by chunk.
struct StoredBytes {
  explicit StoredBytes(const InputFile& input) : path(input.name), file(open_for_reading(input.location)) {}

  // What is left of the last chunk, or else the next one. It is empty at the end.
  std::string_view& unread() {
    if (!rest.empty()) return rest;
    rest = {chunk.data(), std::fread(chunk.data(), 1, chunk.size(), file.get())};
    if (const size_t last = rest.find_last_not_of('\0'); last != std::string::npos)
      before_padding = size + last + 1;
    size += rest.size();
    return rest;
  }

  void check(bool is_whole, const char* cause) const {
    require(std::ferror(file.get()) == 0, "cannot read ", path.native(), " to its end");
    require(is_whole, "cannot read ", path.native(),
            ", which may be damaged or cut short: ", cause != nullptr ? cause : "it does not decompress");
  }

  // Zeros are padding, as tapes have it. Anything else is the start of a part that was not read.
  void require_end_at(uint64_t offset) {
    while (before_padding <= offset && !unread().empty()) rest = {};
    check(before_padding <= offset, "other bytes follow its last whole part");
  }

  Path path;
  File file;
  std::string chunk = std::string(1 << 16, '\0');
  std::string_view rest;
  uint64_t size = 0, before_padding = 0;  // of the chunks so far
};

#if FLASHTAPE_WITH_LIBARCHIVE

// libarchive would not verify gzip's checksums. A file may have several members, one after another.
class GzipReader {
 public:
  explicit GzipReader(std::shared_ptr<StoredBytes> stored) : stored_(std::move(stored)) {
    require(inflateInit2(stream_.get(), 16 + MAX_WBITS) == Z_OK, "zlib did not start");
  }

  size_t operator()(char* to, size_t most) {
    stream_->next_out = reinterpret_cast<Bytef*>(to);
    const uInt room = stream_->avail_out = std::min<size_t>(most, 1 << 30);
    while (stream_->avail_out == room) {
      std::string_view& input = stored_->unread();
      if (member_has_ended_ && (input.empty() || input[0] != '\x1F')) {
        stored_->require_end_at(stored_->size - input.size());
        break;
      }
      stream_->next_in = reinterpret_cast<Bytef*>(const_cast<char*>(input.data()));
      stream_->avail_in = input.size();
      const int status = inflate(stream_.get(), Z_NO_FLUSH);
      input.remove_prefix(input.size() - stream_->avail_in);
      member_has_ended_ = status == Z_STREAM_END;
      stored_->check(status == Z_OK || member_has_ended_,
                     status == Z_BUF_ERROR ? "it ends too soon" : stream_->msg);
      if (member_has_ended_) inflateReset(stream_.get());
    }
    return room - stream_->avail_out;
  }

 private:
  std::shared_ptr<StoredBytes> stored_;
  std::shared_ptr<z_stream> stream_{new z_stream(), [](z_stream* stream) {
                                      inflateEnd(stream);
                                      delete stream;
                                    }};
  bool member_has_ended_ = false;
};

// The filters are named one by one, because libarchive's full set takes some plain text for uuencoded files.
class ArchiveReader {
 public:
  explicit ArchiveReader(std::shared_ptr<StoredBytes> stored) : stored_(std::move(stored)) {
    for (const auto support : {archive_read_support_filter_zstd, archive_read_support_filter_xz,
                               archive_read_support_filter_bzip2, archive_read_support_filter_lz4,
                               archive_read_support_format_raw, archive_read_support_format_empty})
      support(archive_.get());
    const auto next_chunk = [](archive*, void* source, const void** bytes) -> la_ssize_t {
      const std::string_view chunk = std::exchange(static_cast<StoredBytes*>(source)->unread(), {});
      *bytes = chunk.data();
      return std::ssize(chunk);
    };
    archive_entry* entry = nullptr;
    int status = archive_read_open(archive_.get(), stored_.get(), nullptr, next_chunk, nullptr);
    if (status == ARCHIVE_OK) status = archive_read_next_header(archive_.get(), &entry);
    stored_->check(status >= ARCHIVE_OK, archive_error_string(archive_.get()));
    is_empty_ = status == ARCHIVE_EOF;
  }

  size_t operator()(char* to, size_t most) const {
    const la_ssize_t got = is_empty_ ? 0 : archive_read_data(archive_.get(), to, most);
    stored_->check(got >= 0, archive_error_string(archive_.get()));
    if (got == 0) stored_->require_end_at(archive_filter_bytes(archive_.get(), -1));
    return got;
  }

 private:
  std::shared_ptr<StoredBytes> stored_;
  std::shared_ptr<archive> archive_{archive_read_new(), archive_read_free};
  bool is_empty_ = false;
};

#endif

}  // namespace

void InputFile::keep() {
  std::error_code ignored;
  if (std::filesystem::is_regular_file(location, ignored)) return;
  StoredBytes stored(*this);
  copy = File(std::tmpfile());
  bool is_whole = copy != nullptr;
  for (std::string_view chunk; is_whole && !(chunk = std::exchange(stored.unread(), {})).empty();)
    is_whole = std::fwrite(chunk.data(), 1, chunk.size(), copy.get()) == chunk.size();
  require(is_whole && std::fflush(copy.get()) == 0, "cannot copy ", name.native(),
          " to a temporary file: ", std::strerror(errno));
  stored.check(true, nullptr);
  location = join("/proc/self/fd/", fileno(copy.get()));
}

InputStream::InputStream(const InputFile& file) : path_(file.name) {
  const auto stored = std::make_shared<StoredBytes>(file);
#if FLASHTAPE_WITH_LIBARCHIVE
  if (stored->unread().starts_with("\x1F\x8B\x08")) {
    read_some_ = GzipReader(stored);
  } else {
    read_some_ = ArchiveReader(stored);
  }
#else
  read_some_ = [stored](char* to, size_t most) {
    const size_t got = stored->unread().copy(to, most);
    stored->rest.remove_prefix(got);
    if (got == 0) stored->require_end_at(stored->size);
    return got;
  };
#endif
}

bool InputStream::read(std::string& bytes, size_t most) {
  size_t size = bytes.size();
  bytes.resize(size + most);
  for (size_t got = 1; got > 0 && size < bytes.size(); size += got)
    got = read_some_(bytes.data() + size, bytes.size() - size);
  const bool filled = size == bytes.size();
  bytes.resize(size);
  return filled;
}

}  // namespace ft::detail
