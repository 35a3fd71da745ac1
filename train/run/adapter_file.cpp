#include "flashtape/train/run/adapter_file.h"

#include "flashtape/core/files/json.h"
#include "flashtape/core/files/output.h"
#include "flashtape/models/formats/hub.h"
#include "flashtape/models/formats/peft.h"
#include "flashtape/models/formats/weights.h"
#include "flashtape/train/run/run_folder.h"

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
  const Path kept = (RunFolder(above).holds(adapter_folder) ? above : adapter_folder) / kBaseFolder;
  if (holds_model(kept)) return std::filesystem::canonical(kept);
  if (!present(kept / kPathFile)) return {};
  return explaining("cannot read " + (kept / kPathFile).string(), [&] {
    return Path(path_from_stored(parse_json(read_small_file(kept / kPathFile)).get<std::string>()));
  });
}

// The folder in which the base was comes first, since a name on the hub may have moved on to other weights. A
// relative path counts from the working folder, or else from beside the adapter.
Path locate(const BaseModel& base, const Path& adapter_folder, const std::string& instead) {
  std::string name = instead.empty() ? base.name : instead;
  require(!name.empty(), "the adapter does not name its base model; name that with --base");
  if (instead.empty()) {
    for (const Path& place :
         {kept_base(adapter_folder), base.folder, Path(name), adapter_folder / ".." / name}) {
      if (place.empty() || !holds_model(place) || same_file(place, adapter_folder)) continue;
      name = whole_path_of(place);
      break;
    }
  }
  Path folder = explaining("the adapter needs its base model, which --base can name",
                           [&] { return folder_of_model(find_model(name)); });
  require(!holds_adapter(folder), "the adapter's base model, ", name, ", is itself an adapter");
  require(holds_model(folder), "the adapter's base model is not in ", name,
          "; if it has moved, name it with --base");
  return folder;
}

// Format version 2 may have whole paths.
BaseModel stored_base(const Json& adapter) {
  const Json& base = member(adapter, "base");
  return {get<std::string>(base, "name"), get_or<std::string>(base, "folder", ""),
          static_cast<uint32_t>(natural(member(base, "checksum"), UINT32_MAX))};
}

SavedLanguageModel load_base(const Path& folder, LoadOptions options) {
  options.frozen = options.frozen || options.keep_adapter;
  SavedLanguageModel base = load_language_model(folder, options);
  require(base.is_gpt(), "an adapter's base model must be a GPT, unlike that in ", folder.string());
  return base;
}

SavedLanguageModel adapted(SavedLanguageModel saved, const LoraAdapter& adapter, const BaseModel& base,
                           bool attaches) {
  Gpt model = as_gpt(saved).model;
  attaches ? attach_adapter(model, adapter) : merge_adapter(model, adapter);
  saved.model = std::make_shared<Gpt>(model);
  if (attaches) saved.adapter = {{adapter.options, adapter.new_tokens}, base};
  return saved;
}

}  // namespace

bool holds_adapter(const Path& folder) {
  if (!holds_model(folder)) return present(folder / kPeftConfig);
  return present(folder / kModelFile) &&
         SafetensorsFile(folder / kModelFile).metadata().contains(kAdapterKey);
}

BaseModel identify_base(const std::string& name, const Path& folder) {
  const Path whole_path = whole_path_of(folder_of_model(folder));
  return {is_hub_name(name) ? name : hub_name_of(whole_path).value_or(whole_path.filename()), whole_path,
          checksum_of_weights(whole_path)};
}

KeptBase::KeptBase(const BaseModel& base) : folder_(base.folder), own_file_(own_file_in(folder_)) {}

