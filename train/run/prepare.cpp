#include "flashtape/train/run/prepare.h"

#include <set>

#include "flashtape/core/files/files.h"
#include "flashtape/models/formats/config_json.h"
#include "flashtape/train/data/data_files.h"
#include "flashtape/train/run/settings_table.h"

namespace ft::detail {
namespace {

constexpr int kFineTuningContext = 256;
constexpr int64_t kMostHeldOut = 1 << 20;  // so that the last evaluation of a large corpus ends

// The last tenth is held out.
std::pair<Dataset, Dataset> hold_out(const Dataset& all, int context) {
  const int64_t tenth = all.split(0.1).second.size();
  require(tenth > context, "too little text: it has ", all.size(), " tokens, and a context of ", context,
          " needs ", int64_t{10} * context + 1, " so that the held-out tenth has ", context + 1,
          "; add text, pass --val-data, or lower --context");
  const int64_t middle = all.size() - std::min(tenth, std::max<int64_t>(kMostHeldOut, context + 1));
  return {all.part(0, middle), all.part(middle, all.size())};
}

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
  std::optional<std::string> default_tokenizer() const {
    const std::string beside = tokenizer_path_of(corpus_.files()[0]);
    return !corpus_.is_tokens()              ? "char"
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

}  // namespace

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
  if (!tokenizer || !tokenizer->end_of_text())
    fail("--pack needs a tokenizer that has the token ", kEndOfText);
  return tokenizer->end_of_text();
}

Corpus open_corpus(const std::vector<std::string>& paths, const Settings& settings, const Note& note,
                   DataRules rules) {
  TextOptions options = settings.text();
  options.on_note = note;
  Corpus corpus =
      rules == DataRules::current ? Corpus(paths, options) : open_as_first_release(paths, options);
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

std::string describe_other_tokenizer(const Path& model, const Tokenizer& given) {
  try {
    if (load_tokenizer(model.filename() == "model.safetensors" ? model.parent_path() / "." : model)
            .agrees_with(given))
      return "";
  } catch (const Error&) {
    return "";  // the model has no tokenizer that Flashtape reads, which is what the flag is for
  }
  return join(
      "Warning: --tokenizer is not the tokenizer of ", model.string(),
      ". Its ids stand for other text than the model has learned; leave the flag out to use the model's own");
}

std::string describe_dropped(int64_t bytes) {
  return bytes == 0 ? ""
                    : join("Dropped ", bytes, " bytes of the text, for which the tokenizer has no token");
}

Prepared prepare_text(Settings& settings, const LoadOptions& load, std::optional<SavedModel> resumed,
                      DataRules rules, const Note& note) {
  Source data(open_corpus(settings.data.value_or(std::vector<std::string>()), settings, note, rules), note);
  std::vector<Path> data_files = data.files();
  std::optional<Source> val_data;
  if (settings.val_data) {
    val_data.emplace(open_corpus(*settings.val_data, settings, note, rules), note);
    data_files.insert(data_files.end(), val_data->files().begin(), val_data->files().end());
    if (rules == DataRules::current) data.leave_out(*val_data);
  }

  for (const Path& file : std::vector(data_files)) {
    if (is_token_file(file)) data_files.push_back(tokenizer_path_of(file));
  }

  const bool resuming = resumed.has_value();
  const bool learned = settings.tokenizer == "char" || settings.tokenizer == "bpe";
  std::optional<SavedModel> start = std::move(resumed);
  if (!start && settings.init) {
    LoadOptions options = load;
    options.with_tokenizer = !settings.tokenizer || learned;
    start = load_model(*settings.init, options);
  }
  std::optional<Tokenizer> tokenizer = start ? start->tokenizer : std::nullopt;
  if (!start && !settings.tokenizer) settings.tokenizer = data.default_tokenizer();
  if (tokenizer && learned) {  // a new one would give the ids other meanings
    if (!resuming) note("The model keeps its own tokenizer");
  } else if (settings.tokenizer && !resuming) {
    // A vocabulary of characters must cover the held-out text; merges must not be learned from it.
    const auto text = [&](bool end_of_text) {
      const std::string held_out =
          val_data && settings.tokenizer == "char" ? val_data->text(end_of_text) : "";
      return data.text(end_of_text) + held_out;
    };
    tokenizer = make_tokenizer(*settings.tokenizer, start ? start->model.config().vocab : settings.vocab,
                               settings.pack == true, text);
    if (settings.init) note(describe_other_tokenizer(*settings.init, *tokenizer));
  }

  if (start && settings.tokenizer == "bpe" && settings.vocab > start->model.config().vocab) {
    note(join("The model's vocabulary stays at ",
              start->model.config().vocab));  // a BPE may have fallen short
    settings.vocab.reset();
  }
  if (start) require_same_shape(settings, start->model.config());
  GptConfig config = start ? start->model.config() : settings.model();
  if (tokenizer && !start) config.vocab = settings.vocab.value_or(tokenizer->size());
  if (tokenizer) {
    require(tokenizer->size() <= config.vocab, "the tokenizer has ", tokenizer->size(),
            " tokens, but the model only ", config.vocab);
    if (!start && settings.tokenizer == "bpe" && tokenizer->size() < settings.vocab.value_or(4096))
      note(join("The text has pairs for only ", config.vocab = tokenizer->size(), " tokens")),
          settings.vocab.reset();
  }

  TrainOptions options = settings.recipe();
  options.document_start = document_start(settings, tokenizer);
  options.context =
      settings.context.value_or(start ? std::min(config.context, kFineTuningContext) : config.context);
  const Dataset all = data.dataset(tokenizer, config.vocab);
  const auto [training, held_out] =
      val_data ? std::pair(all, val_data->dataset(tokenizer, config.vocab)) : hold_out(all, options.context);
  if (options.warmup_steps > options.steps && !settings.warmup)
    note(join("The run ends within its warm-up of ", options.warmup_steps, " steps; --warmup shortens that"));
  // What follows from other settings stays unset, so that the resolved config can be used with those changed.
  const Settings given = settings;
  settings.record(config, options);
  settings.hidden = given.hidden;
  settings.kv_heads = given.kv_heads;
  if (tokenizer) settings.vocab = given.vocab;
  const Prepared::Text text{
      {start ? start->model : Gpt(config, load.device, load.dtype), tokenizer}, training, held_out};
  const Json fingerprint{training.fingerprint(), held_out.fingerprint()};
  return {
      std::make_shared<Gpt>(text.saved.model), training, held_out, options, fingerprint, text, data_files};
}

}  // namespace ft::detail
