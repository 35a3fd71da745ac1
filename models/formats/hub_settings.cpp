#include "flashtape/models/formats/hub_settings.h"
#include "flashtape/core/input/text_reader.h"

#include <pwd.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <sstream>

namespace ft::detail {
namespace {

bool is_switched_on(const char* variable) {
  return std::ranges::any_of(std::array{"1", "true", "yes", "on"}, [&](const char* yes) {
    return strcasecmp(yes, environment(variable).c_str()) == 0;
  });
}

// Replaces ~, ~USER, $NAME and ${NAME}. What is unknown stays as it is written.
Path expanded(std::string path) {
  if (path.starts_with('~')) {
    const std::string user = path.substr(1, path.find('/') - 1);
    const passwd* account = user.empty() ? getpwuid(getuid()) : getpwnam(user.c_str());
    const std::string home = account != nullptr ? account->pw_dir : "~" + user;
    path.replace(0, user.size() + 1, user.empty() ? environment("HOME", home) : home);
  }
  const auto is_in_name = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
  for (size_t at = 0; (at = path.find('$', at)) != std::string::npos;) {
    const size_t brace = path[at + 1] == '{' ? 1 : 0;
    const auto first = path.begin() + static_cast<int64_t>(at + 1 + brace);
    const std::string name(first, std::find_if_not(first, path.end(), is_in_name));
    const std::string written = path.substr(at, 1 + name.size() + 2 * brace),
                      value = environment(name, written);
    path.replace(at, written.size(), value);
    at += value.size();
  }
  return path;
}

// The word after the first `key` in a text, or without a key, the first word.
std::string word_after(const std::string& text, const std::string& key = "") {
  std::string word;
  if (const size_t at = text.find(key); at != std::string::npos)
    std::istringstream(text.substr(at + key.size())) >> word;
  return word;
}

std::string find_token(const Path& saved) {
  const auto text_of = [](const Path& file) {
    return access(file.c_str(), R_OK) == 0 ? read_small_file(file) : "";
  };
  if (const std::string profile = environment("HF_PROFILE"); !profile.empty()) {
    const std::string all = text_of(saved.parent_path() / "stored_tokens");
    return word_after(all.substr(std::min(all.find("[oauth-" + profile + "]"), all.size())), "hf_token =");
  }
  const std::string given = word_after(environment("HF_TOKEN", environment("HUGGING_FACE_HUB_TOKEN")));
  return given.empty() ? word_after(text_of(saved)) : given;
}

}  // namespace

std::string origin_of(const std::string& url) { return url.substr(0, url.find('/', url.find("//") + 2)); }

HubSettings::HubSettings() : endpoint(environment("HF_ENDPOINT", "https://huggingface.co")) {
  endpoint.erase(endpoint.find_last_not_of('/') + 1);
  shown_endpoint = endpoint;
  if (const size_t at = endpoint.rfind('@'); at != std::string::npos) {
    const size_t user = endpoint.find("//") < at ? endpoint.find("//") + 2 : 0;
    shown_endpoint.erase(user, at + 1 - user);
  }

  const Path home =
      expanded(environment("HF_HOME", environment("XDG_CACHE_HOME", "~/.cache") + "/huggingface"));
  cache = expanded(environment("HF_HUB_CACHE", environment("HUGGINGFACE_HUB_CACHE", home / "hub")));
  if (is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) {
    why_no_token = "HF_HUB_DISABLE_IMPLICIT_TOKEN is set";
  } else if (endpoint != shown_endpoint) {
    why_no_token = "HF_ENDPOINT has a user of its own";
  } else {
    token = find_token(expanded(environment("HF_TOKEN_PATH", home / "token")));
  }
  const char* offline = environment("HF_HUB_OFFLINE").empty() ? "TRANSFORMERS_OFFLINE" : "HF_HUB_OFFLINE";
  if (is_switched_on(offline)) why_offline = offline + std::string(" is set");
  const int timeout = std::atoi(environment("HF_HUB_DOWNLOAD_TIMEOUT").c_str());
  timeout_seconds = timeout > 0 ? timeout : 60;
}

}  // namespace ft::detail
