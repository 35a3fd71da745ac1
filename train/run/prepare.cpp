#include "flashtape/train/run/prepare.h"

#include <bit>
#include <cmath>
#include <set>

#include "flashtape/core/files/files.h"
#include "flashtape/models/formats/config_json.h"
#include "flashtape/models/formats/hub.h"
#include "flashtape/train/data/data_files.h"
#include "flashtape/train/data/held_out.h"
#include "flashtape/train/run/chats.h"
#include "flashtape/train/run/earlier_run.h"
#include "flashtape/train/run/run_length.h"
#include "flashtape/train/run/settings_table.h"

namespace ft::detail {
namespace {

constexpr int64_t kMostHeldOut = 1 << 20;  // so that the last evaluation of a large corpus ends
constexpr int kShortestContext = 16;       // that fine-tuning on a short text chooses

void require_enough_held_out(int64_t all, int64_t held_out, int context) {
  const int64_t for_one_file = int64_t{10} * context + 1;
  require(held_out > context, "too little text: it has ", all, " tokens, and a context of ", context,
          " needs ", all < for_one_file ? for_one_file : all + 10 * (context + 1 - held_out),
          " so that the held-out tenth has ", context + 1, "; add text, pass --val-data, or lower --context");
}

std::string name_files(const std::vector<Path>& files) {
  return files[0].string() + (files.size() > 1 ? join(" and ", files.size() - 1, " more") : "");
}

Corpus open_as_first_release(const std::vector<std::string>& paths, TextOptions options) {
  std::vector<std::string> files;
  for (const std::string& path : paths) {
    std::error_code ignored;
    const bool is_folder = std::filesystem::is_directory(path, ignored);
    for (const Path& file : is_folder ? list_uncompressed(path, options).data : std::vector<Path>{path})
      files.push_back(file);
  }
  options.json_by_content = false;
  return Corpus(files, options);
}

// Reads each text once, since it may come from a pipe.
class Source {
 public:
  Source(Corpus corpus, const Note& note) : corpus_(std::move(corpus)), note_(note) {}

  const Corpus& corpus() const { return corpus_; }
  const std::vector<Path>& files() const { return corpus_.files(); }

  // Keeps held-out files out of the training data, if that has any others.
  void leave_out(const Source& held_out) {
    std::set<Path> resolved;
    std::error_code ignored;  // a pipe has no such path
    for (const Path& file : held_out.files()) resolved.insert(std::filesystem::canonical(file, ignored));
    resolved.erase(Path());
    const auto is_held_out = [&](const Path& file) {
      return resolved.contains(std::filesystem::canonical(file, ignored));
    };
    if (const std::vector<Path> files = corpus_.leave_out(is_held_out); !files.empty()) {
      note_(join("Left ", name_files(files), " out of the training data, as --val-data holds it out"));
    } else if (is_held_out(corpus_.files()[0])) {
      note_("All of the training data is in --val-data too, so the held-out loss will not show overfitting");
    }
  }

  // For data that comes with no --tokenizer.
  std::optional<std::string> default_tokenizer(const char* for_text) const {
    const std::string beside = tokenizer_path_of(corpus_.files()[0]);
    return !corpus_.is_tokens()              ? for_text
           : std::filesystem::exists(beside) ? std::optional(beside)
                                             : std::nullopt;
  }
  const std::string& text(bool end_of_text) { return text_.emplace(corpus_.text(end_of_text)); }

  Dataset dataset(const std::optional<Tokenizer>& tokenizer, int vocab) {
    int64_t dropped = 0;
    Dataset result = text_ && tokenizer ? Dataset(tokenizer->encode(*text_, &dropped))
                                        : corpus_.dataset(tokenizer, vocab, &dropped);
    text_.reset();
    note_(describe_dropped(dropped));
    return result;
  }

