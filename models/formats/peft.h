// LoRA adapters as Hugging Face's PEFT stores them: adapter_config.json and adapter_model.safetensors.
#pragma once

#include "flashtape/core/files/files.h"
#include "flashtape/models/formats/saved_model.h"

namespace ft::detail {

constexpr const char *kPeftConfig = "adapter_config.json", *kPeftWeights = "adapter_model.safetensors";

// The path or hub name of the model that the adapter was trained on, or "".
std::string peft_base_name(const Path& folder);
// What Flashtape notes in an adapter that it writes, beyond what PEFT does.
struct PeftNotes {
  std::optional<uint32_t> base_checksum{};
  int context = 0;  // which may have grown past the base's
};
PeftNotes read_peft_notes(const Path& folder);
// An adapter may also hold whole tensors: those of its modules_to_save, and the embeddings of a vocabulary
// that was resized. Returns a copy of the base with those, or nothing if there are none.
std::optional<Gpt> with_whole_tensors(const Path& folder, const Gpt& base, const LoadOptions& options);
// For this base model. What the model would not compute as PEFT does is refused by name.
LoraAdapter read_peft(const Path& folder, Gpt& model);
// Writes both files, as part of the caller's Transaction.
void write_peft(const Path& folder, const LoraAdapter& adapter, Gpt& model, const std::string& base_name,
                uint32_t base_checksum, DType dtype);

}  // namespace ft::detail
