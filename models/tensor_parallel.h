// Tensor parallelism: the ranks of a group divide a layer's heads or hidden units among them.
//
// The first linear layer is split by output, so each rank computes only its own heads or units. The second is
// split by input, so each rank gets a part of the layer's result, and one all_reduce adds the parts up. The
// layers' forward passes do not change.
#pragma once

#include "flashtape/models/block.h"

namespace ft {

// Each of these keeps only this rank's share of the layer's weights, including those of a LoRA adapter. Every
// rank must have the same weights at first, and must then give the layer the same inputs. They throw, and
// change nothing, if the ranks do not divide the layer's sizes, or if it has a replacement other than an
// adapter.
void split_over(const Group& group, Parameters& parameters, Attention& layer);
void split_over(const Group& group, Parameters& parameters, Mlp& layer);
void split_over(const Group& group, Parameters& parameters, Block& block);

}  // namespace ft
