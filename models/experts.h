// Experts, a mixture of MLPs that takes the place of one Mlp in a block.
#pragma once

#include "flashtape/models/block.h"

namespace ft {

struct ExpertsOptions {
  int64_t width = 0;
  int64_t hidden = 0;  // each expert's hidden size; 0 means 4 x width / chosen, which costs what one Mlp does
  int64_t experts = 8;
  int64_t chosen = 2;  // how many of them each token goes to
  ActivationKind activation = ActivationKind::gelu;
  double balance = 0.01;  // the weight of the balancing loss, in training
  double dropout = 0;     // on the output
  // The standard deviations of the initial weights of the router and the up projections, and of the down
  // projections.
  double deviation = 0.02, out_deviation = 0.02;
};

// Where N tokens go.
struct Routing {
  Tensor experts;  // i32 [N, chosen], best first
  // [N, chosen]: the softmax of those experts' scores. A lone expert's weight would then always be 1 and give
  // the router no gradient, so it is its probability among all experts instead.
  Var weights;
  Var scores;  // [N, experts]

  // The Switch Transformer's loss: the number of experts times the sum, over them, of the share of the
  // choices that each got times its mean probability. It is 1 if the load is even. It is in f32 (or f64).
  Var balancing_loss() const;
};

// Sends each token of x [..., C] to the experts that a linear router scores highest, and returns the weighted
// sum of their results. No token is dropped, however uneven the load. All shapes are the same in every step,
// so a step is still a CUDA graph and can be planned. In a training pass, `balance` times the balancing loss
// is added by with_penalty(), so the model's loss needs no term for it. The parameters are NAME.router,
// NAME.experts_up and NAME.experts_down.
struct Experts {
  Experts(Parameters& parameters, const std::string& name, const ExpertsOptions& given);
  Var operator()(const Var& x, const Pass& pass) const { return add_to({}, x, pass); }
  Var add_to(const Var& stream, const Var& x, const Pass& pass) const;
  Routing route(const Var& x) const;

  ExpertsOptions options;
  Linear router;
  Var up;    // [experts, hidden, width]; with a gated activation, twice the rows, and the gates first
  Var down;  // [experts, width, hidden]
};

}  // namespace ft
