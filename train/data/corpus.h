// Corpus, which finds the data files under some paths, and reads them as text or as tokens.
#pragma once

#include <map>
#include <vector>

#include "flashtape/models/tokenizer/tokenizer.h"
#include "flashtape/train/data/dataset.h"
#include "flashtape/train/data/text_file.h"

namespace ft {

// The files are either all text or all token files (.bin). A text file is one document, and so is each line
// of JSON Lines (.jsonl, .ndjson or .json). Text may be compressed, as in .jsonl.gz or .txt.zst.
class Corpus {
 public:
  // A folder stands for the files in and under it, sorted by path. Hidden files and runs' folders are left
  // out. So are .json files and binary files, which skipped() lists.
  explicit Corpus(const std::vector<std::string>& paths, TextOptions options = {});

  const std::vector<std::filesystem::path>& files() const { return files_; }
  const std::vector<std::filesystem::path>& skipped() const { return skipped_; }
  bool is_tokens() const { return is_tokens_; }
  // The size of each file when it was last read: its bytes of text, or its tokens.
  const std::vector<int64_t>& sizes() const { return sizes_; }
  // Throws unless each path that was named has a file whose amount of data is not 0. `lack` ends the message.
  void require_data_from_each_path(const std::vector<int64_t>& amounts, std::string_view lack) const;
  // Removes the files for which `unwanted` is true, and returns them. If no file would remain, it removes
  // none.
  std::vector<std::filesystem::path> leave_out(
      const std::function<bool(const std::filesystem::path&)>& unwanted);

  // Calls `on_document` with each non-empty document and its location.
  void read_documents(const std::function<void(std::string_view, const RowPlace&)>& on_document) const;
  // Returns the documents joined together. With `end_of_text`, kEndOfText separates them. Without it there is
  // no separator, except that each JSON Lines document is made to end with a newline.
  std::string text(bool end_of_text) const;
  // Streams the same text in pieces of some megabytes, for a corpus that does not fit in memory. Pieces end
  // between documents.
  void read(bool end_of_text, const std::function<void(std::string_view)>& on_piece) const;
  // Streams the token ids of such pieces, as Tokenizer::encode_documents gives them.
  void encode(const Tokenizer& tokenizer, const std::function<void(const std::vector<int32_t>&)>& on_ids,
              int64_t* dropped = nullptr) const;

  // Returns the corpus as tokens. Text is encoded into memory, with `dropped` as in Tokenizer::encode. Token
  // files are only opened, and their ids must be below `vocab`.
  Dataset dataset(const std::optional<Tokenizer>& tokenizer, int vocab, int64_t* dropped = nullptr) const;

 private:
  void add_folder(const std::filesystem::path& folder);
  void read_joined(std::string_view separator, const std::function<void(std::string_view)>& on_piece) const;

  TextOptions options_;
  std::vector<std::filesystem::path> files_, skipped_;
  std::map<std::filesystem::path, std::string> named_as_;  // for each file, its own path or a folder's
  mutable std::vector<int64_t> sizes_;
  bool is_tokens_ = false;
};

}  // namespace ft
