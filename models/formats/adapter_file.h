// A model that is stored as an adapter and the identity of its base: a LoRA run's checkpoint, or PEFT's
// folder.
#pragma once

#include "flashtape/models/formats/model_file.h"

namespace ft::detail {

// Whether the folder's model is an adapter, of either kind.
bool holds_adapter(const Path& folder);
// Of the whole model in `folder`, which was asked for by this path or hub name. Only weights that are needed
// get a checksum.
BaseModel identify_base(const std::string& name, const Path& folder, Weights weights);
// The folder of the base of such an adapter: that of `instead` unless this is empty.
Path find_base(const Path& adapter_folder, const std::string& instead);

// An adapter's file names no path, so that it can be shared. The subfolder kBaseFolder of its run says where
// the base is. If the base is one of Flashtape's own models, which may be trained further, it holds a copy.
constexpr const char* kBaseFolder = "lora-base";
bool keeps_base(const Path& model_folder);  // whether the run of this model has that subfolder
class KeptBase {
 public:
  // Opens the base now, so that it may be replaced before write().
  explicit KeptBase(const BaseModel& base);

  void write(const Path& run_folder) const;
  static void remove(const Path& run_folder);

 private:
  Path folder_;
  std::optional<ModelFile> own_file_;
};

// How PEFT's config names the base: as on the hub, or by a path that shows no more than the user has typed.
std::string name_for_peft(const BaseModel& base, const Path& export_folder);

// A checkpoint's tensors and its adapter's metadata.
Safetensors adapter_contents(const LanguageModel& model, const AttachedAdapter& attached);
// Both open the base too. Loading then attaches or merges the adapter, as its options say.
OpenedModel open_adapter(const ModelFile& file, const LoadOptions& options, Weights weights);
OpenedModel open_peft(const Path& folder, const LoadOptions& options, Weights weights);

}  // namespace ft::detail
