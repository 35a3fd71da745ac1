// A model's folder in the cache has blobs/HASH, links to those in snapshots/COMMIT/, empty files in
// .no_exist/COMMIT/ for those that the hub lacks, and the commit in refs/main.
#include "flashtape/models/formats/hub.h"

#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <thread>

#include "flashtape/core/files/http.h"
#include "flashtape/core/files/json.h"
#include "flashtape/core/files/output.h"
#include "flashtape/models/formats/hugging_face.h"
#include "flashtape/models/formats/hugging_face_folder.h"

namespace ft {
namespace {

using namespace detail;
namespace fs = std::filesystem;

std::string variable(const char* name, const std::string& fallback = "") {
  const char* value = std::getenv(name);
  return value != nullptr && *value != 0 ? value : fallback;
}

Path hub_home() {
  return variable("HF_HOME", variable("XDG_CACHE_HOME", variable("HOME") + "/.cache") + "/huggingface");
}

std::string first_word(const std::string& text) {
  std::string word;
  std::istringstream(text) >> word;
  return word;
}

std::string hub_token() {
  const Path saved = hub_home() / "token";
  return first_word(variable("HF_TOKEN", present(saved) ? read_small_file(saved) : ""));
}

bool is_told_to_stay_offline() {
  const std::string value = variable("HF_HUB_OFFLINE");
  return std::ranges::any_of(std::array{"1", "true", "yes", "on"},
                             [&](const char* yes) { return strcasecmp(yes, value.c_str()) == 0; });
}

bool is_hex(const std::string& text, size_t digits) {
  return text.size() == digits && text.find_first_not_of("0123456789abcdef") == std::string::npos;
}

bool is_plain_name(std::string_view name) {
  const auto is_allowed = [](unsigned char c) {
    return std::isalnum(c) != 0 || c == '-' || c == '_' || c == '.';
  };
  return !name.empty() && name[0] != '.' && std::ranges::all_of(name, is_allowed);
}

// What the hub says of a file before it sends it.
struct Listing {
  std::string commit, hash;  // A large file has its SHA-256, and a small one Git's SHA-1.
  int64_t bytes;

  static Listing of(const HttpResponse& head) {
    const auto either = [&](const char* of_large_file, const char* otherwise) {
      return head.header(head.headers.contains(of_large_file) ? of_large_file : otherwise);
    };
    std::string hash = either("x-linked-etag", "etag");
    std::erase_if(hash, [](char c) { return c == '"' || c == 'W' || c == '/'; });
    const std::string size = either("x-linked-size", "content-length");
    Listing listing{head.header("x-repo-commit"), hash, std::strtoll(size.c_str(), nullptr, 10)};
    require(
        is_hex(listing.commit, 40) && (is_hex(hash, 40) || is_hex(hash, 64)) && !size.empty() &&
            listing.bytes >= 0,
        "the answer lacks a commit, a hash or a size, so it is not a hub's; check HF_ENDPOINT and any proxy");
    return listing;
  }

  bool matches(const Path& file) const {
    return hash == (hash.size() == 64 ? hash_of_file("sha256", "", file)
                                      : hash_of_file("sha1", join("blob ", bytes, '\0'), file));
  }
};

File open_in_cache(const Path& path) {
  make_folder(path.parent_path());
  File file(std::fopen(path.c_str(), "abe"));
  if (!file) fail("cannot write ", path.string(), ": ", std::strerror(errno));
  return file;
}

class CachedModel {
 public:
  CachedModel(const std::string& name, const DownloadHooks& hooks) : name_(name), hooks_(hooks) {
    const Path cache = variable("HF_HUB_CACHE", hub_home() / "hub");
    const std::string folder = "models--" + std::string(name).replace(name.find('/'), 1, "--");
    folder_ = cache / folder;
    locks_ = cache / ".locks" / folder;
    if (present(folder_ / "refs/main")) commit_ = first_word(read_small_file(folder_ / "refs/main"));
    if (!is_hex(commit_, 40)) commit_.clear();
    if (is_told_to_stay_offline()) why_offline_ = "HF_HUB_OFFLINE is set";
  }

