// Corpus, which finds the data files under some paths, and reads them as text or as tokens.
#pragma once

#include <map>
#include <vector>

#include "flashtape/models/tokenizer/tokenizer.h"
#include "flashtape/train/data/dataset.h"
#include "flashtape/train/data/text_file.h"

namespace ft {
namespace detail {
struct InputFile;
}

// The files are either all token files (.bin) or none. A text file is one document, and so is each row of
// JSON Lines, a JSON array, CSV, TSV, Parquet or Arrow. Text may be compressed, as in .jsonl.gz or .txt.zst.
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

  // Copies any pipes to temporary files, so that they can be read more than once.
  void keep_pipes() const;
  // From here on, reading throws no error if there is no text.
  void allow_no_text() { allows_no_text_ = true; }
  const TextOptions& options() const { return options_; }
  detail::InputFile input(const std::filesystem::path& file) const;  // not part of the stable interface

  // Calls `on_document` with each non-empty document and its location.
  void read_documents(const std::function<void(std::string_view, const RowPlace&)>& on_document) const;
  // Returns the documents joined together. With `end_of_text`, kEndOfText separates them. Without it there is
  // no separator, except that each row's document is made to end with a newline.
  std::string text(bool end_of_text) const;
  // Streams the same text in pieces of some megabytes, for a corpus that does not fit in memory. Pieces end
  // between documents.
  void read(bool end_of_text, const std::function<void(std::string_view)>& on_piece) const;
  // Streams the token ids of such pieces, as Tokenizer::encode_documents gives them.
  void encode(const Tokenizer& tokenizer, const std::function<void(std::vector<int32_t>)>& on_ids,
              int64_t* dropped = nullptr) const;

  // Returns the corpus as tokens. Text is encoded into memory, with `dropped` as in Tokenizer::encode. Token
  // files are only opened, and their ids must be below `vocab`.
  Dataset dataset(const std::optional<Tokenizer>& tokenizer, int vocab, int64_t* dropped = nullptr) const;

 private:
  void add_folder(const std::filesystem::path& folder);
  void read_joined(std::string_view separator, const char* activity,
                   const std::function<void(std::string_view)>& on_piece) const;

  TextOptions options_;
  std::vector<std::filesystem::path> files_, skipped_;
  std::map<std::filesystem::path, std::string> named_as_;  // for each file, its own path or a folder's
  mutable std::vector<int64_t> sizes_;
  mutable std::map<std::filesystem::path, std::shared_ptr<const detail::InputFile>> kept_;
  bool is_tokens_ = false, allows_no_text_ = false;
  mutable bool has_noted_ = false;
};

}  // namespace ft
