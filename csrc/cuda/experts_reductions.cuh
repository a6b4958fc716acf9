// The sums that end the experts' backward pass, in one launch.
#pragma once

#include "cuda/grouped_sum.cuh"

namespace moe {

// out[slot] = the sum of its row's dots, plus grad_y[token] . down_bias[expert]; zero for a slot with no row.
struct RoutingGradient {
  const float* dots;  // [num_rows, parts]
  int parts;
  const void *grad_y, *down_bias;
  AnyFloats out;
};

// Each is left out where its output is null.
struct ExpertsReductions {
  Groups groups;
  UnpermuteParams grad_x;  // its dtype, width and map serve the others too
  RoutingGradient grad_weights;
  GroupedSum grad_up_bias, grad_down_bias;
};

void run(const ExpertsReductions& params, Cuda target);

}  // namespace moe