  // The config comes first, so that a model which cannot be used is refused before its weights come.
  Path complete() {
    need("config.json", "the hub at " + endpoint_ + " has no model of that name with a config.json");
    parse_hugging_face_config(read_small_file(snapshot() / "config.json"));
    for (const char* file : CompanionFiles::kNames) has(file);
    if (!has("tokenizer.json")) {
      for (const char* file : {"vocab.json", "merges.txt", "added_tokens.json"}) has(file);
    }
    const std::string unknown_files = unknown_files_;
    if (present(snapshot() / kShardIndex) || !has(kModelFile)) {
      need(kShardIndex, "it has no weights in safetensors, and PyTorch's own format is not read");
      for (const Path& shard : safetensors_files(snapshot()))
        need(shard.filename(), "it lacks the shard " + shard.filename().string());
    }
    if (!unknown_files.empty())
      note(join("Using ", name_, " from the cache, without any ", unknown_files,
                " that the hub may have: ", why_offline_));
    return snapshot();
  }

 private:
  Path snapshot() const { return folder_ / "snapshots" / commit_; }
  void note(const std::string& text) const {
    if (hooks_.on_note) hooks_.on_note(text);
  }

  void need(const std::string& file, const std::string& if_the_hub_lacks_it) {
    if (has(file)) return;
    require(why_offline_.empty(), "the cache in ", folder_.parent_path().string(), " lacks ",
            file == "config.json" ? "it" : "its weights", ", and ", why_offline_);
    fail(if_the_hub_lacks_it);
  }

  HttpRequest request_for(const std::string& file) const {
    const int timeout = std::atoi(variable("HF_HUB_DOWNLOAD_TIMEOUT").c_str());
    return {join(endpoint_.substr(0, endpoint_.find_last_not_of('/') + 1), "/", name_, "/resolve/",
                 commit_.empty() ? "main" : commit_, "/", file),
            hub_token(), timeout > 0 ? timeout : 60};
  }

  // Whether the snapshot has the file, once it has been downloaded if it could be.
  bool has(const std::string& file) {
    require(is_plain_name(file), "it has a file with the unusable name ", excerpt(file));
    const auto absence_mark = [&] { return folder_ / ".no_exist" / commit_ / file; };
    if (!commit_.empty() && present(snapshot() / file)) return true;
    if (!commit_.empty() && present(absence_mark())) return false;
    const HttpResponse head = why_offline_.empty() ? http_head(request_for(file)) : HttpResponse();
    if (!head.failure.empty()) why_offline_ = join(endpoint_, " cannot be reached: ", head.failure);
    if (head.status == 429 || head.status >= 500)
      why_offline_ = join(endpoint_, " answers with the error ", head.status, "; try again later");
    if (!why_offline_.empty()) {
      unknown_files_ += (unknown_files_.empty() ? "" : ", ") + file;
      return false;
    }
    const std::string cause = head.header("x-error-code");
    if (head.status == 404 && (cause.empty() || cause == "EntryNotFound")) {
      if (!commit_.empty()) open_in_cache(absence_mark());
      return false;
    }
    if (head.status != 200) refuse(head);
    add_to_snapshot(file, Listing::of(head));
    return true;
  }

  [[noreturn]] void refuse(const HttpResponse& response) const {
    const std::string cause = response.header("x-error-code");
    require(cause != "GatedRepo", "it is gated. Accept its terms at ", endpoint_, "/", name_,
            ", and set HF_TOKEN to a token of that account");
    require(cause != "RevisionNotFound" || commit_.empty(),
            "the hub no longer has the version that is in the cache; delete ", folder_.string());
    require(response.status != 401 && response.status != 403 && response.status != 404, "the hub at ",
            endpoint_, " has no model of that name, or does not give it to you (", response.status,
            "). A private model needs a valid HF_TOKEN");
    fail(endpoint_, " answers with the status ", response.status);
  }

