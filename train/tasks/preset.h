// The presets of `--preset`. Each is a model config, a weight initialisation and a recipe (the TrainOptions),
// which were tuned together.
#pragma once

#include "flashtape/models/gpt.h"
#include "flashtape/train/trainer.h"

namespace ft {

// "tiny", "small" and "gpt2" have fixed sizes. "modern" and "speedrun" are scaled: `depth`, the number of
// layers, determines their other sizes and their hyperparameters.
class Preset {
 public:
  static constexpr int kDefaultDepth = 4, kLargestDepth = 48;

  // The values of a scaled preset's parameter groups that a run stores. Other presets ignore them.
  struct Groups {
    bool muon_by_head = true;  // Muon orthogonalises each head of q, k and v on its own.
    double table_rate = 2;     // of speedrun's tables, as a multiple of an untied embedding's
    double head_decay = 0.1;   // the head's weight decay, if there is no dropout
  };

  Preset() : Preset("tiny") {}
  explicit Preset(std::string_view name, int depth = kDefaultDepth);

  const std::string& name() const { return name_; }
  bool is_scaled() const { return name_ == "modern" || name_ == "speedrun"; }

  // Returns the model's config. Set its `vocab` to your tokenizer's size before using it.
  GptConfig config() const;
  // Pass recipe() and make_model() the result of config(), with any changes of your own.
  TrainOptions recipe(const GptConfig& config) const { return recipe(config, {}); }
  TrainOptions recipe(const GptConfig& config, const Groups& groups) const;
  // Returns a Speedrun for "speedrun", and otherwise a Gpt. It draws the initial weights from ft::random.
  std::shared_ptr<LanguageModel> make_model(const GptConfig& config, Device device = Device::cpu,
                                            DType dtype = DType::f32) const;

 private:
  std::string name_;
  int depth_;
};

namespace detail {

// The number of weights that each token is multiplied by: those of the blocks and of the head.
double multiplied_weights(const GptConfig& config);
// The likes of "4 layers, 4 heads, width 128".
std::string describe_sizes(const GptConfig& config);

}  // namespace detail
}  // namespace ft
