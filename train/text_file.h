#pragma once

#include <filesystem>
#include <string>

namespace ft {

// A file's text as UTF-8 with "\n" line ends and no byte-order mark. It reads UTF-8, and UTF-16 that starts
// with a mark; anything else gets an error with the file and the offset. The limit is 1 GiB.
std::string read_text(const std::filesystem::path& path);

}  // namespace ft
