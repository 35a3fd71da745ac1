// What an update rule provides. Each rule has a file of its own in this folder.
#pragma once

#include "flashtape/train/optimizer/optimizer.h"

namespace ft::detail {

// Neighbouring elements of the flat buffers that are updated alike. For Muon they are one matrix, in its
// shape, and for the sparse rule they are rows.
struct Span {
  Tensor master, value, grad;
  std::vector<Tensor> state;  // each like the master copy, in the order of state_names
  double rate_scale, weight_decay;
  Split split{};           // for Muon, of that matrix
  int64_t block_rows = 0;  // for Muon, as ParameterGroup::muon_rows
  Tensor used_rows{};      // for the sparse rule, as in Leaf; if it is undefined, any row may be used
};

// The numbers of a step that all spans share. They stay on the device, so a replayed CUDA graph sees them
// change.
struct StepScalars {
  Tensor factors;  // a StepFactors
  Tensor steps;    // i32, counting this one
};

// Throws if the rule's settings make no sense.
void check(const AdamWRule& rule);
void check(const MuonRule& rule);
void check(const SgdRule& rule);
void check(const SparseRmsRule& rule);

// What the rule keeps for each element between steps. Checkpoints store these names.
std::vector<std::string> state_names(const AdamWRule& rule);
std::vector<std::string> state_names(const MuonRule& rule);
std::vector<std::string> state_names(const SgdRule& rule);
std::vector<std::string> state_names(const SparseRmsRule& rule);

void update(const AdamWRule& rule, const Span& span, const StepScalars& step);
void update(const SgdRule& rule, const Span& span, const StepScalars& step);
void update(const SparseRmsRule& rule, const Span& span, const StepScalars& step);
// These matrices have one shape, split, rate and decay, so their products run as batches.
void update(const MuonRule& rule, const std::vector<Span>& matrices, const StepScalars& step);

}  // namespace ft::detail
