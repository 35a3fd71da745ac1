#include "flashtape/models/formats/adapter_file.h"

#include "flashtape/core/files/json.h"
#include "flashtape/core/files/output.h"
#include "flashtape/core/input/text_reader.h"
#include "flashtape/models/config_json.h"
#include "flashtape/models/formats/hub.h"
#include "flashtape/models/formats/peft.h"
#include "flashtape/models/formats/weights.h"

namespace ft::detail {
namespace {

// Of the weights alone, however they are cut into files.
uint32_t checksum_of_weights(const Path& folder) {
  std::map<std::string, uint32_t> of_each;
  for (const Path& path : safetensors_files(folder)) {
    const SafetensorsFile file(path);
    for (const auto& [name, entry] : file.entries()) {
      if (name.starts_with(kOptimizerPrefix)) continue;
      const Tensor values = file.read(name);
      of_each[name] = crc32c(values.raw(), values.bytes());
    }
  }
  uint32_t checksum = 0;
  for (const auto& [name, own] : of_each) checksum = crc32c(&own, sizeof(own), checksum);
  return checksum;
}

constexpr const char* kPathFile = "path.json";

Path whole_path_of(const Path& folder) {
  return (std::filesystem::absolute(folder) / "").lexically_normal().parent_path();
}

// Where the adapter's run has its base, or "". A run's best/ and previous/ lie one folder deeper.
Path kept_base(const Path& adapter_folder) {
  const Path above = adapter_folder / "..";
  const Path kept = (run_holds(above, adapter_folder) ? above : adapter_folder) / kBaseFolder;
  if (holds_model(kept)) return std::filesystem::canonical(kept);
  if (!present(kept / kPathFile)) return {};
  return explaining("cannot read " + (kept / kPathFile).string(), [&] {
    return Path(path_from_stored(parse_json(read_small_file(kept / kPathFile)).get<std::string>()));
  });
}

// The folder in which the base was comes first, since a name on the hub may have moved on to other weights. A
// relative path counts from the working folder, or else from beside the adapter.
Path locate(const BaseModel& base, const Path& adapter_folder, const std::string& instead, Weights weights) {
  const auto has_base = [&](const Path& place) {
    return holds_model(place) || (weights == Weights::optional && present(place / "config.json"));
  };
  std::string name = instead.empty() ? base.name : instead;
  require(!name.empty(), "the adapter does not name its base model; name that with --base");
  if (instead.empty()) {
    for (const Path& place :
         {kept_base(adapter_folder), base.folder, Path(name), adapter_folder / ".." / name}) {
      if (place.empty() || !has_base(place) || same_file(place, adapter_folder)) continue;
      name = whole_path_of(place);
      break;
    }
  }
  Path folder = explaining("the adapter needs its base model, which --base can name",
                           [&] { return folder_of_model(find_model(name, {}, weights == Weights::needed)); });
  require(!holds_adapter(folder), "the adapter's base model, ", name, ", is itself an adapter");
  require(has_base(folder), "the adapter's base model is not in ", name,
          "; if it has moved, name it with --base");
  return folder;
}

// Format version 2 may have whole paths.
BaseModel stored_base(const Json& adapter) {
  const Json& base = member(adapter, "base");
  return {get<std::string>(base, "name"), get_or<std::string>(base, "folder", ""),
          static_cast<uint32_t>(natural(member(base, "checksum"), UINT32_MAX))};
}

// `context` is the adapter's, which may be longer than the base's.
SavedLanguageModel load_base(const OpenedModel& base, LoadOptions options, int context) {
  options.frozen = options.frozen || options.keep_adapter;
  options.context = std::max(options.context, context);
  return base(options);
}

void apply_adapter(SavedLanguageModel& saved, const LoraAdapter& adapter, const BaseModel& base,
                   bool attaches) {
  attaches ? attach_adapter(*saved.model, adapter) : merge_adapter(*saved.model, adapter);
  if (attaches) saved.adapter = {{adapter.options, adapter.new_tokens}, base};
}

LoraAdapter read_stored_adapter(const ModelFile& file, int vocab) {
  const Json json = parse_json(file.metadata.at(kAdapterKey));
  LoraAdapter adapter{{get<int>(json, "rank"), get<double>(json, "alpha"), json.at("targets")}};
  for (const Json& id : json.at("new_tokens"))
    adapter.new_tokens.push_back(static_cast<int32_t>(natural(id, vocab - 1)));
  for (const auto& [name, entry] : file.tensors.entries()) {
    if (!name.starts_with(kOptimizerPrefix)) adapter.weights[name] = file.tensors.read(name);
  }
  require(!adapter.weights.empty(), "its adapter has no weights");
  return adapter;
}

}  // namespace

bool holds_adapter(const Path& folder) {
  if (!holds_model(folder)) return present(folder / kPeftConfig);
  return present(folder / kModelFile) &&
         SafetensorsFile(folder / kModelFile).metadata().contains(kAdapterKey);
}

BaseModel identify_base(const std::string& name, const Path& folder, Weights weights) {
  const Path whole_path = whole_path_of(folder_of_model(folder));
  return {is_hub_name(name) ? name : hub_name_of(whole_path).value_or(whole_path.filename()), whole_path,
          weights == Weights::needed ? checksum_of_weights(whole_path) : 0};
}

bool keeps_base(const Path& model_folder) { return !kept_base(model_folder).empty(); }

KeptBase::KeptBase(const BaseModel& base) : folder_(base.folder), own_file_(ModelFile::in(folder_)) {}

void KeptBase::write(const Path& run_folder) const {
  const Path kept = run_folder / kBaseFolder;
  if (same_file(kept, folder_)) return;
  Transaction transaction(run_folder / kModelFile);
  remove(run_folder);
  if (own_file_) {
    Metadata metadata = own_file_->metadata;
    for (const char* of_a_run : {kSettingsKey, kProgressKey}) metadata.erase(of_a_run);
    own_file_->tensors.copy_to(kept / kModelFile, metadata,
                               [](const std::string& name) { return !name.starts_with(kOptimizerPrefix); });
  } else {
    write_small_file(kept / kPathFile, to_text(Json(storable_path(folder_))) + "\n");
  }
  transaction.commit();
}

void KeptBase::remove(const Path& run_folder) {
  for (const char* name : {kModelFile, kPathFile}) remove_file(run_folder / kBaseFolder / name);
}

std::string name_for_peft(const BaseModel& base, const Path& export_folder) {
  if (base.name.find('/') != std::string::npos) return base.name;
  for (const Path& start : {std::filesystem::current_path(), whole_path_of(export_folder).parent_path()}) {
    const Path path = base.folder.lexically_relative(start);
    if (start.has_relative_path() && !path.empty() && *path.begin() != "..") return Path(".") / path;
  }
  return "./" + base.name;
}

Path find_base(const Path& adapter_folder, const std::string& instead) {
  if (!holds_model(adapter_folder))
    return locate({peft_base_name(adapter_folder)}, adapter_folder, instead, Weights::needed);
  const SafetensorsFile file(adapter_folder / kModelFile);
  return explaining("cannot load " + (adapter_folder / kModelFile).string(), [&] {
    return locate(stored_base(parse_json(file.metadata().at(kAdapterKey))), adapter_folder, instead,
                  Weights::needed);
  });
}

Safetensors adapter_contents(const LanguageModel& model, const AttachedAdapter& attached) {
  const LoraAdapter adapter = read_adapter(model, attached.adapter);
  const BaseModel& base = attached.base;
  const Json json{{"rank", adapter.options.rank},
                  {"alpha", or_null(adapter.options.alpha)},
                  {"targets", adapter.options.targets},
                  {"new_tokens", adapter.new_tokens},
                  {"base", {{"name", base.name}, {"checksum", base.checksum}}}};
  return {adapter.weights, {{kAdapterKey, to_text(json)}}, /*checksummed=*/true};
}

OpenedModel open_adapter(const ModelFile& file, const LoadOptions& options, Weights weights) {
  const BaseModel stored = stored_base(parse_json(file.metadata.at(kAdapterKey)));
  const Path folder = locate(stored, file.folder, options.base, weights);
  BaseModel base = identify_base(options.base, folder, weights);
  if (!is_hub_name(options.base) && !stored.name.starts_with('/')) base.name = stored.name;
  const auto require_unchanged = [folder, was_named = !options.base.empty()](bool is_so, const char* what) {
    require(
        is_so, "the model in ", folder.string(), was_named ? " is not the base" : " has changed", ": its ",
        what,
        " not what the adapter was trained on. Name a copy of the right model with --base; a run that has "
        "trained on may still have it in previous/ or best/");
  };
  require_unchanged(weights == Weights::optional || base.checksum == stored.checksum, "weights are");
  const std::optional<GptConfig> config =
      file.has(kConfigKey) ? std::optional(config_from_text(file.metadata.at(kConfigKey))) : std::nullopt;
  const OpenedModel opened = open_model(folder, {.with_tokenizer = false, .make = options.make}, weights);

  return [=](const LoadOptions& wanted) {
    const LoraAdapter adapter =
        read_stored_adapter(file, std::max(file.size("vocab"), config ? config->vocab : 0));
    SavedLanguageModel saved = load_base(opened, wanted, config ? config->context : file.size("context"));
    apply_adapter(saved, adapter, base, wanted.keep_adapter);
    const GptConfig* found = config_of(*saved.model);
    require_unchanged(
        wanted.make || (found != nullptr && config && *found == with_options(*config, wanted).resolved()),
        "config is");
    return saved;
  };
}

// The folder may bring a tokenizer and a chat template of its own.
OpenedModel open_peft(const Path& folder, const LoadOptions& options, Weights weights) {
  const std::string failure = "cannot load " + folder.string();
  const std::string name =
      options.base.empty() ? explaining(failure, [&] { return peft_base_name(folder); }) : options.base;
  const Path base_folder = explaining(failure, [&] { return locate({name}, folder, options.base, weights); });
  const PeftNotes notes = read_peft_notes(folder);
  // A relative path may lead to another model than it did.
  const bool checks =
      notes.base_checksum && name.starts_with("./") && options.base.empty() && weights == Weights::needed;
  const BaseModel base =
      identify_base(name, base_folder, options.keep_adapter || checks ? weights : Weights::optional);
  require(!checks || notes.base_checksum == base.checksum, "the model in ", base_folder.string(),
          " is not the one that the adapter in ", folder.string(), " was trained on; name that with --base");
  const OpenedModel opened = open_model(base_folder, options, weights);
  const CompanionFiles own = CompanionFiles::load(folder);
  std::optional<Tokenizer> tokenizer;
  if (options.with_tokenizer && present(folder / "tokenizer.json")) tokenizer = Tokenizer::load(folder);

  return [=](const LoadOptions& wanted) {
    SavedLanguageModel saved = load_base(opened, wanted, notes.context);
    if (tokenizer) saved.tokenizer = tokenizer;
    if (own.chat_template()) saved.companions.texts.erase("chat_template.jinja");
    for (const auto& [file, text] : own.texts) saved.companions.texts[file] = text;
    Gpt layout =
        as_gpt(saved, "a PEFT adapter's base must be a GPT, unlike that in " + base_folder.string()).model;
    if (const std::optional<Gpt> changed = with_whole_tensors(folder, layout, wanted)) {
      require(!wanted.keep_adapter, "the adapter in ", folder.string(),
              " also replaces whole tensors of its base, so it can only be merged. Merge it with `export "
              "--format hf`, and start from that folder");
      saved.model = std::make_shared<Gpt>(layout = *changed);
    }
    apply_adapter(saved, read_peft(folder, layout), base, wanted.keep_adapter);
    return explaining(failure, [&] { return with_model(saved, saved.model); });
  };
}

}  // namespace ft::detail
