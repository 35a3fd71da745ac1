// Settings, the values that command-line flags and config files can set. `flashtape train --help` describes
// each one.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "flashtape/train/data/text_file.h"
#include "flashtape/train/trainer.h"

namespace ft {

// A config file's key has the name of its member, and a flag has that name with dashes for underscores. An
// unset member gets the preset's value, or a default.
struct Settings {
  template <class T>
  using Maybe = std::optional<T>;

  // The data, and the run's folder.
  Maybe<std::vector<std::string>> data{}, val_data{}, columns{};
  Maybe<std::string> out{}, encoding{}, text_field{}, chat_format{};
  Maybe<int> token_bits{}, data_rules{};
  Maybe<bool> pack{}, shuffle{};

  // The model to start from.
  Maybe<std::string> init{}, init_checksum{}, base{};
  Maybe<int> lora{};
  Maybe<double> lora_alpha{};
  Maybe<std::vector<std::string>> lora_targets{};

  // Preferences and rewards.
  Maybe<std::string> reward{}, reference{};
  Maybe<double> beta{}, reward_timeout{};
  Maybe<int> group{}, tokens{};

  // A new model.
  Maybe<std::string> tokenizer{}, preset{}, form{}, norm{}, positions{}, activation{};
  Maybe<int> depth{}, layers{}, heads{}, kv_heads{}, width{}, hidden{}, context{}, vocab{}, ngram_table{};
  Maybe<int> value_size{}, relative_reach{};
  Maybe<bool> bias{}, tied{}, qkv_bias{}, qk_norm{}, sinks{};
  Maybe<std::vector<int>> windows{}, ngrams{};
  Maybe<double> rope_theta{}, dropout{};

  // The recipe.
  Maybe<std::string> attention{}, recompute{}, optimizer{}, schedule{};
  Maybe<int> steps{}, batch{}, accumulate{}, warmup{}, eval_every{}, checkpoint_every{}, log_every{};
  Maybe<double> minutes{}, epochs{};
  Maybe<std::vector<int>> stretches{};
  Maybe<double> learning_rate{}, final_rate_fraction{}, beta1{}, beta2{}, weight_decay{}, clip{},
      muon_scale{};
  Maybe<double> short_context{}, sampled_softmax{}, average{}, table_rate{}, head_decay{};
  Maybe<bool> muon_by_head{}, fp8{};
  Maybe<int> fp8_width{};

  // The machine, and the ranks of a job.
  Maybe<std::string> device{}, dtype{}, memory_limit{};
  Maybe<int> threads{}, ring{}, tensor{};
  Maybe<uint64_t> seed{};
  Maybe<bool> deterministic{}, graph{}, shard{};
  Maybe<double> timeout{};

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
  std::string device_note() const;  // why the GPU is not used, for people; or "" if there is nothing to say
  // Sets the process's thread count, memory limit, determinism, seed and the ranks' time limit, and returns
  // compute().
  Compute apply() const;

  // Returns `recipe` overridden by these settings.
  TrainOptions over_recipe(TrainOptions recipe) const;
  // Fills each unset setting with the recipe's value, so that a run can be repeated.
  void record(const TrainOptions& recipe);
  TextOptions text() const;
};

}  // namespace ft
