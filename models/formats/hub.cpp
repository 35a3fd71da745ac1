// A model's folder in the cache has blobs/HASH, links to those in snapshots/COMMIT/, empty files in
// .no_exist/COMMIT/ for those that the hub lacks, and the commit in refs/main.
#include "flashtape/models/formats/hub.h"

#include <strings.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <thread>

#include "flashtape/core/files/json.h"
#include "flashtape/core/files/output.h"
#include "flashtape/core/input/http.h"
#include "flashtape/core/input/text_reader.h"
#include "flashtape/models/formats/hub_settings.h"
#include "flashtape/models/formats/hugging_face.h"
#include "flashtape/models/formats/hugging_face_folder.h"
#include "flashtape/models/formats/peft.h"

namespace ft {
namespace {

using namespace detail;
namespace fs = std::filesystem;

constexpr std::string_view kModelsPrefix = "models--";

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

bool is_temporary(const HttpResponse& response) {
  return response.status == 408 || response.status == 429 || response.status >= 500;
}

// The seconds that a server asks us to wait, in either of two headers; or 0.
int asked_wait(const HttpResponse& response) {
  const std::string limit = response.header("ratelimit");  // as "resolvers";r=0;t=55
  const size_t reset = response.status == 429 ? limit.find("r=0;t=") : std::string::npos;
  const std::string seconds =
      reset != std::string::npos ? limit.substr(reset + 6) : response.header("retry-after");
  return static_cast<int>(std::clamp<long>(std::strtol(seconds.c_str(), nullptr, 10), 0, INT32_MAX));
}

// Follows redirects until one describes the file. The place that it leads to may answer only to GET.
HttpResponse ask_about(HttpRequest request) {
  HttpResponse head = http_head(request);
  for (int hop = 0; hop < 10 && !head.redirect.empty(); ++hop) {
    if (head.headers.contains("x-linked-size"))
      return {.failure = "", .status = 200, .headers = head.headers};
    if (origin_of(head.redirect) != origin_of(request.url)) request.token.clear();
    request.url = head.redirect;
    head.headers.erase("content-length");
    HttpResponse next = http_head(request);
    next.headers.merge(head.headers);
    head = next;
  }
  return head;
}

// Whether ORG/NAME was more likely meant as a path, from some other working folder.
bool looks_local(const Path& name) {
  constexpr std::array kFolders{"run",      "runs",       "out",         "output", "outputs", "result",
                                "results",  "checkpoint", "checkpoints", "ckpt",   "model",   "models",
                                "adapters", "exports",    "experiments", "build",  "data",    "tmp"};
  const std::string folder = name.parent_path(), last = name.filename();
  const auto names_folder = [&](const char* usual) {
    return strcasecmp(usual, folder.substr(folder.rfind('_') + 1).c_str()) == 0;
  };
  if (std::ranges::any_of(kFolders, names_folder) || present(folder) || last == "best" ||
      last == "previous" || last.starts_with("checkpoint-") || last.ends_with(".safetensors") ||
      last.ends_with(".gguf"))
    return true;
  std::error_code ignored;
  for (Path above = fs::current_path(ignored); above.has_relative_path();) {
    above = above.parent_path();
    if (present(above / name)) return true;
  }
  return false;
}

class CachedModel {
 public:
  CachedModel(const std::string& name, const DownloadHooks& hooks) : name_(name), hooks_(hooks) {
    const std::string folder = join(kModelsPrefix, std::string(name).replace(name.find('/'), 1, "--"));
    folder_ = hub_.cache / folder;
    locks_ = hub_.cache / ".locks" / folder;
    if (present(folder_ / "refs/main")) commit_ = read_small_file(folder_ / "refs/main").substr(0, 40);
    if (!is_hex(commit_, 40)) commit_.clear();
  }

