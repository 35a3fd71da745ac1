#pragma once

#include "flashtape/models/formats/model_file.h"
#include "flashtape/train/tasks/settings.h"

namespace ft::detail {

// A run to resume.
struct StoredRun {
  Settings settings;
  int step = 0;
  std::optional<ModelFile> checkpoint{};  // none if the run ended before its first
  std::string failure{};                  // how an error begins: "cannot resume from ..."
};

}  // namespace ft::detail
