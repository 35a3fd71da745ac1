// LoRA: a frozen model learns through low-rank updates of its linear layers. A layer's weight W acts as
// W + (alpha / rank) B A, where A [rank, in] starts at random and B [out, rank] at zero.
#pragma once

#include "flashtape/models/model.h"

namespace ft {

// The rows [begin, end) of a linear layer's weight, such as those that produce k in a QKV projection.
struct RowRange {
  int64_t begin, end;
};

// Adds an adapter to any Linear, with the parameters NAME.lora_a and NAME.lora_b. It freezes nothing. Each of
// the `parts` gets an A of its own, and these are stacked in lora_a. By default, the whole layer is one part.
// If the layer is to be split over ranks, each part must consist of whole sections of that Split.
void add_lora(Parameters& parameters, Linear& layer, const std::string& name, int rank, double alpha,
              const std::vector<RowRange>& parts = {});

struct LoraOptions {
  int rank = 16;
  std::optional<double> alpha{};  // by default, twice the rank
  // Which of the layers in the model's list_layers() get an adapter; by default, all. Attention has q, k, v
  // and o, an MLP has gate, up and down, and any other Linear goes by the last part of its name. With learned
  // positions, as in GPT-2, q, k and v are one target, qkv. PEFT's names are accepted too.
  std::vector<std::string> targets{};

  // Returns a copy with alpha set, and with the targets under the names and in the order above. Throws if the
  // model lacks one of the targets.
  LoraOptions resolved(Model& model) const;
  bool operator==(const LoraOptions&) const = default;
};

// All that LoRA fine-tuning changes in a model, held separately from the model.
struct LoraAdapter {
  LoraOptions options{};
  // Tokens that were given new rows in the embedding and the head. These rows do not train.
  std::vector<int32_t> new_tokens{};
  // Each A and B, by parameter name. The new tokens' rows of each embedding NAME are in "NAME.rows". Leave it
  // empty for an adapter that is yet to be trained.
  std::map<std::string, Tensor> weights{};
};

// Freezes the model and adds the adapter's layers to it, so that only those train.
void attach_adapter(LanguageModel& model, const LoraAdapter& adapter);
// Returns `attached` with the weights that it now has in the model.
LoraAdapter read_adapter(const LanguageModel& model, LoraAdapter attached);
// Adds the adapter's updates to the model's weights. The model must have no adapter attached.
void merge_adapter(LanguageModel& model, const LoraAdapter& adapter);

// While it lives, the listed layers that have an adapter are plain ones. With `off`, the model is its base.
// With `merged`, they have copies of their weights with the update added, which generate faster. No other
// thread may use the model meanwhile. A model with no adapter stays as it is.
class ScopedAdapter {
 public:
  enum Mode : uint8_t { off, merged };

  ScopedAdapter(const Model& model, Mode mode);
  ScopedAdapter(const ScopedAdapter&) = delete;
  ScopedAdapter& operator=(const ScopedAdapter&) = delete;
  ~ScopedAdapter() { swap(); }

 private:
  void swap();

  std::vector<std::pair<Linear*, Linear>> swapped_;
};

namespace detail {

// A linear layer that contains at least one LoRA target.
struct AdaptedLayer {
  struct Part {
    std::string target;
    RowRange rows;
  };

  int64_t in() const { return linear->weight.dim(1); }
  int64_t out() const { return linear->weight.dim(0); }

  Linear* linear;
  std::string name;  // such as "block0.qkv"
  std::vector<Part> parts;
};
std::vector<AdaptedLayer> adapted_layers(Model& model, const LoraOptions& options);

}  // namespace detail
}  // namespace ft
