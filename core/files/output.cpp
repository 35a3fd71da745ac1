#include "flashtape/core/files/output.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <cstring>
#include <set>
#include <span>

#include "flashtape/core/error.h"

namespace ft::detail {
namespace {

namespace fs = std::filesystem;

thread_local Transaction* active_transaction = nullptr;

// In a transaction's folder, an empty file NAME.removed stands for the removal of NAME.
constexpr const char* kRemoval = ".removed";

Path folder_of(const Path& file) { return fs::absolute(file).parent_path(); }

Path hidden_beside(const Path& file, const char* suffix) {
  return folder_of(file) / join('.', file.filename().native(), suffix);
}

Path nearest_existing(Path folder) {
  while (!present(folder) && folder.has_relative_path()) folder = folder.parent_path();
  return folder;
}

File open_folder(const Path& folder) { return File(std::fopen(folder.c_str(), "re")); }

// So that new names outlast a power cut. Some file systems cannot do this.
void sync_folder(const Path& folder) {
  if (const File opened = open_folder(folder)) fsync(fileno(opened.get()));
}

// The system drops the lock when the file is closed or its process ends.
File lock_folder(const Path& folder) {
  File opened = open_folder(folder);
  if (opened) flock(fileno(opened.get()), LOCK_EX);
  return opened;
}

// Weights and tokens, which the small files beside them describe.
bool is_described_by_others(const Path& change) {
  const Path file = change.extension() == kRemoval ? change.stem() : change;
  return file.extension() == ".safetensors" || file.extension() == ".bin";
}

// Carries out the changes that count. After a crash at any point, it can start again. The caller has the
// lock.
bool carry_out(const Path& main_file) try {
  const Path folder = folder_of(main_file), changes = hidden_beside(main_file, ".commit");
  std::error_code ignored;
  if (!fs::is_directory(fs::symlink_status(changes, ignored))) return false;
  const auto target_of = [&](const Path& change) {
    Path target = folder / change.lexically_relative(changes);
    return target.extension() == kRemoval ? target.replace_extension() : target;
  };
  std::vector<Path> all(fs::recursive_directory_iterator(changes), {});
  const auto first_of_last = std::stable_partition(all.begin(), all.end(), [&](const Path& change) {
    return change.parent_path() != changes || !is_described_by_others(change);
  });
  for (const Path& change : std::span(first_of_last, all.end())) fs::remove(target_of(change));
  for (const Path& change : all) {
    const Path target = target_of(change);
    if (fs::is_directory(fs::symlink_status(change))) {
      // The folder may have come from a stranger, whose links must not lead these changes elsewhere.
      require(!fs::is_symlink(target), "cannot finish the changes in ", changes.native(), ": ",
              target.native(), " is a link");
    } else if (change.extension() == kRemoval) {
      fs::remove(target);
    } else {
      fs::rename(change, target);
    }
  }
  fs::remove_all(changes);
  sync_folder(folder);
  return true;
} catch (const fs::filesystem_error& error) {
  fail("cannot finish writing ", main_file.string(), ": ", error.code().message());
}

}  // namespace

void make_folder(const Path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  require(!error, "cannot make the folder ", path.string(), ": ", error.message());
}

void require_apart(const std::vector<Path>& outputs, const std::vector<Path>& inputs) {
  std::set<Path> seen;
  for (const Path& output : outputs) {
    std::error_code error;
    const Path resolved = fs::weakly_canonical(fs::absolute(output), error);
    require(!error, "cannot write ", output.string(), ": ", error.message());
    require(seen.insert(resolved).second, "cannot write ", output.string(),
            " twice: each output needs a file of its own");
    if (!present(output)) continue;
    for (const Path& input : inputs) {
      require(!same_file(output, input), "cannot write ", output.native(),
              ": the output would replace the input, ", input.native());
    }
  }
}

AtomicFile::AtomicFile(Path path) : path_(std::move(path)) {
  require(path_.has_filename() && path_.filename().native().size() <= NAME_MAX, "cannot write '",
          path_.string(), "': that is no name for a file");
  std::error_code ignored;
  const Path folder = active_transaction != nullptr ? nearest_existing(folder_of(path_)) : folder_of(path_);
  require(!present(path_) || (fs::is_regular_file(path_, ignored) && folder != "/dev"), "cannot write ",
          path_.string(), ": it exists and is not a regular file");
  const std::string whole_path = fs::absolute(path_);
  const uint32_t hash = crc32c(whole_path.data(), whole_path.size());
  // Each writer of the path locks a hidden file of its own. One that is not locked was left by a killed
  // process.
  for (int writer = 0; !file_; ++writer) {
    hidden_name_ = folder / join(".flashtape-", std::hex, hash, '-', writer, ".partial");
    if (const File other(std::fopen(hidden_name_.c_str(), "re")); other) {
      if (flock(fileno(other.get()), LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) continue;
      if (has_hidden_name(other)) std::remove(hidden_name_.c_str());
    }
    file_.reset(std::fopen(hidden_name_.c_str(), "wbxe"));
    check(file_ != nullptr || errno == EEXIST);
    // Until the new file is locked, another writer may take it for such a one.
    if (file_ && flock(fileno(file_.get()), LOCK_EX) == 0 && !has_hidden_name(file_)) file_.reset();
  }
}

AtomicFile::~AtomicFile() {
  if (file_ && has_hidden_name(file_)) std::remove(hidden_name_.c_str());
}

// Where files cannot be locked, another process that writes the same path takes that name for its own file.
bool AtomicFile::has_hidden_name(const File& file) const {
  struct stat own {
  }, named{};
  return fstat(fileno(file.get()), &own) == 0 && stat(hidden_name_.c_str(), &named) == 0 &&
         own.st_ino == named.st_ino;
}

// The disk starts on each large piece at once, so that commit() has little left to wait for.
void AtomicFile::write(const void* data, size_t bytes) {
  check(bytes == 0 || std::fwrite(data, 1, bytes, file_.get()) == bytes);
  if (bytes >= 1 << 20) sync_file_range(fileno(file_.get()), 0, 0, SYNC_FILE_RANGE_WRITE);
}

void AtomicFile::rewrite(uint64_t offset, const void* data, size_t bytes) {
  check(fseeko(file_.get(), static_cast<off_t>(offset), SEEK_SET) == 0);
  write(data, bytes);
  check(fseeko(file_.get(), 0, SEEK_END) == 0);
}

void AtomicFile::commit() {
  check(std::fflush(file_.get()) == 0 && fsync(fileno(file_.get())) == 0);
  if (active_transaction != nullptr) return active_transaction->files_.push_back(std::move(*this));
  give_name(path_);
  sync_folder(folder_of(path_));
}

// Only a rename replaces another file in one step.
void AtomicFile::give_name(const Path& name) {
  require(has_hidden_name(file_), "cannot write ", path_.string(), ": another process is writing it too");
  check(std::rename(hidden_name_.c_str(), name.c_str()) == 0);
}

void AtomicFile::check(bool succeeded) const {
  if (succeeded) return;
  const char* cause = std::strerror(errno);
  fail("cannot write ", path_.string(), ": ", cause);
}

void write_small_file(const Path& path, std::string_view text) {
  AtomicFile file(path);
  file.write(text.data(), text.size());
  file.commit();
}

void remove_file(const Path& path) {
  std::error_code error;
  if (!fs::exists(fs::symlink_status(path, error))) return;
  if (active_transaction != nullptr) return active_transaction->removals_.push_back(path);
  fs::remove(path, error);
  require(!error, "cannot remove ", path.string(), ": ", error.message());
}

Transaction::Transaction(const Path& main_file)
    : outer_(active_transaction),
      main_file_(fs::absolute(main_file)),
      nearest_existing_folder_(nearest_existing(folder_of(main_file))) {
  if (outer_ != nullptr) return;
  finish(main_file_);
  active_transaction = this;
}

// After a failure, this takes back the folders that commit() made. Only empty ones can be removed.
Transaction::~Transaction() {
  if (outer_ != nullptr) return;
  active_transaction = nullptr;
  files_.clear();
  for (Path made = main_file_.parent_path(); made != nearest_existing_folder_; made = made.parent_path())
    rmdir(made.c_str());
}

void Transaction::on_commit(std::function<void()> step) {
  (outer_ != nullptr ? outer_ : this)->steps_.push_back(std::move(step));
}

void Transaction::stage(const Path& staging) {
  const auto staged = [&](const Path& file) {
    Path path = staging / fs::absolute(file).lexically_relative(main_file_.parent_path());
    make_folder(path.parent_path());
    make_folder(folder_of(file));  // now, while a full disk can still undo everything
    require(path.parent_path() == staging || !fs::is_symlink(folder_of(file)), "cannot replace ",
            file.native(), " together with the files around it: its folder is a link");
    return path;
  };
  for (AtomicFile& file : files_) file.give_name(staged(file.path_));
  for (const Path& file : removals_) {
    const Path path = staged(file);
    if (present(path)) continue;  // a new file replaces it
    const File mark(std::fopen((path.native() + kRemoval).c_str(), "we"));
    if (!mark) fail("cannot remove ", file.native(), ": ", std::strerror(errno));
  }
  std::error_code error;
  fs::rename(staging, hidden_beside(main_file_, ".commit"), error);
  require(!error, "cannot write ", main_file_.string(), ": ", error.message());
}

void Transaction::commit() {
  if (outer_ != nullptr) return;
  make_folder(folder_of(main_file_));
  const File lock = lock_folder(folder_of(main_file_));
  carry_out(main_file_);
  for (const auto& step : steps_) step();
  active_transaction = nullptr;
  const Path staging = hidden_beside(main_file_, ".staging");
  std::error_code ignored;
  fs::remove_all(staging, ignored);  // left by a process that was killed
  try {
    stage(staging);
  } catch (...) {
    fs::remove_all(staging, ignored);
    throw;
  }
  carry_out(main_file_);
}

bool Transaction::finish(const Path& main_file) {
  if (!present(hidden_beside(main_file, ".commit"))) return false;
  const File lock = lock_folder(folder_of(main_file));  // Its own process may be alive, and doing the same.
  return carry_out(main_file);
}

}  // namespace ft::detail
