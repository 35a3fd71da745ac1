#include "flashtape/train/run/earlier_run.h"

#include "flashtape/train/run/adapter_file.h"
#include "flashtape/train/run/chats.h"
#include "flashtape/train/run/run_folder.h"

namespace ft::detail {
namespace {

constexpr std::array kOfTheOptimizer{
    "preset", "depth", "optimizer", "learning_rate", "schedule", "final_rate_fraction",
    "beta1",  "beta2", "clip",      "muon_scale"};
// These were chosen for a text, and chats have defaults of their own.
constexpr std::array kOfTheText{"context", "batch", "accumulate", "shuffle", "dropout", "weight_decay"};

Json recipe_among(const Json& settings, bool for_chats) {
  Json recipe = Json::object();
  const auto copy = [&](const char* key) {
    if (settings.contains(key)) recipe[key] = settings[key];
  };
  std::ranges::for_each(kOfTheOptimizer, copy);
  if (!for_chats) std::ranges::for_each(kOfTheText, copy);
  return recipe;
}

// A checkpoint has them itself, and the model in best/ lies beside them.
std::optional<Settings> settings_of_run(const SafetensorsFile& file, const Path& folder) try {
  if (file.metadata().contains(kSettingsKey)) return Settings::from_json(file.metadata().at(kSettingsKey));
  const RunFolder run(folder / "..");
  if (!run.holds(folder) || !run.has_files_of_a_run()) return std::nullopt;
  return Settings::load(run.config_file());
} catch (const Error&) {  // The model is whole without them.
  return std::nullopt;
}

std::string recipe_in(const Path& folder) {
  const std::optional<SafetensorsFile> file = own_file_in(folder);
  if (!file) return CompanionFiles::load(folder).recipe();
  SavedLanguageModel saved{.model = nullptr, .companions = companions_in(*file)};
  add_what_the_run_knows(saved, *file, folder);
  return saved.companions.recipe();
}

}  // namespace

std::string recipe_to_keep(const Settings& resolved) {
  Json recipe = recipe_among(parse_json(resolved.to_json()), resolved.chat_format.has_value());
  if (resolved.preset || !resolved.init) recipe["preset"] = resolved.chosen_preset().name();
  if (!resolved.chosen_preset().is_scaled()) recipe.erase("depth");
  return to_text(recipe);
}

Inheritance inherit_recipe(Settings& settings, const Path& folder, bool for_chats) {
  if (settings.lora) return {};
  const Json given = recipe_among(parse_json(settings.to_json()), for_chats);
  const std::string text = recipe_in(folder);
  if (text.empty() || (settings.optimizer && settings.learning_rate && !settings.preset))
    return {false, to_text(given)};
  return explaining("cannot read the recipe of the model in " + folder.string(), [&]() -> Inheritance {
    Json recipe = parse_json(text);
    const Settings own = Settings::from_json(to_text(recipe_among(recipe, for_chats))),
                   filled = settings.over(own);
    if (filled.preset != own.preset || filled.optimizer != own.optimizer) return {false, to_text(given)};
    settings = filled;
    recipe.update(given);
    return {true, to_text(recipe)};
  });
}

void add_what_the_run_knows(SavedLanguageModel& saved, const SafetensorsFile& file, const Path& folder) {
  const std::optional<Settings> settings = settings_of_run(file, folder);
  if (!settings) return;
  if (!settings->lora && saved.companions.recipe().empty())
    saved.companions.set_recipe(recipe_to_keep(*settings));
  if (settings->chat_format == "plain" && saved.tokenizer)
    saved.companions.set_chat_template(format_for_data("plain", saved).jinja());
}

std::string checksum_of_model(const Path& path) {
  constexpr uint64_t kPlaces = 256, kBytesAtAPlace = 4096;
  std::error_code ignored;
  uint32_t crc = 0;
  for (const Path& name :
       std::filesystem::is_directory(path, ignored) ? weight_and_config_files(path) : std::vector{path}) {
    if (name != path && name.extension() != ".safetensors") continue;
    const File file = open_for_reading(name);
    const uint64_t size = size_of_file(file, name);
    for (uint64_t at = 0; at < size; at += std::max(kBytesAtAPlace, size / kPlaces)) {
      const std::string bytes = bytes_at(file.get(), at, kBytesAtAPlace);
      crc = crc32c(bytes.data(), bytes.size(), crc);
    }
  }
  return join(std::hex, crc);
}

}  // namespace ft::detail