void KeptBase::write(const Path& run_folder) const {
  const Path kept = run_folder / kBaseFolder;
  if (same_file(kept, folder_)) return;
  Transaction transaction(run_folder / kModelFile);
  remove(run_folder);
  if (own_file_) {
    Safetensors weights{.tensors = {}, .metadata = own_file_->metadata(), .checksummed = true};
    for (const char* of_a_run : {kSettingsKey, kProgressKey}) weights.metadata.erase(of_a_run);
    for (const auto& [name, entry] : own_file_->entries()) {
      if (!name.starts_with(kOptimizerPrefix)) weights.tensors[name] = own_file_->read(name);
    }
    write_safetensors(kept / kModelFile, weights);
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
  if (!holds_model(adapter_folder)) return locate({peft_base_name(adapter_folder)}, adapter_folder, instead);
  const SafetensorsFile file(adapter_folder / kModelFile);
  return explaining("cannot load " + (adapter_folder / kModelFile).string(), [&] {
    return locate(stored_base(parse_json(file.metadata().at(kAdapterKey))), adapter_folder, instead);
  });
}

Safetensors adapter_contents(const Gpt& model, const AttachedAdapter& attached) {
  const LoraAdapter adapter = read_adapter(model, attached.adapter);
  const BaseModel& base = attached.base;
  const Json json{{"rank", adapter.options.rank},
                  {"alpha", or_null(adapter.options.alpha)},
                  {"targets", adapter.options.targets},
                  {"new_tokens", adapter.new_tokens},
                  {"base", {{"name", base.name}, {"checksum", base.checksum}}}};
  return {adapter.weights, {{kAdapterKey, to_text(json)}}, /*checksummed=*/true};
}

SavedLanguageModel restore_adapted(const SafetensorsFile& file, const Path& own_folder,
                                   const GptConfig& config, const LoadOptions& options) {
  const Json json = parse_json(file.metadata().at(kAdapterKey));
  LoraAdapter adapter{{get<int>(json, "rank"), get<double>(json, "alpha"), json.at("targets")}};
  for (const Json& id : json.at("new_tokens"))
    adapter.new_tokens.push_back(static_cast<int32_t>(natural(id, config.vocab - 1)));
  for (const auto& [name, entry] : file.entries()) {
    if (!name.starts_with(kOptimizerPrefix)) adapter.weights[name] = file.read(name);
  }
  require(!adapter.weights.empty(), "its adapter has no weights");

  const BaseModel stored = stored_base(json);
  const Path folder = locate(stored, own_folder, options.base);
  BaseModel base = identify_base(options.base, folder);
  if (!is_hub_name(options.base) && !stored.name.starts_with('/')) base.name = stored.name;
  const auto require_unchanged = [&](bool is_so, const char* what) {
    require(
        is_so, "the model in ", folder.string(), options.base.empty() ? " has changed" : " is not the base",
        ": its ", what,
        " not what the adapter was trained on. Name a copy of the right model with --base; a run that has "
        "trained on may still have it in previous/ or best/");
  };
  require_unchanged(base.checksum == stored.checksum, "weights are");
  LoadOptions of_base = options;
  of_base.with_tokenizer = false;
  of_base.context = config.context;
  SavedLanguageModel saved = adapted(load_base(folder, of_base), adapter, base, options.keep_adapter);
  require_unchanged(saved.config() == config.resolved(), "config is");
  return {.model = saved.model, .adapter = saved.adapter};
}

// The folder may bring a tokenizer and a chat template of its own.
SavedLanguageModel load_peft(const Path& folder, const LoadOptions& options) {
  const Path base_folder =
      explaining("cannot load " + folder.string(), [&] { return find_base(folder, options.base); });
  const PeftNotes notes = read_peft_notes(folder);
  LoadOptions of_base = options;
  of_base.context = std::max(options.context, notes.context);
  SavedLanguageModel saved = load_base(base_folder, of_base);
  if (options.with_tokenizer && present(folder / "tokenizer.json")) saved.tokenizer = Tokenizer::load(folder);
  const CompanionFiles own = CompanionFiles::load(folder);
  if (own.chat_template()) saved.companions.texts.erase("chat_template.jinja");
  for (const auto& [name, text] : own.texts) saved.companions.texts[name] = text;

  const LoraAdapter adapter = read_peft(folder, saved.config());
  const std::string name = options.base.empty() ? peft_base_name(folder) : options.base;
  // A relative path may lead to another model than it did.
  const bool checks = notes.base_checksum && name.starts_with("./") && options.base.empty();
  const BaseModel base = options.keep_adapter || checks ? identify_base(name, base_folder) : BaseModel();
  require(!checks || notes.base_checksum == base.checksum, "the model in ", base_folder.string(),
          " is not the one that the adapter in ", folder.string(), " was trained on; name that with --base");
  return adapted(saved, adapter, base, options.keep_adapter);
}

}  // namespace ft::detail