  // The config comes first, so that a model which cannot be used is refused before its weights come.
  Path complete(bool with_weights) {
    const bool is_adapter = present(snapshot() / kPeftConfig)
                                ? !present(snapshot() / "config.json")
                                : !has("config.json") && why_offline_.empty() && has(kPeftConfig);
    if (!is_adapter) {
      need("config.json",
           "the hub at " + hub_.shown_endpoint + " has no model of that name with a config.json");
      parse_hugging_face_config(read_small_file(snapshot() / "config.json"));
    }
    for (const char* file : CompanionFiles::kNames) has(file);
    if (!has("tokenizer.json")) {
      for (const char* file : {"vocab.json", "merges.txt", "added_tokens.json"}) has(file);
    }
    const std::string unknown_files = unknown_files_;
    if (is_adapter) {
      need(kPeftWeights, "its adapter is not in safetensors, and PyTorch's own format is not read");
    } else if (with_weights && (present(snapshot() / kShardIndex) || !has(kModelFile))) {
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
    return {join(hub_.endpoint, "/", name_, "/resolve/", commit_.empty() ? "main" : commit_, "/", file),
            hub_.token, hub_.timeout_seconds};
  }

  // Makes a request again while the server is busy, for as long as it asks, up to ten minutes at a time.
  HttpResponse patiently(const std::function<HttpResponse()>& request) const {
    for (int retries = 0;; ++retries) {
      HttpResponse response = request();
      const int asked = asked_wait(response), seconds = asked > 0 ? asked : 1 << retries;
      if (!is_temporary(response) || retries >= (asked > 0 ? 5 : 3) || asked > 600) return response;
      note(join(hub_.shown_endpoint, " answers with the error ", response.status, "; trying again in ",
                seconds, " s"));
      std::this_thread::sleep_for(std::chrono::seconds(seconds));
    }
  }

  // Whether the snapshot has the file, once it has been downloaded if it could be. After a refusal, only the
  // cache is used.
  bool has(const std::string& file) {
    require(is_plain_name(file), "it has a file with the unusable name ", excerpt(file));
    const Path absence_mark = folder_ / ".no_exist" / commit_ / file;
    if (!commit_.empty() && present(snapshot() / file)) return true;
    if (!commit_.empty() && present(absence_mark)) return false;
    if (why_offline_.empty()) {
      const HttpResponse head = patiently([&] { return ask_about(request_for(file)); });
      const std::string cause = head.header("x-error-code");
      // A 404 that names no cause may come from a proxy, so it counts for this once.
      if (head.status == 404 && cause == "EntryNotFound" && !commit_.empty()) can_write(absence_mark);
      if (head.status == 404 && (cause.empty() || cause == "EntryNotFound")) return false;
      if (head.status != 200 || !head.failure.empty()) {
        why_offline_ = refusal(head);
      } else if (const Listing listing = Listing::of(head); can_write(lock_of(listing))) {
        add_to_snapshot(file, listing);
        return true;
      } else {
        why_offline_ = "it cannot be written to; HF_HUB_CACHE names another";
      }
    }
    unknown_files_ += (unknown_files_.empty() ? "" : ", ") + file;
    return false;
  }

  // Makes the file if it is missing.
  bool can_write(const Path& file) const {
    std::error_code ignored;
    fs::create_directories(file.parent_path(), ignored);
    return (!present(folder_) || access(folder_.c_str(), W_OK) == 0) && File(std::fopen(file.c_str(), "abe"));
  }

  std::string refusal(const HttpResponse& response) const {
    const std::string cause = response.header("x-error-code"), &hub = hub_.shown_endpoint;
    const std::string withheld =
        hub_.why_no_token.empty() ? "" : ". No token is sent while " + hub_.why_no_token;
    if (!response.failure.empty()) return join(hub, " cannot be reached: ", response.failure);
    if (is_temporary(response))
      return join(hub, " answers with the error ", response.status, "; try again later");
    if (cause == "GatedRepo")
      return join("it is gated. Accept its terms at ", hub, "/", name_,
                  ", and set HF_TOKEN to a token of that account", withheld);
    if (cause == "RevisionNotFound" && !commit_.empty())
      return "the hub no longer has the version that is in the cache; delete " + folder_.string();
    if (response.status == 401 || response.status == 403 || response.status == 404)
      return join("the hub at ", hub, " has no model of that name, or does not give it to you (",
                  response.status, "). A private model needs a valid HF_TOKEN", withheld);
    return join(hub, " answers with the status ", response.status);
  }

  Path lock_of(const Listing& listing) const { return locks_ / (listing.hash + ".lock"); }

  void add_to_snapshot(const std::string& file, const Listing& listing) {
    const bool is_first = commit_.empty();
    if (is_first) commit_ = listing.commit;
    const Path blob = folder_ / "blobs" / listing.hash;
    const File lock = open_in_cache(lock_of(listing));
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
      const HttpResponse response = patiently([&] { return http_get(request_for(file), size(), append); });
      if (response.status >= 400) fail(refusal(response));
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
  const HubSettings hub_;
  Path folder_, locks_;
  std::string commit_;                          // or "", until the hub has named it
  std::string why_offline_ = hub_.why_offline;  // or ""
  std::string unknown_files_;                   // the optional files that we could not ask the hub about
};

}  // namespace

bool is_hub_name(const std::string& model) {
  const size_t slash = model.find('/');
  return slash != std::string::npos && is_plain_name(model.substr(0, slash)) &&
         is_plain_name(model.substr(slash + 1)) && !looks_local(model);
}

std::optional<std::string> hub_name_of(const Path& folder) {
  std::string name = folder.parent_path().parent_path().filename();
  const size_t dashes = name.find("--", kModelsPrefix.size());
  if (folder.parent_path().filename() != "snapshots" || !name.starts_with(kModelsPrefix) ||
      dashes == std::string::npos)
    return std::nullopt;
  return name.replace(dashes, 2, "/").substr(kModelsPrefix.size());
}

Path find_model(const std::string& model, const DownloadHooks& hooks, bool with_weights) {
  if (!is_hub_name(model)) return model;
  return explaining(model + " is no folder here, and cannot be had from the hub", [&] {
    try {
      return CachedModel(model, hooks).complete(with_weights);
    } catch (const fs::filesystem_error& error) {
      fail(error.what());
    }
  });
}

}  // namespace ft
