#include "flashtape/train/tasks/task.h"

namespace ft {
namespace {

class WithObjective : public Model {
 public:
  WithObjective(std::shared_ptr<const Model> model, Objective objective)
      : Model(model->parameters()), model_(std::move(model)), objective_(std::move(objective)) {}

  Var loss(const NamedTensors& batch, const Pass& pass) const override {
    return objective_.loss ? objective_.loss(*model_, batch, pass) : model_->loss(batch, pass);
  }
  double count(const NamedTensors& batch) const override {
    return objective_.count ? objective_.count(batch) : model_->count(batch);
  }

 private:
  std::shared_ptr<const Model> model_;
  Objective objective_;
};

}  // namespace

std::shared_ptr<const Model> Task::with_objective(std::shared_ptr<const Model> made) const {
  if (objective.wrap) return objective.wrap(std::move(made));
  return objective.loss || objective.count ? std::make_shared<WithObjective>(std::move(made), objective)
                                           : made;
}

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
