// The one list of settings, from which come the flags, the keys of config files, and their checks.
#pragma once

#include "flashtape/core/files/json.h"
#include "flashtape/models/chat/chat_format.h"
#include "flashtape/models/gpt_config_table.h"
#include "flashtape/train/run/settings.h"

namespace ft::detail {

struct Setting {
  enum Kind {
    data,
    shape,  // of the model: a run or a loaded model has it for good
    recipe,
    bookkeeping,  // changes no weight
    machine,
  };

  const char* name;
  Kind kind;
  const char* help;
  double least = 0, most = INT32_MAX;  // of a number
  std::string_view choices{};          // if not any value will do
  void (*parse)(const std::string&) = nullptr;

  // The setting for a field of the GPT's config. The config itself checks how large a size may be.
  static Setting of_config(std::string_view field_name, Kind kind = shape) {
    Setting setting{nullptr, kind, nullptr};
    for_each_config_field([&](const ConfigField& field, auto) {
      if (field.name == field_name)
        setting = {field.name, kind, field.help, field.most > 0 ? 1.0 : 0.0, INT32_MAX, field.choices};
    });
    return setting;
  }

  // A Task brings its own model and data, so the settings that describe those do nothing for it.
  bool applies_to_a_task() const {
    const std::string_view key = name;
    return key == "init" || (kind != data && kind != shape && key != "preset" && key != "depth" &&
                             key != "dropout" && key != "pack" && key != "shuffle");
  }

  // Throws what is wrong with a value, without naming the setting.
  template <class T>
  void check(const T& value) const {
    if constexpr (std::is_same_v<T, int> || std::is_same_v<T, double>) {
      if (most == INT32_MAX) require(value >= least, "expected ", least, " or more, got ", value);
      require(least <= value && value <= most, "expected a number from ", least, " to ", most, ", got ",
              value);
      check_choice(join(value));
    } else if constexpr (std::is_same_v<T, std::string>) {
      require(!value.empty(), "it is empty");
      check_choice(value);
      if (parse != nullptr) parse(value);
    } else if constexpr (requires { value.begin(); }) {
      for (const auto& item : value) check(item);
    }
  }

