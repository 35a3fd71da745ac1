// The one list of settings, from which come the flags, the keys of config files, and their checks.
#pragma once

#include "flashtape/core/files/json.h"
#include "flashtape/models/formats/model_chat_format.h"
#include "flashtape/models/gpt_config_table.h"
#include "flashtape/train/data/row_meaning.h"
#include "flashtape/train/tasks/preset.h"
#include "flashtape/train/tasks/settings.h"
#include "flashtape/train/tasks/task.h"

namespace ft::detail {

// The commands that take a setting. Those that train, plan or time a step take all of them.
enum Commands : uint16_t {
  kSample = 1 << 0,
  kChat = 1 << 1,
  kEval = 1 << 2,
  kTokenize = 1 << 3,
  kExport = 1 << 4,
  kAttend = 1 << 5,
  kDemo = 1 << 6,
  kBenchAttention = 1 << 7,
  kBenchDecode = 1 << 8,
  kBenchGenerate = 1 << 9,
  kGenerate = 1 << 10,
  kSteps = 1 << 11,  // train, plan, compare and bench step
  kGenerators = kSample | kChat | kGenerate | kBenchGenerate,
  kLoaders = kGenerators | kEval | kExport,
  kAllCommands = (1 << 12) - 1,
};

// How a setting is treated.
struct Policy {
  // What it describes. `model` is the built-in model, and `start` is what any model may start from.
  enum Topic : uint8_t { data, feedback, start, model, recipe, ranks, run, machine };
  // What a resumed run does if it is given another value than it has stored.
  enum OnResume : uint8_t {
    allow,
    note,
    refuse,
    check_model,  // The model itself is held against the value, as is a model to start from.
    forget,       // The stored value never counts.
  };

  Policy on_resume(OnResume action) const { return {topic, action, commands}; }
  Policy also(int more) const { return {topic, change, more | commands}; }

  Topic topic;
  OnResume change = allow;
  int commands = kSteps;  // 0 for what only a config file has
};

struct Setting {
  const char* name;
  Policy policy;
  const char* help;
  double least = 0, most = INT32_MAX;  // of a number
  std::string_view choices{};          // if not any value will do
  void (*parse)(const std::string&) = nullptr;

  // The setting for a field of the GPT's config. The config itself checks how large a size may be.
  static Setting of_config(std::string_view field_name, Policy policy) {
    Setting setting{nullptr, policy, nullptr};
    for_each_config_field([&](const ConfigField& field, auto) {
      if (field.name == field_name)
        setting = {field.name, policy, field.help, field.most > 0 ? 1.0 : 0.0, INT32_MAX, field.choices};
    });
    return setting;
  }