  void add_to_snapshot(const std::string& file, const Listing& listing) {
    const bool is_first = commit_.empty();
    if (is_first) commit_ = listing.commit;
    const Path blob = folder_ / "blobs" / listing.hash;
    const File lock = open_in_cache(locks_ / (listing.hash + ".lock"));
    flock(fileno(lock.get()), LOCK_EX);  // Where it fails, the hash still tells if two writers have clashed.
    if (!present(blob)) download(file, listing, blob);
    make_folder(snapshot());
    if (!present(snapshot() / file)) {
      fs::remove(snapshot() / file);  // a link whose blob was deleted
      fs::create_symlink("../../blobs/" + listing.hash, snapshot() / file);
    }
    if (!is_first) return;
    make_folder(folder_ / "refs");
    write_small_file(folder_ / "refs/main", commit_);
  }

  void download(const std::string& file, const Listing& listing, const Path& blob) const {
    constexpr int kMostVainAttempts = 3;
    const Path partial = blob.string() + ".incomplete";
    const File out = open_in_cache(partial);
    const auto size = [&] { return static_cast<int64_t>(size_of_file(out, partial)); };
    if (listing.bytes >= 1 << 20)
      note(join(size() == 0 ? "Downloading " : "Resuming the download of ", name_, "/", file, " (",
                memory::format_bytes(listing.bytes), ") into ", folder_.string()));
    const auto append = [&](int64_t at, std::string_view bytes) {
      require(at + std::ssize(bytes) <= listing.bytes, "the hub sent more of ", file, " than the ",
              listing.bytes, " bytes that it announced");
      if (at == 0) fs::resize_file(partial, 0);
      if (std::fwrite(bytes.data(), 1, bytes.size(), out.get()) != bytes.size() ||
          std::fflush(out.get()) != 0)
        fail("cannot write ", partial.string(), ": ", std::strerror(errno));
      if (hooks_.on_progress) hooks_.on_progress(file, at + std::ssize(bytes), listing.bytes);
    };
    int64_t furthest = size();
    for (int vain_attempts = 0; size() < listing.bytes; furthest = std::max(furthest, size())) {
      std::this_thread::sleep_for(std::chrono::seconds(vain_attempts));
      const HttpResponse response = http_get(request_for(file), size(), append);
      if (response.status >= 400 && response.status < 500 && response.status != 429) refuse(response);
      vain_attempts = size() > furthest ? 0 : vain_attempts + 1;
      require(vain_attempts < kMostVainAttempts, "the download of ", file, " broke off at byte ", size(),
              " of ", listing.bytes, " (",
              response.failure.empty() ? join("status ", response.status) : response.failure,
              "). Run the command again to go on from there");
    }
    if (!listing.matches(partial)) {
      fs::remove(partial);
      fail(file, " arrived damaged: its hash is not the one that the hub announced. Run the command again");
    }
    fsync(fileno(out.get()));
    fs::rename(partial, blob);
  }

  const std::string& name_;
  const DownloadHooks& hooks_;
  const std::string endpoint_ = variable("HF_ENDPOINT", "https://huggingface.co");
  Path folder_, locks_;
  std::string commit_;         // or "", until the hub has named it
  std::string why_offline_;    // or ""
  std::string unknown_files_;  // the optional files that we could not ask the hub about
};

}  // namespace

bool is_hub_name(const std::string& model) {
  const size_t slash = model.find('/');
  return slash != std::string::npos && is_plain_name(model.substr(0, slash)) &&
         is_plain_name(model.substr(slash + 1)) && !present(model.substr(0, slash));
}

Path find_model(const std::string& model, const DownloadHooks& hooks) {
  if (!is_hub_name(model)) return model;
  return explaining(model + " is no folder here, and cannot be had from the hub", [&] {
    try {
      return CachedModel(model, hooks).complete();
    } catch (const fs::filesystem_error& error) {
      fail(error.what());
    }
  });
}

}  // namespace ft
