#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "flashtape/models/lora.h"
#include "flashtape/train/data/text_file.h"
#include "flashtape/train/preset.h"

namespace ft {

// What flags and config files can say. A key is named as its member, and a flag the same with dashes.
// What is left unset takes the preset's value, or a default.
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

  // One JSON object. A key that is unknown, or a value that does not fit its key, is refused.
  static Settings from_json(std::string_view text);
  static Settings load(const std::filesystem::path& path);
  std::string to_json() const;
  // These, and where they are unset, those of `other`. Steps, epochs and minutes count as one setting, and
  // another length drops the stretches.
  Settings over(const Settings& other) const;

  struct Compute {
    Device device;
    DType dtype;  // by default, bf16 on the GPU and f32 on the CPU
  };
  Compute compute() const;
  // Returns that, and sets the process's threads, memory limit, determinism and seed.
  Compute apply() const;

  Preset chosen_preset(std::string_view default_preset = "tiny") const;
  GptConfig model(std::string_view default_preset = "tiny") const;
  // With `init` and no preset, it is a recipe for fine-tuning.
  TrainOptions recipe(std::string_view default_preset = "tiny") const;
  // The same for a model that is given, and not made from these settings.
  TrainOptions recipe_for(const GptConfig& config, std::string_view default_preset = "tiny") const;
  // The same from a recipe of your own, with the attention and the recomputation too.
  TrainOptions over_recipe(TrainOptions recipe) const;
  TextOptions text() const;
  std::optional<LoraOptions> lora_options() const;
  // These set what is unset from what it came to.
  void record(const TrainOptions& options);
  void record(const GptConfig& config, const TrainOptions& options);
};

}  // namespace ft
