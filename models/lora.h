// LoRA: a frozen model learns through low-rank updates of its linear layers. A layer's weight W acts as
// W + (alpha / rank) B A, where A [rank, in] starts at random and B [out, rank] at zero.
#pragma once

#include "flashtape/models/gpt.h"

namespace ft {

// Some rows of a linear layer's weight, such as those that make k in a layer that makes q, k and v.
struct RowRange {
  int64_t begin, end;
};

// Puts an adapter on any Linear, with the parameters NAME.lora_a and NAME.lora_b. It freezes nothing. Each of
// the `parts` gets an A of its own, and these are stacked; by default, the whole layer is one part.
void add_lora(Parameters& parameters, Linear& layer, const std::string& name, int rank, double alpha,
              const std::vector<RowRange>& parts = {});

struct LoraOptions {
  int rank = 16;
  std::optional<double> alpha{};  // by default, twice the rank
  // The projections of each block that get an adapter; by default, all. They are q, k, v, o, gate, up and
  // down. With learned positions, as in GPT-2, the first three are one, qkv. PEFT's names are taken too.
  std::vector<std::string> targets{};

  // With the alpha, and with the targets by our names and in that order. Throws if the model lacks one.
  LoraOptions resolved(const GptConfig& config) const;
  bool operator==(const LoraOptions&) const = default;
};

// What fine-tuning with LoRA changes in a GPT, as a value apart from the model.
struct LoraAdapter {
  LoraOptions options{};
  // Tokens that were given new rows in the embedding and the head. These rows do not train.
  std::vector<int32_t> new_tokens{};
  // Each A and B by its parameter's name. "tokens.rows" has the new rows, and so has "head.rows" if the head
  // is not tied. An adapter that is yet to be trained needs no weights.
  std::map<std::string, Tensor> weights{};
};

// Freezes the model and adds the adapter's layers to it, so that only those train.
void attach_adapter(Gpt& model, const LoraAdapter& adapter);
// The `attached` adapter with the weights that it now has in the model.
LoraAdapter read_adapter(const Gpt& model, LoraAdapter attached);
// Adds the updates to the weights of a model that has no adapter attached, which stays a plain GPT.
void merge_adapter(Gpt& model, const LoraAdapter& adapter);

namespace detail {

// A linear layer of a GPT that has targets in it.
struct AdaptedLayer {
  struct Part {
    std::string target;
    RowRange rows;
  };

  int block;
  std::string name;  // as "block0.qkv"
  int64_t in, out;
  std::vector<Part> parts;
};
std::vector<AdaptedLayer> adapted_layers(const GptConfig& config, const LoraOptions& options);

}  // namespace detail
}  // namespace ft
