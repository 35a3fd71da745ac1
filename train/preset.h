#pragma once

#include "flashtape/train/trainer.h"

namespace ft {

// A model's sizes, its first weights and its recipe, which were tuned together.
// "tiny", "small" and "gpt2" are fixed. "modern" and "speedrun" are scaled: one depth sets all of their
// values.
class Preset {
 public:
  static constexpr int kDefaultDepth = 4, kLargestDepth = 48;

  Preset() : Preset("tiny") {}
  explicit Preset(std::string_view name, int depth = kDefaultDepth);

  const std::string& name() const { return name_; }
  bool is_scaled() const { return name_ == "modern" || name_ == "speedrun"; }

  // Set its vocabulary to your tokenizer's.
  GptConfig config() const;
  // These two take that config, with any changes of yours.
  TrainOptions recipe(const GptConfig& config) const;
  // A Speedrun for "speedrun", and otherwise a Gpt. It draws the weights from ft::random.
  std::shared_ptr<LanguageModel> make_model(const GptConfig& config, Device device = Device::cpu,
                                            DType dtype = DType::f32) const;

 private:
  std::string name_;
  int depth_;
};

namespace detail {

// The weights that each token is multiplied by: those of the blocks and of the head.
double multiplied_weights(const GptConfig& config);

}  // namespace detail
}  // namespace ft
