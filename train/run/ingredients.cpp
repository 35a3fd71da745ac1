#include "flashtape/train/run/ingredients.h"

#include "flashtape/train/data/corpus.h"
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

void require_same_shape(const Settings& given, const GptConfig& config) {
  Settings actual;
  actual.record(config, {});
  for_each_setting([&](const Setting& setting, auto field) {
    if constexpr (!std::is_same_v<decltype(field), decltype(&Settings::data)>) {
      if (setting.kind != Setting::shape || !(given.*field) || !(actual.*field)) return;
      require(given.*field == actual.*field, "the model to start from has ", setting.name, " ",
              std::boolalpha, *(actual.*field), ", which cannot change to ", *(given.*field));
    }
  });
}

// Reads each text once, since it may come from a pipe.
class Source {
 public:
  Source(const std::vector<std::string>& paths, const Settings& settings, const Note& note)
      : corpus_(paths, settings.text()), note_(note) {
    note_(describe_skipped(corpus_.skipped()));
  }

  bool is_tokens() const { return corpus_.is_tokens(); }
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

Tokenizer make_tokenizer(const std::string& name, std::optional<int> vocab,
                         const std::function<std::string(bool)>& text) {
  if (name == "char") return Tokenizer::characters(text(false));
  if (name == "bpe") return Tokenizer::bpe(text(true), vocab.value_or(4096));
  if (name == "byte") return Tokenizer::bytes();
  return load_tokenizer(name);
}

std::string describe_skipped(const std::vector<std::filesystem::path>& files) {
  if (files.empty()) return "";
  return join("Skipped ", files[0].string(), files.size() > 1 ? join(" and ", files.size() - 1, " more") : "",
              ": a folder's binary files, .json files and linked folders are not read");
}

std::string describe_dropped(int64_t bytes) {
  return bytes == 0 ? ""
                    : join("Dropped ", bytes, " bytes of the text, for which the tokenizer has no token");
}

Ingredients prepare(Settings& settings, const LoadOptions& load, std::optional<SavedModel> resumed,
                    const Note& note) {
  Source data(settings.data.value_or(std::vector<std::string>()), settings, note);
  std::optional<Source> val_data;
  if (settings.val_data) val_data.emplace(*settings.val_data, settings, note);

  const bool resuming = resumed.has_value();
  std::optional<SavedModel> start = std::move(resumed);
  if (!start && settings.init) {
    LoadOptions options = load;
    options.with_tokenizer = !settings.tokenizer;
    start = load_model(*settings.init, options);
  }
  if (!start && !data.is_tokens()) settings.tokenizer = settings.tokenizer.value_or("char");
  std::optional<Tokenizer> tokenizer = start ? start->tokenizer : std::nullopt;
  if (settings.tokenizer && !resuming) {
    // A vocabulary of characters must cover the held-out text; merges must not be learned from it.
    const auto text = [&](bool end_of_text) {
      const std::string held_out =
          val_data && settings.tokenizer == "char" ? val_data->text(end_of_text) : "";
      return data.text(end_of_text) + held_out;
    };
    tokenizer =
        make_tokenizer(*settings.tokenizer, start ? start->model.config().vocab : settings.vocab, text);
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
  options.context =
      settings.context.value_or(start ? std::min(config.context, kFineTuningContext) : config.context);
  const Dataset all = data.dataset(tokenizer, config.vocab);
  const auto [training, held_out] =
      val_data ? std::pair(all, val_data->dataset(tokenizer, config.vocab)) : hold_out(all, options.context);
  settings.record(config, options);
  return {
      {start ? start->model : Gpt(config, load.device, load.dtype), tokenizer}, training, held_out, options};
}

}  // namespace ft::detail
