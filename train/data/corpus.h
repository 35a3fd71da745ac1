#pragma once

#include <vector>

#include "flashtape/models/tokenizer/tokenizer.h"
#include "flashtape/train/data/dataset.h"
#include "flashtape/train/data/text_file.h"

namespace ft {

// The files that some paths name: all text, or all token files (.bin). A text file is one document, and so is
// each line of JSON Lines (.jsonl, .ndjson or .json). Text may be compressed, as in .jsonl.gz or .txt.zst.
class Corpus {
 public:
  // A folder gives the files in and under it, in the order of their paths. Hidden files and runs' folders are
  // left out; so are .json files and binary ones, which skipped() lists.
  explicit Corpus(const std::vector<std::string>& paths, TextOptions options = {});

  const std::vector<std::filesystem::path>& files() const { return files_; }
  const std::vector<std::filesystem::path>& skipped() const { return skipped_; }
  bool is_tokens() const { return is_tokens_; }
  // Takes out the files that `unwanted` picks and returns them, unless none would remain.
  std::vector<std::filesystem::path> leave_out(
      const std::function<bool(const std::filesystem::path&)>& unwanted);

  // Each document that is not empty, with its place.
  void read_documents(const std::function<void(std::string_view, const RowPlace&)>& on_document) const;
  // The documents one after another. With `end_of_text` that token's text stands between them; without, only
  // a line end follows each of JSON Lines.
  std::string text(bool end_of_text) const;
  // The same in pieces of some megabytes that end between documents, for a corpus that does not fit in
  // memory.
  void read(bool end_of_text, const std::function<void(std::string_view)>& on_piece) const;
  // Their ids in such pieces, as Tokenizer::encode_documents gives them.
  void encode(const Tokenizer& tokenizer, const std::function<void(const std::vector<int32_t>&)>& on_ids,
              int64_t* dropped = nullptr) const;

  // Encodes text, adding to `dropped` as the tokenizer does; or opens token files, whose ids must be under
  // `vocab`.
  Dataset dataset(const std::optional<Tokenizer>& tokenizer, int vocab, int64_t* dropped = nullptr) const;

 private:
  void add_folder(const std::filesystem::path& folder);
  void read_joined(std::string_view separator, const std::function<void(std::string_view)>& on_piece) const;

  TextOptions options_;
  std::vector<std::filesystem::path> files_, skipped_;
  bool is_tokens_ = false;
};

namespace detail {
// The file that a run locks, which also marks its folder.
constexpr const char* kRunLock = ".flashtape-lock";
}  // namespace detail

}  // namespace ft
