#include "flashtape/train/cli/commands.h"
#include "flashtape/train/cli/output.h"
#include "flashtape/train/run/ingredients.h"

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
  return {settings.model(default_preset), settings.recipe(default_preset), device, dtype};
}

Corpus Context::corpus() const {
  Corpus result(settings.data.value_or(std::vector<std::string>()), settings.text());
  print_note(detail::describe_skipped(result.skipped()));
  return result;
}

}  // namespace ft::cli
