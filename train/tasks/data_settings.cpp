#include "flashtape/train/tasks/data_settings.h"

#include <set>

#include "flashtape/train/data/data_files.h"

namespace ft::detail {
namespace {

std::string name_files(const std::vector<Path>& files) {
  return files[0].string() + (files.size() > 1 ? join(" and ", files.size() - 1, " more") : "");
}

Corpus open_as_first_release(const std::vector<std::string>& paths, const TextOptions& options) {
  std::vector<std::string> files;
  for (const std::string& path : paths) {
    std::error_code ignored;
    const bool is_folder = std::filesystem::is_directory(path, ignored);
    for (const Path& file : is_folder ? list_uncompressed(path, options).data : std::vector<Path>{path})
      files.push_back(file);
  }
  return Corpus(files, options);
}

}  // namespace

Corpus open_corpus(const std::vector<std::string>& paths, const Settings& settings, const Note& note,
                   const Note& progress) {
  TextOptions options = settings.text();
  options.on_note = note;
  options.on_progress = progress;
  Corpus corpus = options.rules == DataRules::first_release ? open_as_first_release(paths, options)
                                                            : Corpus(paths, options);
  if (!corpus.skipped().empty())
    note(join("Skipped ", name_files(corpus.skipped()),
              ": a folder's binary files, .json files, linked folders and packed copies are not read, nor "
              "its tables of unknown fields or of a test split"));
  if (corpus.is_tokens() && (settings.text_field || settings.columns))
    note(join(settings.columns ? "--columns" : "--text-field", " has no effect on token files"));
  if (corpus.is_tokens() && settings.encoding) note("--encoding has no effect on token files");
  if (!corpus.is_tokens() && settings.token_bits) note("--token-bits has no effect on text");
  return corpus;
}

void leave_out_held_out(Corpus& training, const Corpus& held_out, const Note& note) {
  std::set<Path> resolved;
  std::error_code ignored;  // a pipe has no such path
  for (const Path& file : held_out.files()) resolved.insert(std::filesystem::canonical(file, ignored));
  resolved.erase(Path());
  const auto is_held_out = [&](const Path& file) {
    return resolved.contains(std::filesystem::canonical(file, ignored));
  };
  if (const std::vector<Path> files = training.leave_out(is_held_out); !files.empty()) {
    note(join("Left ", name_files(files), " out of the training data, as --val-data holds it out"));
  } else if (is_held_out(training.files()[0])) {
    note("All of the training data is in --val-data too, so the held-out loss will not show overfitting");
  }
}

bool is_built_in_tokenizer(const std::string& name) {
  return name == "char" || name == "byte" || name == "bpe";
}

Tokenizer make_tokenizer(const std::string& name, const std::function<int(int64_t)>& vocab, bool pack,
                         const std::vector<const Corpus*>& texts) {
  if (name == "char" || name == "bpe") {
    require(!texts.empty(), "--tokenizer ", name, " is learned from text; name some with --data");
    TokenizerTrainer trainer;
    for (const Corpus* text : texts) {
      text->keep_pipes();
      text->read(/*end_of_text=*/pack || name == "bpe", [&](std::string_view piece) { trainer.add(piece); });
    }
    return name == "char" ? trainer.characters(pack) : trainer.bpe(vocab(trainer.bytes()));
  }
  if (name == "byte") return Tokenizer::bytes(pack);
  require(std::filesystem::exists(name), "there is no tokenizer ", name,
          ": expected char, byte, bpe, a tokenizer.json or a model's folder");
  return load_tokenizer(name);
}

BatchSource packed_as_asked(const BatchSource& text, const Settings& settings,
                            const std::optional<Tokenizer>& tokenizer) {
  if (settings.pack != true) return text;
  const std::optional<int32_t> start = !tokenizer                 ? std::nullopt
                                       : tokenizer->start_token() ? tokenizer->start_token()
                                                                  : tokenizer->end_of_text();
  if (!start) fail("--pack needs a tokenizer that has the token ", kEndOfText);
  return text.as_documents(*start);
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

}  // namespace ft::detail
