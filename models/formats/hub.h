// Finds and downloads models by their names on the Hugging Face hub. It shares the cache of Hugging Face's
// own programs, and honours their environment variables, which docs/pretrained.md lists.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace ft {

struct DownloadHooks {
  std::function<void(const std::string&)> on_note{};
  std::function<void(const std::string& file, int64_t bytes_done, int64_t bytes)> on_progress{};
};

// Whether `model` has the form ORG/NAME. It is a path instead if the working folder has an entry called ORG,
// if it exists in a folder above, or if it is named as folders and files usually are, like runs/NAME or
// NAME/best.
bool is_hub_name(const std::string& model);

// Returns the name on the hub of a model whose folder lies in a cache.
std::optional<std::string> hub_name_of(const std::filesystem::path& folder);

// Returns a path unchanged. For a hub name, downloads the files that the cache lacks, and returns the model's
// folder in the cache. An interrupted download resumes, and each file is checked against the hub's hash.
// Without weights, only the config, the tokenizer and the companion files are downloaded.
std::filesystem::path find_model(const std::string& model, const DownloadHooks& hooks = {},
                                 bool with_weights = true);

}  // namespace ft
