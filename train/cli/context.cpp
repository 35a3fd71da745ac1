#include <random>

#include "flashtape/core/files/output.h"
#include "flashtape/models/formats/hugging_face_folder.h"
#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"
#include "flashtape/train/run/adapter_file.h"
#include "flashtape/train/run/earlier_run.h"
#include "flashtape/train/run/prepare.h"

namespace ft::cli {

Context::Context(const Arguments& given, const Settings& resolved, Settings::Compute compute)
    : Settings::Compute(compute), args(given), settings(resolved), seed(settings.seed.value_or(0)) {}

std::vector<Backend> Context::backends(const std::vector<Backend>& by_default) const {
  std::vector<Backend> result(args.backends.size());
  std::transform(args.backends.begin(), args.backends.end(), result.begin(), parse_backend);
  return result.empty() ? by_default : result;
}

std::vector<Recompute> Context::recomputes(const std::vector<Recompute>& by_default) const {
  std::vector<Recompute> result(args.recomputes.size());
  std::transform(args.recomputes.begin(), args.recomputes.end(), result.begin(), parse_recompute);
  return result.empty() ? by_default : result;
}

StepSetup Context::step_setup(std::string_view default_preset) const {
  if (args.task != nullptr) {
    StepSetup setup = StepSetup::of(*args.task, device, dtype);
    setup.training = settings.over_recipe(setup.training);
    return setup;
  }
  require(!settings.lora || !settings.chosen_preset(default_preset).is_scaled(), "the recipe of --preset ",
          settings.preset.value_or(""), " does not suit an adapter; leave --preset out");
  if (settings.init) {
    const std::filesystem::path folder = find_with_progress(*settings.init);
    Settings filled = settings;
    detail::inherit_recipe(filled, detail::folder_of_model(folder), /*for_chats=*/false);
    const GptConfig config =
        load_config(folder, {.attention = backend(),
                             .dropout = filled.dropout.value_or(0),
                             .recompute = parse_recompute(settings.recompute.value_or("none")),
                             .context = settings.context.value_or(0),
                             .base = settings.base.value_or("")});
    detail::require_same_shape(settings, config);
    detail::require_same_depth(settings, config);
    StepSetup setup{.model = config,
                    .training = filled.recipe_for(config),
                    .device = device,
                    .dtype = dtype,
                    .init = folder,
                    .base = settings.base.value_or(""),
                    .lora = settings.lora_options()};
    setup.training.context = filled.context.value_or(std::min(config.context, detail::kFineTuningContext));
    return setup;
  }
  return {.model = settings.model(default_preset),
          .training = settings.recipe(default_preset),
          .device = device,
          .dtype = dtype,
          .preset = settings.chosen_preset(default_preset),
          .lora = settings.lora_options()};
}

Corpus Context::corpus() const {
  return detail::open_corpus(settings.data.value_or(std::vector<std::string>()), settings, print_note);
}

std::vector<detail::Path> Context::input_files() const {
  std::vector<detail::Path> files;
  for (const std::string& path :
       {args.config, args.in, args.model, settings.init.value_or(""), settings.tokenizer.value_or("")}) {
    if (path.empty()) continue;
    files.emplace_back(path);
    for (const detail::Path& file : detail::all_model_files(path)) files.push_back(file);
  }
  return files;
}

void Context::check_outputs(const std::vector<Output>& outputs,
                            const std::vector<detail::Path>& more_inputs) const {
  std::vector<detail::Path> paths;
  for (const Output& output : outputs) {
    if (!output.path.empty()) paths.push_back(output.path);
  }
  detail::require_apart(paths, input_files());
  detail::require_apart(paths, more_inputs);
  for (const detail::Path& path : paths) const detail::AtomicFile trial(path);
  for (const auto& [path, kind] : outputs) {
    if (!kind || args.overwrite || !detail::present(path)) continue;
    const std::string start = detail::bytes_at(detail::open_for_reading(path).get(), 0, 1024);
    require(start.empty() || start.find(kind->mark) != std::string::npos, path.string(),
            " is already there, and is not ", kind->name, "; choose another name, or pass --overwrite");
  }
  if (!paths.empty()) outlive_output();
}

void write_unless_taken(const Context& context, const detail::Path& main_file,
                        const std::function<std::string()>& obstacle, const std::function<void()>& write) {
  const bool may_replace =
      detail::Transaction::finish(main_file) || context.args.overwrite;  // the first is a retry
  const auto require_vacant = [&] {
    const std::string found = may_replace ? "" : obstacle();
    require(found.empty(), found, "; choose another --out, or pass --overwrite");
  };
  require_vacant();
  detail::Transaction transaction(main_file);
  transaction.on_commit(require_vacant);
  write();
  transaction.commit();
}

std::string first_present(const std::vector<detail::Path>& files) {
  const auto found = std::ranges::find_if(files, detail::present);
  return found == files.end() ? "" : found->string() + " is already there";
}

SamplingOptions Context::sampling_over(SamplingOptions options) const {
  options.tokens = args.tokens.value_or(options.tokens);
  options.temperature = args.temperature.value_or(options.temperature);
  options.top_k = args.top_k.value_or(options.top_k);
  options.top_p = args.top_p.value_or(options.top_p);
  options.min_p = args.min_p.value_or(options.min_p);
  options.repetition_penalty = args.repetition_penalty.value_or(options.repetition_penalty);
  options.seed = settings.seed ? seed : std::random_device()();
  if (!settings.seed && options.temperature > 0)
    print_note(fmt::format("--seed {} repeats this text", options.seed));
  options.graph = settings.graph.value_or(options.graph);
  note_no_effect(options.temperature == 0 && args.top_k > 1, "--top-k", "at --temperature 0");
  note_no_effect(options.temperature == 0 && args.top_p.value_or(1) < 1, "--top-p", "at --temperature 0");
  note_no_effect(options.temperature == 0 && args.min_p > 0, "--min-p", "at --temperature 0");
  note_no_effect(settings.graph && device == Device::cpu, "--graph or --no-graph", "on the CPU");
  return options;
}

std::filesystem::path find_with_progress(const std::string& model) {
  const auto on_progress = [](const std::string& file, int64_t done, int64_t all) {
    show_progress(fmt::format("{}  {} of {}", file, memory::format_bytes(done), memory::format_bytes(all)));
  };
  std::filesystem::path folder = find_model(model, {print_note, on_progress});
  clear_progress();
  return folder;
}

SavedLanguageModel load_to_use(const Context& context, Device device, DType dtype, bool keep_adapter) {
  const std::filesystem::path folder = find_with_progress(context.args.model);
  note_no_effect(context.settings.base && !detail::holds_adapter(detail::folder_of_model(folder)), "--base",
                 "on a model that is no adapter");
  const std::optional<std::string>& name = context.settings.tokenizer;
  SavedLanguageModel saved = load_language_model(folder, {.device = device,
                                                          .dtype = dtype,
                                                          .attention = context.backend(),
                                                          .with_tokenizer = !name,
                                                          .frozen = true,
                                                          .keep_adapter = keep_adapter,
                                                          .base = context.settings.base.value_or("")});
  if (name)
    print_note(detail::replace_tokenizer(saved, folder,
                                         name == "byte" ? Tokenizer::bytes() : load_tokenizer(*name)));
  return saved;
}

const Tokenizer& tokenizer_of(const Context& context, const SavedLanguageModel& saved) {
  if (!saved.tokenizer)
    fail("the model in ", context.args.model, " has no tokenizer; name one with --tokenizer");
  return *saved.tokenizer;
}

void write_output(const std::string& path, const std::function<std::string()>& contents) {
  if (path.empty()) return;
  detail::write_small_file(path, contents());
  print_note("Wrote " + path);
}

void note_on_generation_config(const SavedLanguageModel& saved) {
  if (const std::string names = saved.companions.unfollowed_settings(); !names.empty())
    print_note("Flashtape does not follow these settings of the model's generation_config.json: " + names);
}

void note_on_fp8(const Settings& settings, Device device) {
  note_no_effect(settings.fp8_width && settings.fp8 != true, "--fp8-width", "without --fp8");
  if (settings.fp8 == true && device == Device::cpu)
    print_note("The CPU only imitates FP8, so --fp8 makes it slower");
}

void note_no_effect(bool is_so, const char* flag, const char* where) {
  if (is_so) print_note(fmt::format("{} has no effect {}", flag, where));
}

}  // namespace ft::cli
