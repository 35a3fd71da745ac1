#pragma once

#include <iconv.h>

#include "flashtape/core/input/input_stream.h"

namespace ft::detail {

// Reads a file or a pipe, piece by piece, as UTF-8 with "\n" line ends and no byte-order mark. A mark
// decides the encoding; without one it is `encoding` (any that iconv knows), or UTF-8 if that is empty.
class TextReader {
 public:
  // `advice` ends the message about bytes that are not text in that encoding.
  TextReader(const InputFile& file, std::string encoding, std::string advice);

  // Appends some whole characters. False at the end of the file.
  bool read(std::string& text);
  // Appends all the rest to `text`, which may not grow past `most_bytes`.
  std::string read_all(size_t most_bytes, std::string text = "");

  // The encoding that the start of a file announces, or "".
  static std::string marked_encoding(std::string_view start);

 private:
  struct CloseConverter {
    void operator()(iconv_t converter) const { iconv_close(converter); }
  };

  std::string decode();
  [[noreturn]] void refuse(const char* what, size_t at) const;

  InputStream input_;
  std::string encoding_, advice_;
  std::unique_ptr<void, CloseConverter> converter_;
  std::string start_;    // the file's first bytes, which may say what it is if it is not text
  std::string bytes_;    // read, and not yet decoded
  uint64_t offset_ = 0;  // of those in the file
  bool ended_ = false, at_start_ = true, after_return_ = false;
};

// All of a JSON file or the like, as UTF-8. The limit is 256 MiB.
std::string read_small_file(const Path& path);

}  // namespace ft::detail
