// The parts of model.safetensors that saved models and a run's checkpoints share.
#pragma once

#include "flashtape/core/files/safetensors.h"
#include "flashtape/models/formats/hugging_face_folder.h"
#include "flashtape/train/run/saved_model.h"

namespace ft::detail {

Safetensors contents_of(const SavedModel& saved);
// Its errors do not name the file.
SavedModel restore(const SafetensorsFile& file, const LoadOptions& options);

}  // namespace ft::detail
