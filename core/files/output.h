// Every file that Flashtape makes is written through this header, so that none is ever seen in part.
#pragma once

#include <functional>
#include <vector>

#include "flashtape/core/files/files.h"

namespace ft::detail {

void make_folder(const Path& path);

// Throws if an output is one of the inputs, or if two outputs are one file.
void require_apart(const std::vector<Path>& outputs, const std::vector<Path>& inputs);

// A file that gets its name on commit(), when it is whole and on the disk. Until then it has a hidden one,
// which the next write of the same path removes if a killed process has left it. Making one is also the way
// to check early that a path can be written.
class AtomicFile {
 public:
  explicit AtomicFile(Path path);
  AtomicFile(AtomicFile&&) = default;
  ~AtomicFile();

  void write(const void* data, size_t bytes);
  // Over what was written before, as a header that is known last.
  void rewrite(uint64_t offset, const void* data, size_t bytes);
  void commit();

 private:
  friend class Transaction;

  bool has_hidden_name(const File& file) const;
  void give_name(const Path& name);
  void check(bool succeeded) const;

  Path path_;
  Path hidden_name_;
  File file_;
};

void write_small_file(const Path& path, std::string_view text);
void remove_file(const Path& path);

// Changes several files together: all of them, or none. While a Transaction lives, it holds back this
// thread's AtomicFile::commit() and remove_file(). Its own commit() gathers those changes in a hidden folder,
// renames that folder, which is the moment at which they count, and then carries them out. Meanwhile it keeps
// the transactions of other processes waiting. Old weights are removed first and new ones come last, so a
// program that knows nothing of this never finds weights beside the files of other weights.
// A Transaction that starts while another lives is a part of that one.
class Transaction {
 public:
  // All of the files lie in or under the folder of `main_file`. Missing folders are made on commit().
  explicit Transaction(const Path& main_file);
  Transaction(const Transaction&) = delete;
  Transaction& operator=(const Transaction&) = delete;
  ~Transaction();

  // Runs `step` at the start of commit(), when no other process can change the folder any more. It may remove
  // files, or throw.
  void on_commit(std::function<void()> step);
  void commit();

  // Carries out a transaction whose process died after it counted, and returns whether there was one. Whoever
  // reads or writes such files calls this first.
  static bool finish(const Path& main_file);

 private:
  friend class AtomicFile;
  friend void remove_file(const Path&);

  void stage(const Path& staging);

  Transaction* outer_;
  Path main_file_, nearest_existing_folder_;
  std::vector<std::function<void()>> steps_;
  std::vector<AtomicFile> files_;
  std::vector<Path> removals_;
};

}  // namespace ft::detail
