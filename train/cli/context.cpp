#include "flashtape/core/files/output.h"
#include "flashtape/models/formats/hugging_face_folder.h"
#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"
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
  return {.model = settings.model(default_preset),
          .training = settings.recipe(default_preset),
          .device = device,
          .dtype = dtype,
          .preset = settings.chosen_preset(default_preset)};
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

void Context::check_outputs(std::vector<detail::Path> outputs,
                            const std::vector<detail::Path>& more_inputs) const {
  std::erase(outputs, detail::Path());
  detail::require_apart(outputs, input_files());
  detail::require_apart(outputs, more_inputs);
  for (const detail::Path& output : outputs) const detail::AtomicFile trial(output);
  if (!outputs.empty()) outlive_output();
}

void write_output(const std::string& path, const std::function<std::string()>& contents) {
  if (path.empty()) return;
  detail::write_small_file(path, contents());
  print_note("Wrote " + path);
}

void note_no_effect(bool is_so, const char* flag, const char* where) {
  if (is_so) print_note(fmt::format("{} has no effect {}", flag, where));
}

}  // namespace ft::cli
