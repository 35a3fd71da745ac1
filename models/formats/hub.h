// Models by their names on the Hugging Face hub. The cache is the one that Hugging Face's own programs use,
// and their variables count: HF_HOME, HF_HUB_CACHE, HF_ENDPOINT, HF_TOKEN, HF_HUB_OFFLINE and
// HF_HUB_DOWNLOAD_TIMEOUT.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>

namespace ft {

struct DownloadHooks {
  std::function<void(const std::string&)> on_note{};
  std::function<void(const std::string& file, int64_t bytes_done, int64_t bytes)> on_progress{};
};

// True for ORG/NAME, unless the working folder has something called ORG: then it is a path.
bool is_hub_name(const std::string& model);

// A path stays as it is. A hub name gives the model's folder in the cache, after downloading what that lacks.
// A download that was cut short goes on where it stopped, and each file is checked against the hub's hash.
std::filesystem::path find_model(const std::string& model, const DownloadHooks& hooks = {});

}  // namespace ft