  void check_choice(const std::string& value) const {
    require(choices.empty() || join('|', choices, '|').find('|' + value + '|') != std::string::npos,
            "expected ", choices, ", got '", value, "'");
  }
};

// Calls f(setting, member) for each.
template <class F>
void for_each_setting(const F& f) {
  using enum Setting::Kind;
  using S = Settings;
  const auto one_of = [](const char* name, Setting::Kind kind, const char* help, const char* choices) {
    return Setting{.name = name, .kind = kind, .help = help, .choices = choices};
  };
  const auto parsed = [](const char* name, Setting::Kind kind, const char* help,
                         void (*parse)(const std::string&)) {
    return Setting{.name = name, .kind = kind, .help = help, .parse = parse};
  };
  f({"data", data, "Text files, JSON Lines of text or of chats, token files (.bin), or folders of them"},
    &S::data);
  f({"val_data", data, "Held-out data; default: the last tenth of a text, or every tenth chat"},
    &S::val_data);
  f({"encoding", data, "Of text with no byte-order mark, as gbk or latin1; default: UTF-8"}, &S::encoding);
  f({"text_field", data, "The field to read from JSON Lines, whatever the file's name; default: text"},
    &S::text_field);
  f(one_of("token_bits", data, "The width of the ids in token files with no header; default: 16", "16|32|64"),
    &S::token_bits);
  f(parsed("chat_format", data,
           "For chats, as chatml, or plain for no markers; default: that of the model's template",
           [](const std::string& name) {
             require(name == "plain" || std::ranges::count(ChatFormat::names(), name) > 0,
                     "expected plain or one of ", to_text(Json(ChatFormat::names())), ", got '", name, "'");
           }),
    &S::chat_format);
  f({"out", bookkeeping, "The run's folder"}, &S::out);
  f({"init", shape, "Start from a run's folder, a Hugging Face folder, or ORG/NAME on the hub"}, &S::init);
  f({"lora", shape, "Freeze the model of --init, and train an adapter of this rank, as 16", 1, 1024},
    &S::lora);
  f({"lora_alpha", shape, "The adapter's update is scaled by this over the rank; default: twice the rank",
     1e-6, 1e6},
    &S::lora_alpha);
  f({"lora_targets", shape,
     "Of q, k, v, o, gate, up and down; for GPT-2, of qkv, o, up and down; default: all"},
    &S::lora_targets);
  f({"base", shape, "An adapter's base model, if it is no longer where the adapter says"}, &S::base);
  f({"tokenizer", shape,
     "char, byte, bpe, or a tokenizer.json; default: the model's, bpe for modern and speedrun, or char"},
    &S::tokenizer);

  f(one_of("preset", recipe, "Sizes and a recipe, which other flags change",
           "modern|speedrun|tiny|small|gpt2"),
    &S::preset);
  f({"depth", recipe, "For modern and speedrun: sets the sizes, the batch and the rates; default: 4", 1,
     Preset::kLargestDepth},
    &S::depth);
  f(Setting::of_config("form"), &S::form);
  f(Setting::of_config("layers"), &S::layers);
  f(Setting::of_config("heads"), &S::heads);
  f(Setting::of_config("kv_heads"), &S::kv_heads);
  f(Setting::of_config("width"), &S::width);
  f(Setting::of_config("hidden"), &S::hidden);
  f(Setting::of_config("vocab"), &S::vocab);
  f(Setting::of_config("bias"), &S::bias);
  f(Setting::of_config("tied"), &S::tied);
  f(Setting::of_config("norm"), &S::norm);
  f(Setting::of_config("positions"), &S::positions);
  f(Setting::of_config("activation"), &S::activation);
  f(Setting::of_config("qkv_bias"), &S::qkv_bias);
  f(Setting::of_config("qk_norm"), &S::qk_norm);
  f(Setting::of_config("windows"), &S::windows);
  f({"rope_theta", shape, Setting::of_config("rope_theta").help, 1e-3, 1e18}, &S::rope_theta);
  f(Setting::of_config("context", recipe), &S::context);
  f({"dropout", recipe, "A probability", 0, 0.999}, &S::dropout);
  f(parsed("attention", recipe, "fused, unfused, tiled, flash2, flash3 or flash3-fp8",
           [](const std::string& name) { parse_backend(name); }),
    &S::attention);

  f(one_of("recompute", bookkeeping, "What backward computes again, to save memory; default: none",
           "none|qkv|block"),
    &S::recompute);
  f(one_of("optimizer", recipe, "Default: muon for modern and speedrun, or adamw", "adamw|muon"),
    &S::optimizer);
  f({"muon_scale", recipe, "The size of Muon's steps, in learning rates; default: 0.6"}, &S::muon_scale);
  f({"graph", bookkeeping, "Replay the step as a CUDA graph; default: on"}, &S::graph);
  f({"fp8", bookkeeping, "Multiply in FP8 in the head, and in layers that are wide enough to gain"}, &S::fp8);
  f({"fp8_width", bookkeeping, "With --fp8: the least width of such a layer, or 0 for all; default: 1024"},
    &S::fp8_width);
  f({"shard", bookkeeping, "Under mpirun: each rank keeps a share of the optimiser's state"}, &S::shard);
  f({"ring", bookkeeping, "Under mpirun: this many ranks share each sequence; default: 1", 1}, &S::ring);
  f({"pack", recipe, "Keep attention within each of the documents that share a window"}, &S::pack);
  f({"steps", recipe, "Of the optimiser, in the whole run", 1}, &S::steps);
  f({"epochs", recipe, "Instead of --steps: passes over the data; default for chats: 3", 1e-6, 1e6},
    &S::epochs);
  f({"minutes", recipe, "Instead of --steps: the whole run's wall time, from which the depth follows too",
     0.01, 1e5},
    &S::minutes);
  f({"stretches", recipe,
     "Written by --minutes, to repeat the run: pairs of a step and the length until then"},
    &S::stretches);
  f({"shuffle", recipe,
     "Read each window once an epoch, not at random; default: on for modern, speedrun and --epochs"},
    &S::shuffle);
  f({"batch", recipe, "Windows at a time", 1}, &S::batch);
  f({"accumulate", recipe, "Batches to a step; default: 1", 1}, &S::accumulate);
  f({"learning_rate", recipe, "At its peak", 0, 1e38}, &S::learning_rate);
  f(one_of("schedule", recipe, "Of the learning rate; default: wsd for modern and speedrun, or cosine",
           "cosine|linear|constant|wsd"),
    &S::schedule);
  f({"warmup", recipe, "Steps over which the learning rate rises"}, &S::warmup);
  f({"final_rate_fraction", recipe, "Of the peak, at the last step; default: 0.1", 0, 1},
    &S::final_rate_fraction);
  f({"beta1", recipe, "AdamW's; default: 0.9", 0, 1}, &S::beta1);
  f({"beta2", recipe, "AdamW's", 0, 1}, &S::beta2);
  f({"weight_decay", recipe, "On matrices; default: 0.1"}, &S::weight_decay);
  f({"clip", recipe, "The gradients' largest norm, or 0 for any; default: 1"}, &S::clip);
  f({"eval_every", bookkeeping, "Steps between held-out losses, or 0; default: 250"}, &S::eval_every);
  f({"checkpoint_every", bookkeeping, "Steps between checkpoints, or 0; default: 250"}, &S::checkpoint_every);
  f({"log_every", bookkeeping, "Steps between rows of metrics; default: 10", 1}, &S::log_every);

  f(one_of("device", machine, "Default: auto", "auto|cpu|cuda"), &S::device);
  f(one_of("dtype", machine, "Default: bf16 on the GPU, f32 on the CPU", "f32|bf16|f16|f64"), &S::dtype);
  f({"seed", machine, "Default: 0"}, &S::seed);
  f({"threads", machine, "CPU threads; default: one for each core that may be used", 1, 1024}, &S::threads);
  f(parsed("memory_limit", machine, "For tensors on the device, as 8GiB",
           [](const std::string& text) { memory::parse_bytes(text); }),
    &S::memory_limit);
  f({"deterministic", machine, "Repeat bit for bit on the GPU too"}, &S::deterministic);
}

}  // namespace ft::detail
