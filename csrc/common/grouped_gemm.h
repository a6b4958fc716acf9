// Matrix products in which each expert owns a run of rows. Sums are in fp32.
#pragma once

#include "common/base.h"
#include "common/tiles.h"

namespace moe {

// Expert e owns rows offsets[e]:offsets[e + 1]. On the CPU they have been checked; CUDA kernels clamp them.
struct Groups {
  const int32_t* offsets;  // [num_experts + 1]
  int num_experts;
  int num_rows;
};

inline constexpr int kScaleBlock = 128;

// A stack of matrices [num_experts, outputs, inputs], as in nn.Linear. Strides are in elements.
struct Weights {
  const void* data;
  int outputs, inputs;
  bool transposed;  // outputs are contiguous in memory, not inputs
  int64_t expert_stride;
  int64_t stride;  // of the axis that is not contiguous

  // Not null for e4m3 data, which is never transposed, is aligned to 16 bytes, and has sides that are multiples of 16.
  // One factor for each block of kScaleBlock x kScaleBlock: [num_experts, blocks of outputs, blocks of inputs].
  const float* scales = nullptr;

  Weights transpose() const { return {data, inputs, outputs, !transposed, expert_stride, stride}; }
};

struct GemmOptions {
  Tile tile = Tile::kAutomatic;
  bool allow_tf32 = false;
  bool batch_invariant = false;  // a row's bits must not depend on the other rows, or on how many there are
};

// out[r] = weights[e] @ rows[r] + bias[e], and zero in the rows past offsets[num_experts].
struct GroupedGemmParams {
  DType dtype;
  Groups groups;
  const void* rows;  // [num_rows, inputs]
  Weights weights;
  const void* bias;  // [num_experts, outputs], or null
  void* out;         // [num_rows, outputs]
  GemmOptions options;
  bool float_out = false;  // on the CPU only, for one expert that has every row: `out` is fp32 whatever `dtype` is
};
MOE_DECLARE_WIDE_KERNEL(GroupedGemmParams);

// out[e] = left[e's rows]^T @ right[e's rows]: the gradient of the weights. Zero for an expert with no rows.
struct GroupedOuterParams {
  DType dtype;
  Groups groups;
  const void* left;   // [num_rows, left_width]
  const void* right;  // [num_rows, right_width]
  int left_width, right_width;
  void* out;  // [num_experts, left_width, right_width]
  GemmOptions options;
};
MOE_DECLARE_WIDE_KERNEL(GroupedOuterParams);

// out[e] = the sum of e's rows: the gradient of the bias.
struct GroupedSumParams {
  DType dtype;
  Groups groups;
  const void* rows;  // [num_rows, width]
  int width;
  void* out;  // [num_experts, width]
};
MOE_DECLARE_WIDE_KERNEL(GroupedSumParams);

}  // namespace moe
