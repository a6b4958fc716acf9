// Functions written once for a CUDA float and for a CPU vector of floats.
#pragma once

#include "common/base.h"

namespace moe {

// Gives splat, exp, reciprocal and erf for V. cuda/scalar.cuh and cpu/math.h specialise it.
template <typename V>
struct Math;

template <typename V>
MOE_INLINE V sigmoid(V x) {
  return Math<V>::reciprocal(1.0f + Math<V>::exp(-x));
}

}  // namespace moe
