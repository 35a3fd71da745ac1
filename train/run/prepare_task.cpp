#include "flashtape/train/run/prepare.h"
#include "flashtape/train/run/settings_table.h"

namespace ft::detail {
namespace {

std::string to_words(const AdamWRule& rule) {
  return join("AdamW ", rule.beta1, ' ', rule.beta2, ' ', rule.epsilon);
}
std::string to_words(const MuonRule& rule) {
  return join("Muon ", rule.momentum, ' ', rule.scale, ' ', rule.iterations, ' ', rule.even_rows, ' ',
              rule.momentum_warmup);
}
std::string to_words(const SparseRmsRule& rule) { return join("Sparse RMS ", rule.beta, ' ', rule.epsilon); }
std::string to_words(const SgdRule& rule) { return join("SGD ", rule.momentum, ' ', rule.nesterov); }

// Of the schedule's shape, which parameters are frozen, and the group of each of the others.
uint32_t fingerprint_of(const TrainOptions& recipe, const Parameters& parameters) {
  std::string text;
  for (int step = 1; step <= 100 && recipe.schedule; step += 9)
    text += join(recipe.schedule(step, {1, 100, 10, 0.1}), ' ');
  const std::vector<ParameterGroup>& groups = recipe.optimizer.parameter_groups;
  for (const Parameters::Entry& entry : parameters.entries()) {
    if (entry.frozen()) continue;
    text += entry.name;
    const auto group =
        std::ranges::find_if(groups, [&](const ParameterGroup& each) { return each.parameters(entry); });
    if (group == groups.end()) continue;
    text += join(' ', group->rate_scale, ' ', group->weight_decay.value_or(-1), ' ');
    if (const std::optional<UpdateRule>& rule = group->rule)
      text += std::visit([](const auto& settings) { return to_words(settings); }, *rule);
  }
  return crc32c(text.data(), text.size());
}

}  // namespace

Prepared prepare_task(const Task& task, Settings& settings, const std::optional<SafetensorsFile>& checkpoint,
                      const Group& tensor_ranks, const Note& note) {
  const TrainOptions options = settings.over_recipe(task.recipe);
  const Settings::Compute compute = settings.compute();
  const std::shared_ptr<Model> model =
      task.make_model({compute.device, compute.dtype, options.context}, options.seed);
  if (checkpoint) {
    explaining("cannot resume from the checkpoint", [&] { restore_into(*model, *checkpoint); });
  } else if (settings.init) {
    model->parameters().load(*settings.init);
  }
  model->split_over(tensor_ranks);

  for_each_setting([&](const Setting& setting, auto field) {
    if (setting.applies_to_a_task() || !(settings.*field)) return;
    note(join("The setting ", setting.name,
              " has no effect, since this program makes its own model and data"));
    (settings.*field).reset();
  });
  settings.record(options);
  return {.model = model,
          .training = task.training,
          .held_out = task.held_out,
          .options = options,
          .fingerprint = {task.training.fingerprint(task.recipe.context),
                          task.held_out.fingerprint(task.recipe.context)},
          .recipe_fingerprint = fingerprint_of(options, model->parameters())};
}

}  // namespace ft::detail
