#include "flashtape/train/task.h"

namespace ft {

std::shared_ptr<Model> Task::make_model(const ModelSetup& setup, uint64_t seed) const {
  random::seed(seed);
  std::shared_ptr<Model> made = model ? model(setup) : nullptr;
  if (!made) fail("the task '", name, "' made no model");
  require(made->device() == setup.device && made->dtype() == setup.dtype, "the task '", name,
          "' was asked for a model in ", setup.dtype, " on ", setup.device, ", but made one in ",
          made->dtype(), " on ", made->device());
  return made;
}

}  // namespace ft
