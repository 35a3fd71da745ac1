// The rows that a dry run gets in place of a source's. They come from real draws, since in a dry run a
// source's own code would compute with values that mean nothing.
#pragma once

#include "flashtape/train/inspect/step.h"

namespace ft::detail {

inline bool has_rows_of_any_length(const BatchSource& source) {
  return source.facts().is_text || source.facts().is_packed;
}

// The names, shapes and dtypes of one row. As a source, it gives rows that have no values, each of which
// counts as one sequence that is scored throughout.
struct RowLayout {
  struct Item {
    std::string name;
    Shape shape;
    DType dtype;

    bool operator==(const Item&) const = default;
  };

  RowLayout(const BatchSource& source, int context);
  NamedTensors operator()(const BatchRequest& request) const;

  std::vector<Item> items;
};

// Sources that between them need as much memory as any step of the setup's run. It sorts the batches into
// classes by the share of their tokens that is scored, and gives the heaviest of each class. With no classes,
// it draws nothing and gives the layout.
std::vector<BatchSource> heaviest_rows(const StepSetup& setup, int classes = 1);

}  // namespace ft::detail