  // A task's own model takes the place of the built-in one. So does its own data, unless it has a tokenizer
  // for other data.
  bool applies_to(const Task& task) const {
    if (policy.topic <= Policy::feedback) return !task.training.defined() || !task.model || task.tokenizer;
    return policy.topic != Policy::model || !task.model;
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
  using enum Policy::OnResume;
  using S = Settings;
  const Policy data{Policy::data}, feedback{Policy::feedback, note}, start{Policy::start},
      model{Policy::model}, shape{Policy::model, check_model}, recipe{Policy::recipe, note},
      tuning{Policy::model, note, 0}, ranks{Policy::ranks}, run{Policy::run},
      machine{Policy::machine, allow, kAllCommands};
  const auto one_of = [](const char* name, Policy policy, const char* help, const char* choices) {
    return Setting{.name = name, .policy = policy, .help = help, .choices = choices};
  };
  const auto parsed = [](const char* name, Policy policy, const char* help,
                         void (*parse)(const std::string&)) {
    return Setting{.name = name, .policy = policy, .help = help, .parse = parse};
  };
  f({"data", data.also(kGenerate | kEval | kTokenize),
     "Training data: text files; text or chats in JSON, CSV, Parquet or Arrow; token files (.bin); or "
     "folders"},
    &S::data);
  f({"val_data", data, "Validation data; default: a tenth of each text file, or every tenth chat"},
    &S::val_data);
  f({"encoding", data.also(kGenerate | kEval | kTokenize),
     "Encoding of text with no byte-order mark, such as gbk or latin1; default: UTF-8"},
    &S::encoding);
  f(parsed("columns", data.also(kGenerate | kEval | kTokenize),
           "What the rows' fields mean, as NAME=FIELD, such as prompt=frage completion=antwort",
           [](const std::string& column) { parse_column(column); }),
    &S::columns);
  f({"text_field", data.also(kEval | kTokenize),
     "Read this field of each row as text, as --columns text=FIELD does"},
    &S::text_field);
  f(one_of("token_bits", data.also(kEval),
           "Bits per token id in token files that have no header; default: 16", "16|32|64"),
    &S::token_bits);
  f(parsed("chat_format", data.on_resume(refuse).also(kEval | kChat | kGenerate | kTokenize),
           "Chat template: own, a name such as chatml, a .jinja file, or plain for no markers; default: the "
           "model's "
           "own, else chatml for messages",
           [](const std::string& name) {
             require(name == "own" || name == "plain" || names_template_file(name) ||
                         std::ranges::count(ChatFormat::names(), name) > 0,
                     "expected own, plain, a .jinja file or one of ", to_text(Json(ChatFormat::names())),
                     ", got '", name, "'");
           }),
    &S::chat_format);
  f({"data_rules", {Policy::data, refuse, 0}, "The release whose rules a run reads its data by", 1, 4},
    &S::data_rules);
  f(parsed("reward", feedback.on_resume(refuse).also(kGenerate),
           "Learn from this reward by GRPO: exact, json, regex:PATTERN or command:PROGRAM",
           [](const std::string& name) { make_reward(name); }),
    &S::reward);
  f({"reward_timeout", feedback.on_resume(allow).also(kGenerate),
     "Seconds that a reward program has for each reply; default: 60", 0.01, 1e6},
    &S::reward_timeout);
  f({"group", feedback, "Number of replies that GRPO samples for each prompt; default: 8", 2, 4096},
    &S::group);
  f({"tokens", feedback, "Maximum number of tokens in a reply that GRPO samples; default: 256", 1},
    &S::tokens);
  f({"beta", feedback.on_resume(refuse),
     "DPO's beta: the larger, the closer the model stays to its start; default: 0.1", 1e-6, 1e3},
    &S::beta);
  f(one_of("reference", {Policy::feedback, refuse, 0}, "Where DPO finds the model that it started from",
           "base|init"),
    &S::reference);
  f({"out", run, "Folder for the run's checkpoints, metrics and settings (required)"}, &S::out);
  f({"init", start.on_resume(refuse),
     "Model to fine-tune: a run's folder, a Hugging Face folder, or ORG/NAME on the hub"},
    &S::init);
  f({"init_checksum", start, "Checksum that a run recorded of its --init model, to repeat the run"},
    &S::init_checksum);
  f({"lora", start.on_resume(refuse),
     "Freeze the --init model and train a LoRA adapter of this rank, such as 16", 1, 1024},
    &S::lora);
  f({"lora_alpha", start, "LoRA's alpha, which scales the update by alpha / rank; default: twice the rank",
     1e-6, 1e6},
    &S::lora_alpha);
  f({"lora_targets", start,
     "Projections to adapt: q k v o gate up down (GPT-2: qkv o up down); default: all"},
    &S::lora_targets);
  f({"base", start.also(kLoaders),
     "Base model of a LoRA adapter, if it has moved; default: the one the adapter names"},
    &S::base);
  f({"tokenizer", model.on_resume(refuse).also(kLoaders | kTokenize),
     "Tokenizer: char, byte, bpe or a tokenizer.json; default: the --init model's, else char "
     "(bpe for modern and speedrun)"},
    &S::tokenizer);

  f(one_of("preset", model.on_resume(refuse),
           "Model size and hyperparameters, which other flags override; default: tiny, or that of --init",
           "modern|speedrun|tiny|small|gpt2"),
    &S::preset);
  f({"depth", model.on_resume(refuse),
     "Scale modern or speedrun (sizes, batch, learning rates) to this many layers; default: 4", 1,
     Preset::kLargestDepth},
    &S::depth);
  f(Setting::of_config("form", shape), &S::form);
  f(Setting::of_config("layers", shape), &S::layers);
  f(Setting::of_config("heads", shape.also(kBenchAttention | kBenchDecode)), &S::heads);
  f(Setting::of_config("kv_heads", shape.also(kBenchAttention | kBenchDecode)), &S::kv_heads);
  f(Setting::of_config("width", shape), &S::width);
  f(Setting::of_config("hidden", shape), &S::hidden);
  f(Setting::of_config("vocab", shape.also(kTokenize)), &S::vocab);
  f(Setting::of_config("bias", shape), &S::bias);
  f(Setting::of_config("tied", shape), &S::tied);
  f(Setting::of_config("norm", shape), &S::norm);
  f(Setting::of_config("positions", shape), &S::positions);
  f(Setting::of_config("activation", shape), &S::activation);
  f(Setting::of_config("qkv_bias", shape), &S::qkv_bias);
  f(Setting::of_config("qk_norm", shape), &S::qk_norm);
  f(Setting::of_config("windows", shape), &S::windows);
  f(Setting::of_config("value_size", shape.also(kBenchAttention)), &S::value_size);
  f(Setting::of_config("sinks", shape.also(kBenchAttention)), &S::sinks);
  f(Setting::of_config("relative_reach", shape), &S::relative_reach);
  f(Setting::of_config("ngrams", shape), &S::ngrams);
  f({"ngram_table", shape, Setting::of_config("ngram_table", shape).help}, &S::ngram_table);
  f({"rope_theta", shape, Setting::of_config("rope_theta", shape).help, 1e-3, 1e18}, &S::rope_theta);
  f(Setting::of_config("context", recipe.also(kChat | kEval)), &S::context);
  f({"dropout", model.on_resume(note).also(kAttend | kBenchAttention),
     "Dropout probability; default: from --preset", 0, 0.999},
    &S::dropout);
  f(parsed("attention", recipe.also(kGenerators | kEval | kAttend | kBenchDecode),
           "Attention backend: fused, unfused, tiled, flash2, flash3 or flash3-fp8; default: fused",
           [](const std::string& name) { parse_backend(name); }),
    &S::attention);

  f(one_of("recompute", recipe.on_resume(allow),
           "Activations to recompute in the backward pass, to save memory; default: none", "none|qkv|block"),
    &S::recompute);
  f(one_of("optimizer", recipe.on_resume(refuse),
           "Optimiser; default: adamw, or muon for modern and speedrun", "adamw|muon"),
    &S::optimizer);
  f({"muon_scale", recipe, "RMS of Muon's updates, as a multiple of the learning rate; default: 0.6"},
    &S::muon_scale);
  f({"muon_by_head", tuning, "Let Muon orthogonalise each head of q, k and v on its own; default: on"},
    &S::muon_by_head);
  f({"table_rate", tuning, "Learning rate of speedrun's tables, as a multiple of an embedding's; default: 2"},
    &S::table_rate);
  f({"head_decay", tuning, "Weight decay of the head, in a run without dropout; default: 0.1"},
    &S::head_decay);
  f({"graph", recipe.on_resume(allow).also(kGenerators),
     "Replay each step as a CUDA graph, to save kernel launches; default: on"},
    &S::graph);
  f({"fp8", recipe, "Use FP8 matmuls in the output head and in wide linear layers; default: off"}, &S::fp8);
  f({"fp8_width", recipe, "Smallest layer width that --fp8 applies to (0 is every layer); default: 1024"},
    &S::fp8_width);
  f({"shard", ranks, "Under mpirun, shard the optimiser's state across ranks (ZeRO-1); default: off"},
    &S::shard);
  f({"ring", ranks.on_resume(forget),
     "Under mpirun, split each sequence over this many ranks (ring attention); default: 1", 1},
    &S::ring);
  f({"tensor", ranks.on_resume(forget),
     "Under mpirun, split each layer's heads and hidden units over this many ranks; default: 1", 1},
    &S::tensor);
  f({"timeout", run,
     "Under mpirun, end the job if a rank waits this many seconds for the others; default: 600", 1},
    &S::timeout);
  f({"pack", data.on_resume(note).also(kEval),
     "Stop attention from crossing between documents in a sequence; default: off"},
    &S::pack);
  f({"steps", recipe.also(kDemo),
     "Number of optimiser steps in the whole run; default: from --preset or --init", 1},
    &S::steps);
  f({"epochs", recipe.on_resume(allow),
     "Train for this many passes over the data, instead of --steps; default with --init: up to 3, or 1 for "
     "DPO and GRPO",
     1e-6, 1e6},
    &S::epochs);
  f({"minutes", recipe.on_resume(allow),
     "Train for this much wall time, instead of --steps (modern and speedrun also pick a depth)", 0.01, 1e5},
    &S::minutes);
  f({"stretches", run.on_resume(forget),
     "Changes of length that a run recorded, to repeat it: STEP OLD_TOTAL pairs"},
    &S::stretches);
  f({"shuffle", data.on_resume(note),
     "Draw sequences without replacement; default: on for modern, speedrun and --epochs"},
    &S::shuffle);
  f({"short_context", recipe,
     "Share of the run that trains on shortened sequences; default: from --preset, 0.5 or 0", 0, 1},
    &S::short_context);
  f({"sampled_softmax", recipe,
     "Share of the run that scores only a sample of the vocabulary; default: from --preset, 0.9 or 0", 0, 1},
    &S::sampled_softmax);
  f({"average", recipe.on_resume(refuse),
     "End this share of the way to the weights' recent average; default: from --preset, 0.6 or 0", 0, 1},
    &S::average);
  f({"batch", recipe.also(kEval | kGenerate | kBenchAttention | kBenchGenerate),
     "Batch size, in sequences; default: from --preset or --init", 1},
    &S::batch);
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
  f({"eval_every", run, "Steps between validation losses (0 is only at the end); default: 250"},
    &S::eval_every);
  f({"checkpoint_every", run, "Steps between checkpoints (0 is only at the end); default: 250"},
    &S::checkpoint_every);
  f({"log_every", run, "Steps between logged metrics; default: 10", 1}, &S::log_every);

  f(one_of("device", machine, "Device to run on; default: auto, which uses the GPU if there is one",
           "auto|cpu|cuda"),
    &S::device);
  f(one_of("dtype", Policy{Policy::machine, note, kAllCommands & ~kExport},
           "Precision of weights and activations; default: bf16 on the GPU, f32 on the CPU",
           "f32|bf16|f16|f64"),
    &S::dtype);
  f({"seed", machine.on_resume(note), "Random seed; default: 0"}, &S::seed);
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
