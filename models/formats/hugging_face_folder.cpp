#include "flashtape/models/formats/hugging_face_folder.h"

#include <fnmatch.h>

#include "flashtape/core/files/foreign.h"
#include "flashtape/core/files/json.h"
#include "flashtape/core/input/text_reader.h"

namespace ft::detail {
namespace {

std::vector<Path> files_like(const Path& folder, std::initializer_list<const char*> patterns) {
  std::vector<Path> files;
  std::error_code no_folder;
  for (const auto& entry : std::filesystem::directory_iterator(folder, no_folder)) {
    const auto matches = [&](const char* pattern) {
      return fnmatch(pattern, entry.path().filename().c_str(), 0) == 0;
    };
    if (std::ranges::any_of(patterns, matches) && !entry.is_directory(no_folder)) files.push_back(entry);
  }
  std::ranges::sort(files);
  return files;
}

std::vector<Path> shards_in_index(const Path& folder) {
  const std::string text = read_small_file(folder / kShardIndex);
  return explaining("cannot read " + (folder / kShardIndex).string(), [&] {
    const Json index = parse_json(text);
    std::vector<Path> files;
    for (const Json& shard : index.at("weight_map")) {
      const Path name = shard.get<std::string>();
      require(name == name.filename(), "the shard ", excerpt(shard), " is not in the same folder");
      if (std::ranges::find(files, folder / name) == files.end()) files.push_back(folder / name);
    }
    return files;
  });
}

}  // namespace

std::vector<Path> weight_and_config_files(const Path& folder) {
  std::vector<Path> files =
      files_like(folder, {"config.json", "generation_config.json", "model.*safetensors",
                          "model.safetensors.index*.json", "model*-of-*.safetensors",
                          "consolidated*.safetensors", "pytorch_model*.bin", "pytorch_model.bin.index.json",
                          "tf_model*.h5", "flax_model*.msgpack", "adapter_config.json", "adapter_model.*"});
  try {
    for (const Path& shard : shards_in_index(folder)) {  // which may have any name
      if (shard.extension() == ".safetensors" && std::ranges::find(files, shard) == files.end())
        files.push_back(shard);
    }
  } catch (const Error&) {  // a missing or damaged index names no further files
  }
  return files;
}

std::vector<Path> all_model_files(const Path& folder) {
  std::vector<Path> files = weight_and_config_files(folder);
  for (const Path& file :
       files_like(folder, {"tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json",
                           "merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.j*"}))
    files.push_back(file);
  return files;
}

std::vector<Path> safetensors_files(const Path& folder) {
  if (present(folder / kModelFile)) return {folder / kModelFile};
  if (!present(folder / kShardIndex)) refuse_as_model(folder);
  return shards_in_index(folder);
}

bool has_tokenizer_files(const Path& folder) {
  return present(folder / "tokenizer.json") ||
         (present(folder / "vocab.json") && present(folder / "merges.txt"));
}

void refuse_as_model(const Path& path) {
  std::error_code ignored;
  if (std::filesystem::is_regular_file(path, ignored))
    refuse_foreign(path, bytes_at(open_for_reading(path).get(), 0, 512));
  require(!present(path / "adapter_config.json"), path.string(),
          " is a PEFT adapter, not a whole model; load_model reads it with its base");
  require(files_like(path, {"pytorch_model*.bin"}).empty(), "there is no ", kModelFile, " in ", path.string(),
          "; PyTorch's own format is not read. Load the model in transformers, and save it again with "
          "save_pretrained()");
  for (const char* kept : {"best", "previous"}) {
    require(!present(path / kept / kModelFile), "the run in ", path.string(), " has no last checkpoint, but ",
            (path / kept).string(), " holds a model");
  }
  require(!present(path / "config.json"), "there is no ", kModelFile, " in ", path.string());
  require(present(path), "there is no model in ", path.string(),
          ": it does not exist in this working folder. The hub is asked only about a name ORG/NAME that does "
          "not look like a path");
  fail("there is no model in ", path.string(), ": expected the folder of a run, or a Hugging Face folder");
}

}  // namespace ft::detail
