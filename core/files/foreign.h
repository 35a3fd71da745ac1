// Files that people often pass in place of text, tokens or weights, so that a message can say what they are.
#pragma once

#include "flashtape/core/files/files.h"

namespace ft::detail {

struct ForeignFormat {
  size_t offset;
  std::string_view signature;
  const char *name, *advice;
  bool decodes_as_text = false;
};

// The format whose signature is in the first bytes of a file, or null. Text may start with the same letters
// as a binary format, so readers ask only about a file that they cannot read anyway.
const ForeignFormat* foreign_format(std::string_view start);
// Throws if there is such a format.
void refuse_foreign(const Path& path, std::string_view start);

}  // namespace ft::detail