 private:
  Corpus corpus_;
  const Note& note_;
  std::optional<std::string> text_;
};

bool is_learned(const std::optional<std::string>& tokenizer) {
  return tokenizer == "char" || tokenizer == "bpe";
}

// A larger vocabulary shortens the text, but each of its tokens is then seen less often, and the head costs
// more.
int vocab_that_suits(size_t text_bytes) {
  const auto size = static_cast<uint32_t>(std::min(2 * std::sqrt(static_cast<double>(text_bytes)), 16384.0));
  return std::max(512, static_cast<int>(std::bit_floor(size)));
}

// For a run that is not resumed. `start` is the model of `init`, if there is one.
std::optional<Tokenizer> choose_tokenizer(Settings& settings, std::optional<SavedLanguageModel>& start,
                                          Source& data, std::optional<Source>& val_data, const Note& note) {
  const bool is_scaled = settings.chosen_preset().is_scaled();
  if (!start && !settings.tokenizer) settings.tokenizer = data.default_tokenizer(is_scaled ? "bpe" : "char");
  if (start && start->tokenizer && is_learned(settings.tokenizer)) {
    note("The model keeps its own tokenizer");  // A new one would give the ids other meanings.
    return start->tokenizer;
  }
  if (!settings.tokenizer) return start ? start->tokenizer : std::nullopt;
  if (!start && is_scaled && settings.tokenizer == "bpe" && !settings.vocab) {
    const std::string& text = data.text(true);
    return Tokenizer::bpe(text, vocab_that_suits(text.size()));
  }
  // A vocabulary of characters must cover the held-out text; merges must not be learned from it.
  const auto text = [&](bool end_of_text) {
    const std::string held_out = val_data && settings.tokenizer == "char" ? val_data->text(end_of_text) : "";
    return data.text(end_of_text) + held_out;
  };
  Tokenizer tokenizer = make_tokenizer(*settings.tokenizer, start ? start->config().vocab : settings.vocab,
                                       settings.pack == true, text);
  if (start && settings.init) note(replace_tokenizer(*start, find_model(*settings.init), tokenizer));
  if (!start && settings.tokenizer == "bpe" && tokenizer.size() < settings.vocab.value_or(4096)) {
    note(join("The text has pairs for only ", tokenizer.size(), " tokens"));
    settings.vocab.reset();
  }
  return tokenizer;
}

// This also refuses settings that no model has, before the data is encoded.
int choose_vocab(Settings& settings, const std::optional<SavedLanguageModel>& start,
                 const std::optional<Tokenizer>& tokenizer, const Note& note) {
  if (start && settings.tokenizer == "bpe" && settings.vocab > start->config().vocab) {
    note(join("The model's vocabulary stays at ", start->config().vocab));  // a BPE may have fallen short
    settings.vocab.reset();
  }
  if (start) require_same_shape(settings, start->config());
  int vocab = (start ? start->config() : settings.model()).vocab;
  if (!tokenizer) return vocab;
  if (!start) vocab = settings.vocab.value_or(tokenizer->size());
  require(tokenizer->fits(vocab), "the tokenizer has ", tokenizer->size(), " tokens, but the model only ",
          vocab);
  return vocab;
}

}  // namespace

void require_same_shape(const Settings& given, GptConfig config) {
  config.norm = config.norm_kind();
  config.positions = config.position_kind();
  config.activation = config.activation_kind();
  config.qkv_bias = config.qkv_bias.value_or(config.bias);
  if (config.windows.empty()) config.windows = {0};
  const Json actual = config_to_json(config);
  for_each_setting([&](const Setting& setting, auto field) {
    if (setting.kind != Setting::shape || !(given.*field) || !actual.contains(setting.name)) return;
    const auto shown = [](const Json& value) {
      return value.is_string() ? value.get<std::string>() : to_text(value);
    };
    const Json asked = *(given.*field);
    require(asked == actual[setting.name], "the model to start from has ", setting.name, " ",
            shown(actual[setting.name]), ", which cannot change to ", shown(asked));
  });
}

bool is_built_in_tokenizer(const std::string& name) {
  return name == "char" || name == "byte" || name == "bpe";
}

Tokenizer make_tokenizer(const std::string& name, std::optional<int> vocab, bool pack,
                         const std::function<std::string(bool)>& text) {
  if (name == "char") return Tokenizer::characters(text(pack), pack);
  if (name == "bpe") return Tokenizer::bpe(text(true), vocab.value_or(4096));
  if (name == "byte") return Tokenizer::bytes(pack);
  require(std::filesystem::exists(name), "there is no tokenizer ", name,
          ": expected char, byte, bpe, a tokenizer.json or a model's folder");
  return load_tokenizer(name);
}

std::optional<int32_t> document_start(const Settings& settings, const std::optional<Tokenizer>& tokenizer) {
  if (settings.pack != true) return std::nullopt;
  if (tokenizer && tokenizer->start_token()) return tokenizer->start_token();
  if (!tokenizer || !tokenizer->end_of_text())
    fail("--pack needs a tokenizer that has the token ", kEndOfText);
  return tokenizer->end_of_text();
}

Corpus open_corpus(const std::vector<std::string>& paths, const Settings& settings, const Note& note,
                   DataRules rules) {
  TextOptions options = settings.text();
  options.on_note = note;
  options.allows_empty_paths = rules < DataRules::current;
  Corpus corpus =
      rules == DataRules::first_release ? open_as_first_release(paths, options) : Corpus(paths, options);
  if (!corpus.skipped().empty())
    note(join("Skipped ", name_files(corpus.skipped()),
              ": a folder's binary files, .json files, linked folders and packed copies are not read"));
  if (corpus.is_tokens() && settings.text_field) note("--text-field has no effect on token files");
  if (corpus.is_tokens() && settings.encoding) note("--encoding has no effect on token files");
  if (!corpus.is_tokens() && settings.token_bits) note("--token-bits has no effect on text");
  return corpus;
}

std::string describe_device_choice(const Settings& settings) {
  return settings.device == "cpu" || settings.dtype == "f64" ? "" : gpu_note();
}

std::string replace_tokenizer(SavedLanguageModel& saved, const Path& model, const Tokenizer& given) {
  saved.tokenizer = given;
  try {
    if (load_tokenizer(model.filename() == "model.safetensors" ? model.parent_path() / "." : model)
            .agrees_with(given))
      return "";
  } catch (const Error&) {
    return "";  // the model has no tokenizer that Flashtape reads, which is what the flag is for
  }
  saved.companions = {};  // Their token ids would be wrong.
  return join(
      "Warning: --tokenizer is not the tokenizer of ", model.string(),
      ". Its ids stand for other text than the model has learned; leave the flag out to use the model's own");
}

std::string describe_dropped(int64_t bytes) {
  return bytes == 0 ? ""
                    : join("Dropped ", bytes, " bytes of the text, for which the tokenizer has no token");
}

// The resolved config can then be used with those others changed.
void record_resolved(Settings& settings, const GptConfig& config, const TrainOptions& options,
                     bool has_tokenizer) {
  const Settings given = settings;
  settings.record(config, options);
  settings.hidden = given.hidden;
  settings.kv_heads = given.kv_heads;
  if (has_tokenizer) settings.vocab = given.vocab;
}

Prepared prepare_language_model(
    Settings& settings, const LoadOptions& load, std::optional<SavedLanguageModel> resumed, DataRules rules,
    TimeBudget* budget, const std::function<void(const GptConfig&, const TrainOptions&)>& before_new_model,
    const Note& note) {
  Source data(open_corpus(settings.data.value_or(std::vector<std::string>()), settings, note, rules), note);
  std::vector<Path> data_files = data.files();
  std::optional<Source> val_data;
  if (settings.val_data) {
    val_data.emplace(open_corpus(*settings.val_data, settings, note, rules), note);
    data_files.insert(data_files.end(), val_data->files().begin(), val_data->files().end());
    if (rules != DataRules::first_release) data.leave_out(*val_data);
  }

  for (const Path& file : std::vector(data_files)) {
    if (is_token_file(file)) data_files.push_back(tokenizer_path_of(file));
  }

  const bool resuming = resumed.has_value(), context_was_given = settings.context.has_value(),
             batch_was_given = settings.batch || settings.accumulate;
  const bool has_chats =
      resuming ? settings.chat_format.has_value() : is_chat_data(data.corpus(), settings, note);
  require(settings.init || !settings.lora_options(), "--lora adapts a trained model; name one with --init");
  require(settings.init || !has_chats,
          "the data is chats, which fine-tune a trained model; name one with --init. To "
          "train on one field of each row as text, name it with --text-field");
  std::optional<SavedLanguageModel> start = std::move(resumed);
  if (!start && settings.init) {
    LoadOptions options = load;
    options.with_tokenizer = !settings.tokenizer || is_learned(settings.tokenizer);
    start = load_to_train(settings, options, has_chats, note);
  }
  const bool is_scaled = settings.chosen_preset().is_scaled();
  const std::optional<Tokenizer> tokenizer =
      resuming ? start->tokenizer : choose_tokenizer(settings, start, data, val_data, note);
  const int vocab = choose_vocab(settings, start, tokenizer, note);
  if (start && has_chats) {
    Prepared parts = prepare_chats(settings, *start, resuming, data.corpus(),
                                   val_data ? &val_data->corpus() : nullptr, rules, note);
    parts.data_files = data_files;
    return parts;
  }
  if (start) adapt_as_asked(*start, settings);
  const std::optional<int32_t> start_of_document = document_start(settings, tokenizer);
  const Dataset all = data.dataset(tokenizer, vocab);

  if (!start && is_scaled) fit_preset_to_text(settings, vocab, all.size(), budget);
  if (start && is_scaled && !settings.depth)
    settings.depth = std::min(start->config().layers, Preset::kLargestDepth);
  if (!resuming && (is_scaled || settings.epochs)) settings.shuffle = settings.shuffle.value_or(true);
  GptConfig config = start ? start->config() : settings.model();
  config.vocab = vocab;
  int context = settings.context.value_or(start && !is_scaled ? std::min(config.context, kFineTuningContext)
                                                              : config.context);
  const auto [training, held_out] =
      val_data ? std::pair(all, val_data->dataset(tokenizer, vocab))
               : hold_out(all,
                          rules == DataRules::current ? file_ends(data.corpus(), all, tokenizer)
                                                      : std::vector{all.size()},
                          std::max<int64_t>(kMostHeldOut, context + 1));
  if (start && !context_was_given) {
    while (context / 2 >= kShortestContext && context >= std::min(training.size(), held_out.size()))
      context /= 2;
    settings.context = context;
  }
  if (!val_data) require_enough_held_out(all.size(), held_out.size(), context);
  TrainOptions options = settings.recipe_for(config);
  if (start && !batch_was_given) {
    const int64_t most_rows = std::max<int64_t>(1, training.size() / context / kFewestStepsOfAnEpoch);
    options.batch = static_cast<int>(std::min<int64_t>(options.batch, most_rows));
    options.accumulate = static_cast<int>(std::min<int64_t>(options.accumulate, most_rows / options.batch));
    settings.batch = options.batch;
    settings.accumulate = options.accumulate;
  }
  options.document_start = start_of_document;
  options.context = context;
  if (tokenizer) options.token_bytes = tokenizer->byte_counts();

  record_resolved(settings, config, options, tokenizer.has_value());
  if (!start) before_new_model(config, options);
  const std::shared_ptr<const LanguageModel> model =
      start ? start->model : settings.chosen_preset().make_model(config, load.device, load.dtype);
  Prepared::Text text{start.value_or(SavedLanguageModel{model}), std::nullopt};
  text.saved.tokenizer = tokenizer;
  if (!start) text.saved.companions.set_recipe(recipe_to_keep(settings));
  if (text.saved.is_gpt()) text.gpt = as_gpt(text.saved);
  return {.model = model,
          .training = settings.shuffle == true ? BatchSource::shuffled(training) : training,
          .held_out = held_out,
          .options = options,
          .fingerprint = {training.fingerprint(), held_out.fingerprint()},
          .text = text,
          .data_files = data_files};
}

}  // namespace ft::detail
