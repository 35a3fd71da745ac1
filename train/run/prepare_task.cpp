#include "flashtape/train/run/prepare.h"
#include "flashtape/train/run/settings_table.h"

namespace ft::detail {

Prepared prepare_task(const Task& task, Settings& settings, const std::optional<SafetensorsFile>& checkpoint,
                      const Note& note) {
  for_each_setting([&](const Setting& setting, auto field) {
    if (setting.applies_to_a_task() || !(settings.*field)) return;
    note(join("The setting ", setting.name,
              " has no effect, since this program makes its own model and data"));
    (settings.*field).reset();
  });
  const TrainOptions options = settings.over_recipe(task.recipe);
  settings.record(options);

  const Settings::Compute compute = settings.compute();
  Prepared prepared{
      task.make_model({compute.device, compute.dtype, options.context}, options.seed),
      task.training,
      task.held_out,
      options,
      {task.training.fingerprint(task.recipe.context), task.held_out.fingerprint(task.recipe.context)}};
  if (checkpoint) {
    explaining("cannot resume from the checkpoint", [&] { restore_into(*prepared.model, *checkpoint); });
  } else if (settings.init) {
    const Path start = *settings.init;
    prepared.model->parameters().load(std::filesystem::is_directory(start) ? start / kModelFile : start);
  }
  return prepared;
}

}  // namespace ft::detail
