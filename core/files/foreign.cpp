#include "flashtape/core/files/foreign.h"

#include <algorithm>

#include "flashtape/core/error.h"

namespace ft::detail {
namespace {

constexpr const char* kNameTable =
    "It is read as data only uncompressed, under a name that ends in .parquet or .arrow";
constexpr const char* kUnpack = "Unpack it first";
constexpr const char* kDecompress =
    FLASHTAPE_WITH_LIBARCHIVE != 0
        ? "Only text is read in that form, so unpack it first"
        : "This build of Flashtape has no libarchive, which reads compressed "
          "text. Unpack the file, or install "
          "libarchive-dev and zlib1g-dev, and build again in an empty build folder";

constexpr ForeignFormat kForeignFormats[]{
    {0, "version https://git-lfs.github.com/spec/", "a Git LFS pointer, and not the file that it stands for",
     "Run `git lfs install && git lfs pull` in its repository, or download the file itself", true},
    {0, "%PDF-1.", "a PDF document", "Extract its text first, as pdftotext does", true},
    {0, "PAR1", "a Parquet table", kNameTable},
    {0, "ARROW1", "an Arrow table", kNameTable},
    {0, "\xFF\xFF\xFF\xFF", "an Arrow table, or ids that start with -1", kNameTable},
    {0, "SQLite format 3", "an SQLite database", "Export its text as JSON Lines"},
    {0, "\x93NUMPY", "a NumPy .npy file",
     "To use its ids, write them with no header, by numpy.load(FILE).tofile(\"NAME.bin\"), and give their "
     "width with --token-bits 16, 32 or 64"},
    {0, "GGUF", "a GGUF model", "Flashtape reads Hugging Face folders with safetensors weights"},
    {0, "PK\3\4", "a zip archive, as .docx, .xlsx, .npz and PyTorch files also are",
     "Unpack or convert it first; a spreadsheet can be saved as CSV"},
    {0, "7z\xBC\xAF", "a 7-Zip archive", kUnpack},
    {257, "ustar", "a tar archive", kUnpack},
    {0, "\x1F\x8B\x08", "compressed with gzip", kDecompress},
    {0, "\x28\xB5\x2F\xFD", "compressed with zstd", kDecompress},
    {0, "\3757zXZ", "compressed with xz", kDecompress},
    {4, "1AY&SY", "compressed with bzip2", kDecompress},
    {0, "\x04\x22\x4D\x18", "compressed with lz4", kDecompress},
};

}  // namespace

const ForeignFormat* foreign_format(std::string_view start) {
  for (const ForeignFormat& format : kForeignFormats) {
    if (start.substr(std::min(format.offset, start.size())).starts_with(format.signature)) return &format;
  }
  return nullptr;
}

void refuse_foreign(const Path& path, std::string_view start) {
  if (const ForeignFormat* format = foreign_format(start))
    fail(path.string(), " is ", format->name, ". ", format->advice);
}

}  // namespace ft::detail
