// Moving rows between token order and expert order. Capacity buffers use the same kernels with other index maps.
#pragma once

#include "common/base.h"

namespace moe {

// Two maps, each the other's inverse. An entry outside its range means "none".
struct SlotMap {
  const int32_t* row_of_slot;  // [num_tokens, k]
  const int32_t* slot_of_row;  // [num_rows]
  int64_t num_tokens, num_rows;
  int k;
};

// rows[row_of_slot[t, j]] = weights[t, j] * x[t], and zero in the rows of no slot.
// With `other`, also dots[t, j] = x[t] . other[row_of_slot[t, j]]; together these are the gradients of unpermute.
struct PermuteParams {
  DType dtype;
  int width;
  SlotMap map;
  const void* x;      // [num_tokens, width]
  AnyFloats weights;  // [num_tokens, k], or null for ones
  void* rows;         // [num_rows, width], or null
  const void* other;  // [num_rows, width], or null
  AnyFloats dots;     // [num_tokens, k], where there is `other`
};
MOE_DECLARE_WIDE_KERNEL(PermuteParams);

// y[t] = sum over j, in order and in fp32, of weights[t, j] * rows[row_of_slot[t, j]].
struct UnpermuteParams {
  DType dtype;
  int width;
  SlotMap map;
  const void* rows;   // [num_rows, width]
  AnyFloats weights;  // [num_tokens, k], or null for ones
  void* y;            // [num_tokens, width]
};
MOE_DECLARE_WIDE_KERNEL(UnpermuteParams);

}  // namespace moe
