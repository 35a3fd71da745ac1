// Task, which says what to train: a model, its data, its loss and its training options. It is all that a Run,
// a Comparison or a memory plan needs. Whatever a task leaves out comes from the settings, as for `flashtape
// train`, whose own task is empty.
#pragma once

#include "flashtape/models/formats/companion_files.h"
#include "flashtape/train/reward.h"
#include "flashtape/train/trainer.h"

namespace ft {

// A loss to use in place of the model's own. Its functions are as Model's of the same names, which are their
// defaults.
struct Objective {
  bool has_loss() const { return loss || wrap; }

  std::function<Var(const Model& model, const NamedTensors& batch, const Pass& pass)> loss{};
  std::function<double(const NamedTensors& batch)> count{};
  // Takes the place of those two, for a loss that needs more, such as a second model or Model::prepare. Given
  // the model, it returns another that shares its parameters, which the trainer gets in its place.
  std::function<std::shared_ptr<const Model>(std::shared_ptr<const Model> model)> wrap{};
};

struct Task {
  std::string name{};  // shown to the user
  // Makes a new model. ft::random is seeded first, so each call draws the same weights. To plan memory, it is
  // called within a memory::DryRun. By default, the model is that of --init or of --preset.
  std::function<std::shared_ptr<Model>(const ModelSetup&)> model{};
  // The training data and the validation data. By default, they are read from --data.
  BatchSource training{}, held_out{};
  // The default options, which flags and Settings can override. If you leave out both this and the model,
  // they are those that suit the model of --init or of --preset.
  TrainOptions recipe{};
  Objective objective{};
  // For a language model of your own. With a tokenizer, it can train on the text or the chats of --data, and
  // its program can sample from it and chat with it. A run stores both of these with the model.
  std::optional<Tokenizer> tokenizer{};
  CompanionFiles companions{};
  // With a reward, a run is GRPO on the prompts of --data, and `generate` scores its replies. --reward
  // overrides it.
  Reward reward{};

  // Seeds ft::random and calls `model`. Throws unless that returns a model with the requested device and
  // dtype.
  std::shared_ptr<Model> make_model(const ModelSetup& setup, uint64_t seed) const;
  // Returns what a Trainer takes for a model of this task: it shares the parameters, and has the objective.
  std::shared_ptr<const Model> with_objective(std::shared_ptr<const Model> made) const;
};

}  // namespace ft
