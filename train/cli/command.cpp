#include "flashtape/train/cli/command.h"

#include <csignal>
#include <random>

#include "flashtape/core/files/output.h"
#include "flashtape/models/formats/adapter_file.h"

namespace ft::cli {
namespace {

using detail::Policy;
using detail::Setting;

constexpr const char *kRareGroup = "More options", *kCommonGroup = "Options of every command";

// The settings of a step are so many that each topic has a heading.
const char* group_of(const Setting& setting, int takes) {
  constexpr std::array kOfTopics{
      "More about the data",    "Preferences and rewards", "More about the model to start from",
      "More about a new model", "More about the recipe",   "Several ranks",
      "More about the run"};
  if (setting.policy.topic == Policy::machine) return kCommonGroup;
  return takes == detail::kSteps ? kOfTopics.at(setting.policy.topic) : kRareGroup;
}

template <class T>
CLI::Option* add_setting(CLI::App& app, const Setting& setting, std::optional<T>& value) {
  std::string name = setting.name;
  std::replace(name.begin(), name.end(), '_', '-');
  const auto set = [&value, setting, name](const T& given) {
    try {
      setting.check(value.emplace(given));
    } catch (const Error& error) {
      throw CLI::ValidationError("--" + name, error.what());
    }
  };
  if constexpr (std::is_same_v<T, bool>) {
    return app.add_flag_function(
        "--" + name + ",!--no-" + name, [set](int64_t n) { set(n > 0); }, setting.help);
  } else {
    return app.add_option_function<T>("--" + name + (name == "learning-rate" ? ",--lr" : ""), set,
                                      setting.help);
  }
}

volatile std::sig_atomic_t signal_to_stop = 0;

// SIGTERM may come any number of times.
void ask_to_stop(int signal) {
  signal_to_stop = signal;
  std::signal(SIGINT, SIG_DFL);
}

}  // namespace

void stop_on_signals() {
  std::signal(SIGINT, ask_to_stop);
  std::signal(SIGTERM, ask_to_stop);
  if (std::signal(SIGHUP, ask_to_stop) == SIG_IGN) std::signal(SIGHUP, SIG_IGN);  // as under nohup
}

int stop_signal() { return signal_to_stop; }

Command::Command(CLI::App& parent, const Task& own, const char* name, const char* help, int takes)
    : app(*parent.add_subcommand(name, help)), task(own) {
  Settings by_recipe;  // A task's recipe gives other defaults than the help has.
  if (has_own_model()) by_recipe.record(task.recipe);
  detail::for_each_setting([&](const Setting& setting, auto field) {
    if ((setting.policy.commands & takes) == 0 || !setting.applies_to(task)) return;
    CLI::Option* option = add_setting(app, setting, flags.*field)->group(group_of(setting, takes));
    if (!setting.choices.empty()) option->type_name(std::string(setting.choices));
    const std::string_view text = setting.help;
    if (by_recipe.*field)
      option->description(detail::join(text.substr(0, text.find("; default")),
                                       "; default: ", detail::to_text(Json(*(by_recipe.*field)))));
  });
  if (takes != 0) app.add_flag("--json", json, "Print results as JSON Lines on stdout")->group(kCommonGroup);
  if (takes == detail::kSteps)
    app.add_option("--config", config, "Read settings from this JSON file; flags override it");
}

void Command::apply_settings() {
  const Settings::Compute compute = settings.apply();
  device = compute.device;
  dtype = compute.dtype;
  if (!joins_ranks()) print_note(settings.device_note());  // A run says that itself, on one rank.
}

CLI::Option* Command::set_help(const char* flag, const char* help) {
  CLI::Option* option = app.get_option_no_throw(flag);  // A task's program lacks some flags.
  return option != nullptr ? option->description(help) : nullptr;
}

void Command::add_overwrite() {
  app.add_flag("--overwrite", overwrite, "Let an output replace a file of another kind");
}

void Command::add_backends(const std::string& names, std::vector<std::string>& into,
                           const std::string& by_default) {
  app.add_option(names, into,
                 "Attention backends: fused unfused tiled flash2 flash3 flash3-fp8; default: " + by_default)
      ->check(parsed_by(parse_backend, ""));
}

void Command::describe_use(std::initializer_list<const char*> everyday,
                           std::initializer_list<const char*> examples) {
  const std::string first_group = app.get_help_ptr()->get_group();
  for (CLI::Option* option : app.get_options()) {
    const bool is_everyday =
        std::ranges::any_of(everyday, [&](const char* flag) { return option->check_name(flag); });
    if (is_everyday || option->get_required() || option == app.get_help_ptr()) {
      option->group(first_group);
    } else if (option->get_group() == first_group) {
      option->group(kRareGroup);
    }
  }
  std::string footer = examples.size() == 1 ? "Example:" : "Examples:";
  for (const char* example : examples) footer += detail::join("\n  flashtape ", example);
  if (!has_own_model()) app.footer(footer);  // Its program has other flags.
}

Corpus Command::corpus() const {
  return detail::open_corpus(settings.data.value_or(std::vector<std::string>()), settings, print_note,
                             show_reading);
}

std::vector<detail::Path> Command::input_files() const {
  std::vector<detail::Path> files;
  for (const std::string& path :
       {config, input, settings.init.value_or(""), settings.tokenizer.value_or("")}) {
    if (path.empty()) continue;
    files.emplace_back(path);
    for (const detail::Path& file : detail::all_model_files(path)) files.push_back(file);
  }
  return files;
}

void Command::check_outputs(const std::vector<Output>& outputs,
                            const std::vector<detail::Path>& more_inputs) const {
  std::vector<detail::Path> paths;
  for (const Output& output : outputs) {
    if (!output.path.empty()) paths.push_back(output.path);
  }
  detail::require_apart(paths, input_files());
  detail::require_apart(paths, more_inputs);
  for (const detail::Path& path : paths) const detail::AtomicFile trial(path);
  for (const auto& [path, kind] : outputs) {
    if (!kind || overwrite || !detail::present(path)) continue;
    const std::string start = detail::bytes_at(detail::open_for_reading(path).get(), 0, 1024);
    require(start.empty() || start.find(kind->mark) != std::string::npos, path.string(),
            " is already there, and is not ", kind->name, "; choose another name, or pass --overwrite");
  }
  if (!paths.empty()) outlive_output();
}

void Command::write_unless_taken(const detail::Path& main_file, const std::function<std::string()>& obstacle,
                                 const std::function<void()>& write) const {
  const bool may_replace = detail::Transaction::finish(main_file) || overwrite;  // the first is a retry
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

ModelCommand::ModelCommand(CLI::App& parent, const Task& own, const char* name, const char* help, int takes)
    : Command(parent, own, name, help, takes) {
  app.add_option("--model", input,
                 has_own_model()
                     ? "Model to load: a run's folder"
                     : "Model to load: a run's folder, a Hugging Face folder, or ORG/NAME on the hub")
      ->required();
  set_help("--tokenizer", "A tokenizer.json to use; default: the model's own tokenizer");
}

SavedLanguageModel ModelCommand::load(bool keep_adapter) const {
  const std::filesystem::path folder = find_with_progress(input);
  note_no_effect(settings.base && !detail::holds_adapter(detail::folder_of_model(folder)), "--base",
                 "on a model that is no adapter");
  const std::optional<std::string>& name = settings.tokenizer;
  const std::function make_own = [this](ModelSetup setup) {
    if (setup.context == 0) setup.context = task.recipe.context;  // The file does not say.
    return task.model(setup);
  };
  SavedLanguageModel saved = load_language_model(folder, {.device = device,
                                                          .dtype = dtype,
                                                          .attention = backend(),
                                                          .with_tokenizer = !name,
                                                          .frozen = true,
                                                          .keep_adapter = keep_adapter,
                                                          .base = settings.base.value_or(""),
                                                          .make = task.model ? make_own : nullptr});
  if (name)
    print_note(detail::replace_tokenizer(saved, folder,
                                         name == "byte" ? Tokenizer::bytes() : load_tokenizer(*name)));
  if (!saved.tokenizer) saved.tokenizer = task.tokenizer;
  note_no_effect(settings.attention && has_own_model(), "--attention",
                 "here, since this program makes its own model");
  return saved;
}

const Tokenizer& ModelCommand::tokenizer_of(const SavedLanguageModel& saved) const {
  if (!saved.tokenizer) fail("the model in ", input, " has no tokenizer; name one with --tokenizer");
  return *saved.tokenizer;
}

void GeneratingCommand::add_sampling_flags(const std::string& usual_tokens,
                                           const std::string& usual_temperature, const std::string& filters) {
  set_help("--seed", "Random seed; default: a new one, which is printed");
  const auto within = [](double least, double most) { return CLI::Range(least, most).description(""); };
  app.add_option("--tokens", tokens, "Maximum number of tokens to generate; default: " + usual_tokens)
      ->check(at_least(0));
  app.add_option("--temperature", temperature,
                 "Sampling temperature (0 is greedy); default: " + usual_temperature)
      ->check(within(0, 1e6));
  app.add_option("--top-k", top_k, "Sample from the K likeliest tokens; default: " + filters)
      ->check(at_least(0));
  app.add_option("--top-p", top_p,
                 "Sample from the likeliest tokens whose probabilities sum to P; default: " + filters)
      ->check(within(1e-9, 1));
  app.add_option("--min-p", min_p,
                 "Sample from tokens at least P times as likely as the likeliest; default: " + filters)
      ->check(within(0, 1));
  app.add_option("--repetition-penalty", repetition_penalty,
                 "Penalty on tokens already in the text (above 1 avoids repeats); default: " + filters)
      ->check(within(1e-3, 1e3));
}

SamplingOptions GeneratingCommand::sampling_over(SamplingOptions options) const {
  options.tokens = tokens.value_or(options.tokens);
  options.temperature = temperature.value_or(options.temperature);
  options.top_k = top_k.value_or(options.top_k);
  options.top_p = top_p.value_or(options.top_p);
  options.min_p = min_p.value_or(options.min_p);
  options.repetition_penalty = repetition_penalty.value_or(options.repetition_penalty);
  options.seed = settings.seed ? seed() : std::random_device()();
  if (!settings.seed && options.temperature > 0)
    print_note(fmt::format("--seed {} repeats this text", options.seed));
  options.graph = settings.graph.value_or(options.graph);
  note_no_effect(options.temperature == 0 && top_k > 1, "--top-k", "at --temperature 0");
  note_no_effect(options.temperature == 0 && top_p.value_or(1) < 1, "--top-p", "at --temperature 0");
  note_no_effect(options.temperature == 0 && min_p > 0, "--min-p", "at --temperature 0");
  note_no_effect(settings.graph && device == Device::cpu, "--graph or --no-graph", "on the CPU");
  return options;
}

StepCommand::StepCommand(CLI::App& parent, const Task& own, const char* name, const char* help)
    : Command(parent, own, name, help, detail::kSteps) {
  set_help("--data", "Data to train on, as for `train`; default: random tokens");
  // It takes these too, so that any `train` command can be turned into this one, but its help leaves them
  // out.
  const std::string of_the_run = app.get_option("--out")->get_group();
  for (CLI::Option* option : app.get_options()) {
    if (option->get_group() == of_the_run) option->group("");
  }
}

void StepCommand::add_alternatives(const std::string& usual_backends, const std::string& usual_recomputes) {
  for (const char* flag : {"--attention", "--recompute"}) app.remove_option(app.get_option(flag));
  add_backends("--attention", backends, usual_backends);
  app.add_option("--recompute", recomputes,
                 "Activation recomputation modes: none qkv block; default: " + usual_recomputes)
      ->check(parsed_by(parse_recompute, ""));
}

Resolved StepCommand::resolved(ResolveOptions::Purpose purpose, const Group& group) const {
  note_no_effect(flags.out.has_value(), "--out", "here, since nothing is trained");
  if (settings.init && !has_own_model() && purpose != ResolveOptions::Purpose::plan)
    find_with_progress(*settings.init);
  return resolve(task, settings,
                 {.purpose = purpose, .on_note = print_note, .on_progress = show_reading, .group = group});
}

AttentionCommand::AttentionCommand(CLI::App& parent, const Task& own, const char* name, const char* help,
                                   int takes)
    : Command(parent, own, name, help, takes) {
  set_help("--dropout", "Dropout on the attention probabilities; default: 0");
  app.add_option("--softcap", softcap, "Cap the scores at C, as C tanh(score / C); default: no cap");
  app.add_option("--window", window,
                 "Sliding window: keys to the LEFT and RIGHT (-1 is no limit); default: -1 -1")
      ->expected(2)
      ->allow_extra_args(false);
}

std::filesystem::path find_with_progress(const std::string& model) {
  const auto on_progress = [](const std::string& file, int64_t done, int64_t all) {
    show_progress(fmt::format("{}  {} of {}", file, memory::format_bytes(done), memory::format_bytes(all)));
  };
  std::filesystem::path folder = find_model(model, {print_note, on_progress});
  clear_progress();
  return folder;
}

std::string first_present(const std::vector<detail::Path>& files) {
  const auto found = std::ranges::find_if(files, detail::present);
  return found == files.end() ? "" : found->string() + " is already there";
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
