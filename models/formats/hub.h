// Finds and downloads models by their names on the Hugging Face hub. It shares the cache of Hugging Face's
// own programs, and honours their environment variables: HF_HOME, HF_HUB_CACHE, HF_ENDPOINT, HF_TOKEN,
// HF_HUB_OFFLINE and HF_HUB_DOWNLOAD_TIMEOUT.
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

// Whether `model` has the form ORG/NAME. If the working folder has an entry called ORG, it is a path instead.
bool is_hub_name(const std::string& model);

// Returns a path unchanged. For a hub name, downloads the files that the cache lacks, and returns the model's
// folder in the cache. An interrupted download resumes, and each file is checked against the hub's hash.
std::filesystem::path find_model(const std::string& model, const DownloadHooks& hooks = {});

}  // namespace ft
