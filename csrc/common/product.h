// One dense matrix product on the CPU. Every grouped and fused kernel there comes down to a list of these.
#pragma once

#include "common/base.h"

namespace moe {

// An operand [lines, depth], where depth is the axis that is summed over.
struct Matrix {
  const void* data;
  int64_t stride;                 // in elements, of the axis that is not contiguous
  bool transposed = false;        // lines are contiguous in memory, not depth
  const float* scales = nullptr;  // not null for e4m3 data, laid out as one expert of Weights
};

// out = a @ b^T + bias, summed in fp32.
struct Product {
  Matrix a;  // [rows, depth], never e4m3
  Matrix b;  // [columns, depth]
  int rows, columns, depth;
  const void* bias;        // [columns], or null
  void* out;               // [rows, columns], dense
  bool float_out = false;  // `out` is fp32, whatever the type of the others
};

}  // namespace moe
