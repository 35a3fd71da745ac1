#include "flashtape/core/files/input_stream.h"

#if FLASHTAPE_WITH_LIBARCHIVE
#include <archive.h>
#endif

#include "flashtape/core/error.h"

namespace ft::detail {

#if FLASHTAPE_WITH_LIBARCHIVE

namespace {

[[noreturn]] void refuse_damaged(const Path& path, archive* reader) {
  const char* cause = archive_error_string(reader);
  fail("cannot read ", path.string(),
       ", which may be damaged or cut short: ", cause != nullptr ? cause : "it does not decompress");
}

}  // namespace

// The filters are named one by one, because libarchive's full set takes some plain text for uuencoded files.
InputStream::InputStream(Path path)
    : path_(std::move(path)),
      file_(open_for_reading(path_)),
      archive_(archive_read_new(), archive_read_free) {
  for (const auto support :
       {archive_read_support_filter_gzip, archive_read_support_filter_zstd, archive_read_support_filter_xz,
        archive_read_support_filter_bzip2, archive_read_support_filter_lz4, archive_read_support_format_raw,
        archive_read_support_format_empty})
    support(archive_.get());
  archive_entry* entry = nullptr;
  int status = archive_read_open_fd(archive_.get(), fileno(file_.get()), 1 << 16);
  if (status == ARCHIVE_OK) status = archive_read_next_header(archive_.get(), &entry);
  if (status < ARCHIVE_OK) refuse_damaged(path_, archive_.get());
  if (status == ARCHIVE_EOF) archive_.reset();
}

size_t InputStream::read_some(char* to, size_t most) {
  const la_ssize_t got = archive_ ? archive_read_data(archive_.get(), to, most) : 0;
  if (got < 0) refuse_damaged(path_, archive_.get());
  return got;
}

#else

InputStream::InputStream(Path path) : path_(std::move(path)), file_(open_for_reading(path_)) {}

size_t InputStream::read_some(char* to, size_t most) {
  const size_t got = std::fread(to, 1, most, file_.get());
  require(std::ferror(file_.get()) == 0, "cannot read ", path_.string(), " to its end");
  return got;
}

#endif

bool InputStream::read(std::string& bytes, size_t most) {
  size_t size = bytes.size();
  bytes.resize(size + most);
  for (size_t got = 1; got > 0 && size < bytes.size(); size += got)
    got = read_some(bytes.data() + size, bytes.size() - size);
  const bool filled = size == bytes.size();
  bytes.resize(size);
  return filled;
}

}  // namespace ft::detail
