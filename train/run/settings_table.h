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
    return key.starts_with("init") || (kind != data && kind != shape && key != "preset" && key != "depth" &&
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
  f({"data", data, "Training data: text files, JSON Lines (text or chats), token files (.bin) or folders"},
    &S::data);
  f({"val_data", data, "Validation data; default: a tenth of each text file, or every tenth chat"},
    &S::val_data);
  f({"encoding", data, "Encoding of text with no byte-order mark, such as gbk or latin1; default: UTF-8"},
    &S::encoding);
  f({"text_field", data, "Read this field of JSON Lines, whatever the file's extension; default: text"},
    &S::text_field);
  f(one_of("token_bits", data, "Bits per token id in token files that have no header; default: 16",
           "16|32|64"),
    &S::token_bits);
  f(parsed("chat_format", data,
           "Chat format, such as chatml, or plain for no markers; default: the model's, else chatml for "
           "messages",
           [](const std::string& name) {
             require(name == "plain" || std::ranges::count(ChatFormat::names(), name) > 0,
                     "expected plain or one of ", to_text(Json(ChatFormat::names())), ", got '", name, "'");
           }),
    &S::chat_format);
  f({"out", bookkeeping, "Folder for the run's checkpoints, metrics and settings (required)"}, &S::out);
  f({"init", shape, "Model to fine-tune: a run's folder, a Hugging Face folder, or ORG/NAME on the hub"},
    &S::init);
  f({"init_checksum", shape, "Checksum that a run recorded of its --init model, to repeat the run"},
    &S::init_checksum);
  f({"lora", shape, "Freeze the --init model and train a LoRA adapter of this rank, such as 16", 1, 1024},
    &S::lora);
  f({"lora_alpha", shape, "LoRA's alpha, which scales the update by alpha / rank; default: twice the rank",
     1e-6, 1e6},
    &S::lora_alpha);
  f({"lora_targets", shape,
     "Projections to adapt: q k v o gate up down (GPT-2: qkv o up down); default: all"},
    &S::lora_targets);
  f({"base", shape, "Base model of a LoRA adapter, if it has moved; default: the one the adapter names"},
    &S::base);
  f({"tokenizer", shape,
     "Tokenizer: char, byte, bpe or a tokenizer.json; default: the --init model's, else char "
     "(bpe for modern and speedrun)"},
    &S::tokenizer);

  f(one_of("preset", recipe,
           "Model size and hyperparameters, which other flags override; default: tiny, or that of --init",
           "modern|speedrun|tiny|small|gpt2"),
    &S::preset);
  f({"depth", recipe,
     "Scale modern or speedrun (sizes, batch, learning rates) to this many layers; default: 4", 1,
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
  f({"dropout", recipe, "Dropout probability; default: from --preset", 0, 0.999}, &S::dropout);
  f(parsed("attention", recipe,
           "Attention backend: fused, unfused, tiled, flash2, flash3 or flash3-fp8; default: fused",
           [](const std::string& name) { parse_backend(name); }),
    &S::attention);

  f(one_of("recompute", bookkeeping,
           "Activations to recompute in the backward pass, to save memory; default: none", "none|qkv|block"),
    &S::recompute);
  f(one_of("optimizer", recipe, "Optimiser; default: adamw, or muon for modern and speedrun", "adamw|muon"),
    &S::optimizer);
  f({"muon_scale", recipe, "RMS of Muon's updates, as a multiple of the learning rate; default: 0.6"},
    &S::muon_scale);
  f({"graph", bookkeeping, "Replay each step as a CUDA graph, to save kernel launches; default: on"},
    &S::graph);
  f({"fp8", recipe, "Use FP8 matmuls in the output head and in wide linear layers; default: off"}, &S::fp8);
  f({"fp8_width", recipe, "Smallest layer width that --fp8 applies to (0 is every layer); default: 1024"},
    &S::fp8_width);
  f({"shard", bookkeeping, "Under mpirun, shard the optimiser's state across ranks (ZeRO-1); default: off"},
    &S::shard);
  f({"ring", bookkeeping,
     "Under mpirun, split each sequence over this many ranks (ring attention); default: 1", 1},
    &S::ring);
  f({"tensor", bookkeeping,
     "Under mpirun, split each layer's heads and hidden units over this many ranks; default: 1", 1},
    &S::tensor);
  f({"timeout", bookkeeping,
     "Under mpirun, end the job if a rank waits this many seconds for the others; default: 600", 1},
    &S::timeout);
  f({"pack", recipe, "Stop attention from crossing between documents in a sequence; default: off"}, &S::pack);
  f({"steps", recipe, "Number of optimiser steps in the whole run; default: from --preset or --init", 1},
    &S::steps);
  f({"epochs", recipe,
     "Train for this many passes over the data, instead of --steps; default with --init: up to 3", 1e-6, 1e6},
    &S::epochs);
  f({"minutes", recipe,
     "Train for this much wall time, instead of --steps (modern and speedrun also pick a depth)", 0.01, 1e5},
    &S::minutes);
  f({"stretches", recipe, "Changes of length that a run recorded, to repeat it: STEP OLD_TOTAL pairs"},
    &S::stretches);
  f({"shuffle", recipe, "Draw sequences without replacement; default: on for modern, speedrun and --epochs"},
    &S::shuffle);
  f({"batch", recipe, "Batch size, in sequences; default: from --preset or --init", 1}, &S::batch);
  f({"accumulate", recipe,
     "Gradient accumulation: batches per optimiser step; default: from --preset, usually 1", 1},
    &S::accumulate);
  f({"learning_rate", recipe, "Peak learning rate; default: from --preset or --init", 0, 1e38},
    &S::learning_rate);
  f(one_of("schedule", recipe,
           "Learning-rate schedule; default: cosine, or wsd (warm-up, stable, decay) for modern and speedrun",
           "cosine|linear|constant|wsd"),
    &S::schedule);
  f({"warmup", recipe, "Number of learning-rate warm-up steps; default: from --preset or --init"},
    &S::warmup);
  f({"final_rate_fraction", recipe,
     "Final learning rate, as a fraction of the peak; default: from --preset, usually 0.1", 0, 1},
    &S::final_rate_fraction);
  f({"beta1", recipe, "AdamW's first-moment decay; default: from --preset, usually 0.9", 0, 1}, &S::beta1);
  f({"beta2", recipe, "AdamW's second-moment decay; default: from --preset or --init", 0, 1}, &S::beta2);
  f({"weight_decay", recipe, "Weight decay, applied to matrices only; default: from --preset, usually 0.1"},
    &S::weight_decay);
  f({"clip", recipe, "Clip the global gradient norm to this (0 is off); default: from --preset, usually 1"},
    &S::clip);
  f({"eval_every", bookkeeping, "Steps between validation losses (0 is only at the end); default: 250"},
    &S::eval_every);
  f({"checkpoint_every", bookkeeping, "Steps between checkpoints (0 is only at the end); default: 250"},
    &S::checkpoint_every);
  f({"log_every", bookkeeping, "Steps between logged metrics; default: 10", 1}, &S::log_every);

  f(one_of("device", machine, "Device to run on; default: auto, which uses the GPU if there is one",
           "auto|cpu|cuda"),
    &S::device);
  f(one_of("dtype", machine, "Precision of weights and activations; default: bf16 on the GPU, f32 on the CPU",
           "f32|bf16|f16|f64"),
    &S::dtype);
  f({"seed", machine, "Random seed; default: 0"}, &S::seed);
  f({"threads", machine, "Number of CPU threads; default: OMP_NUM_THREADS, or one per available core", 1,
     1024},
    &S::threads);
  f(parsed("memory_limit", machine,
           "Limit on tensor memory, such as 8GiB; default: free GPU memory, or 90% of available RAM",
           [](const std::string& text) { memory::parse_bytes(text); }),
    &S::memory_limit);
  f({"deterministic", machine, "Make GPU results repeat bit for bit, as CPU results do; default: off"},
    &S::deterministic);
}

}  // namespace ft::detail
