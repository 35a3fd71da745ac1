// LoRA: a frozen model learns through low-rank updates of its linear layers. A layer's weight W acts as
// W + (alpha / rank) B A, where A [rank, in] starts at random and B [out, rank] at zero.
#pragma once

#include "flashtape/models/gpt.h"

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
  // The projections of each block that get an adapter; by default, all. They are q, k, v, o, gate, up and
  // down. With learned positions, as in GPT-2, q, k and v are one target, qkv. PEFT's names are accepted too.
  std::vector<std::string> targets{};

  // Returns a copy with alpha set, and with the targets under the names and in the order above. Throws if the
  // model lacks one of the targets.
  LoraOptions resolved(const GptConfig& config) const;
  bool operator==(const LoraOptions&) const = default;
};

// All that LoRA fine-tuning changes in a GPT, held separately from the model.
struct LoraAdapter {
  LoraOptions options{};
  // Tokens that were given new rows in the embedding and the head. These rows do not train.
  std::vector<int32_t> new_tokens{};
  // Each A and B, by parameter name. The new tokens' rows are in "tokens.rows", and for an untied head also
  // in "head.rows". Leave it empty for an adapter that is yet to be trained.
  std::map<std::string, Tensor> weights{};
};

// Freezes the model and adds the adapter's layers to it, so that only those train.
void attach_adapter(Gpt& model, const LoraAdapter& adapter);
// Returns `attached` with the weights that it now has in the model.
LoraAdapter read_adapter(const Gpt& model, LoraAdapter attached);
// Adds the adapter's updates to the model's weights. The model must have no adapter attached, and stays a
// plain GPT.
void merge_adapter(Gpt& model, const LoraAdapter& adapter);

namespace detail {

// A linear layer of a GPT that contains at least one LoRA target.
struct AdaptedLayer {
  struct Part {
    std::string target;
    RowRange rows;
  };

  int block;
  std::string name;  // such as "block0.qkv"
  int64_t in, out;
  std::vector<Part> parts;
};
std::vector<AdaptedLayer> adapted_layers(const GptConfig& config, const LoraOptions& options);

}  // namespace detail
}  // namespace ft
