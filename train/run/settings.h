// Settings, the values that command-line flags and config files can set, and their conversion to a model's
// config and training options. `flashtape train --help` describes each one.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "flashtape/models/lora.h"
#include "flashtape/train/data/text_file.h"
#include "flashtape/train/preset.h"

namespace ft {

// A config file's key has the name of its member, and a flag has that name with dashes for underscores. An
// unset member gets the preset's value, or a default.
struct Settings {
  template <class T>
  using Maybe = std::optional<T>;

  Maybe<std::vector<std::string>> data{}, val_data{};
  Maybe<std::string> out{}, init{}, tokenizer{}, encoding{}, text_field{};

  Maybe<std::string> preset{}, form{};
  Maybe<int> layers{}, heads{}, kv_heads{}, width{}, hidden{}, context{}, vocab{};
  Maybe<bool> bias{}, tied{};
  Maybe<double> rope_theta{}, dropout{};
  Maybe<std::string> attention{}, recompute{}, optimizer{};
  Maybe<bool> pack{};

  Maybe<int> steps{}, batch{}, accumulate{}, warmup{}, eval_every{}, checkpoint_every{}, log_every{};
  Maybe<double> learning_rate{}, final_rate_fraction{}, beta1{}, beta2{}, weight_decay{}, clip{},
      muon_scale{};

  Maybe<std::string> device{}, dtype{}, memory_limit{};
  Maybe<int> threads{}, ring{};
  Maybe<uint64_t> seed{};
  Maybe<bool> deterministic{}, graph{}, shard{};

  Maybe<int> token_bits{};
  Maybe<std::string> norm{}, positions{}, activation{};
  Maybe<bool> qkv_bias{}, qk_norm{};
  Maybe<std::vector<int>> windows{};
  Maybe<int> depth{};
  Maybe<double> minutes{}, epochs{};
  Maybe<std::string> schedule{};
  Maybe<bool> shuffle{};
  Maybe<std::vector<int>> stretches{};
  Maybe<int> lora{};
  Maybe<double> lora_alpha{};
  Maybe<std::vector<std::string>> lora_targets{};
  Maybe<std::string> base{}, chat_format{};
  Maybe<bool> fp8{};
  Maybe<int> fp8_width{};
  Maybe<int> tensor{};
  Maybe<double> timeout{};
  Maybe<std::string> init_checksum{};

  // Parses one JSON object. Throws on an unknown key or an invalid value.
  static Settings from_json(std::string_view text);
  static Settings load(const std::filesystem::path& path);
  std::string to_json() const;
  // Returns these settings, with the unset ones taken from `other`. Steps, epochs and minutes count as one
  // setting, and if the number of steps changes, the stretches of `other` are dropped. So is its
  // checksum if `init` changes.
  Settings over(const Settings& other) const;

  struct Compute {
    Device device;
    DType dtype;  // by default, bf16 on the GPU and f32 on the CPU
  };
  Compute compute() const;
  // Sets the process's thread count, memory limit, determinism, seed and the ranks' time limit, and returns
  // compute().
  Compute apply() const;

  Preset chosen_preset(std::string_view default_preset = "tiny") const;
  // Returns the preset's config, overridden by these settings and resolved.
  GptConfig model(std::string_view default_preset = "tiny") const;
  // Returns the preset's training options, overridden by these settings. With `init` and no preset, it starts
  // from the defaults for fine-tuning instead.
  TrainOptions recipe(std::string_view default_preset = "tiny") const;
  // Like recipe(), for a given model config instead of the one that these settings describe.
  TrainOptions recipe_for(const GptConfig& config, std::string_view default_preset = "tiny") const;
  // Returns `recipe` overridden by these settings, including the attention backend and the recomputation
  // mode.
  TrainOptions over_recipe(TrainOptions recipe) const;
  TextOptions text() const;
  std::optional<LoraOptions> lora_options() const;  // none unless `lora` is set
  // These fill each unset setting with the value that a run ended up using, so that it can be repeated.
  void record(const TrainOptions& options);
  void record(const GptConfig& config, const TrainOptions& options);
};

}  // namespace ft
