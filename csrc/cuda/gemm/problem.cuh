// One launch of the grouped GEMM, as both families of kernels see it. It is one of two products:
//   ragged rows:   sums[r]    = weights[e] @ a[r] + bias[e]     for each row r of expert e, followed by an epilogue
//   outer product: out[e]     = a[e's rows]^T @ b[e's rows]     whose reduction is the ragged axis
#pragma once

#include <algorithm>

#include "common/activation.h"
#include "common/grouped_gemm.h"
#include "common/permute.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/copy.cuh"

namespace moe::gemm {

// A dense matrix with a line for each row. If `gathered` it has a line for each token, and a row reads its token's.
struct Rows {
  const void* data;
  int width;
  bool gathered = false;
};

// From a row to its token, dividing by k with one multiplication.
class Gather {
 public:
  Gather() = default;
  explicit Gather(const SlotMap& map) : slot_of_row_(map.slot_of_row), num_slots_(map.num_tokens * map.k) {
    while ((int64_t{1} << (shift_ - 30)) < map.k) ++shift_;
    factor_ = ceil_div(uint64_t{1} << shift_, std::max(map.k, 1));  // exact for slots below 2^30
  }

  // -1 for a row from `end` on. The result is checked only where it is used, so that its load can be left in flight.
  MOE_DEVICE int slot(int row, int end) const { return row < end ? slot_of_row_[row] : -1; }
  MOE_DEVICE void prefetch(int row, int end) const {
    if (row < end) ptx::prefetch_to_l1(slot_of_row_ + row);
  }
  MOE_DEVICE bool exists(int slot) const { return uint32_t(slot) < num_slots_; }
  MOE_DEVICE uint32_t token(int slot) const { return uint64_t{factor_} * uint32_t(slot) >> shift_; }

 private:
  const int32_t* slot_of_row_ = nullptr;
  uint32_t num_slots_ = 0, factor_ = 0;
  int shift_ = 30;
};

enum class Epilogue {
  kStore,     // out = sums
  kActivate,  // pre = sums, if it is wanted, and out = activation(sums)
  // The sums are the gradient of the unweighted activation. For the routing weight s of the row, where each is wanted:
  // grad_pre = s * sums * activation'(pre), out = s * activation(pre), and dots = parts of sums . activation(pre).
  kActivationGradient,
};

inline constexpr int kDotColumns = 32;  // that make one part of a dot product

// For a few tokens, the block that completes a segment of `out`'s columns also unpermutes it.
struct Combine {
  static constexpr int kColumns = 64;

  int* arrivals = nullptr;  // one for each segment. The launch before, which has kActivate, zeroes them.
  UnpermuteParams params;

  MOE_INLINE int segments() const { return ceil_div(params.width, kColumns); }
};

struct Problem {
  DType dtype;
  Groups groups;
  Gather gather;
  Rows a;
  Rows b = {};           // of an outer product
  Weights weights = {};  // of ragged rows
  const void* bias = nullptr;
  void* out;
  bool zero_spare_rows = false;  // of `out`, past offsets[num_experts]. Otherwise they are left alone.

  Epilogue epilogue = Epilogue::kStore;
  Activation activation = {Curve::kRelu, Gating::kNone};
  void* pre = nullptr;
  void* grad_pre = nullptr;
  float* dots = nullptr;  // [num_rows, ceil(out_width() / kDotColumns)]
  AnyFloats routing_weights;
  Combine combine;

  bool few_tokens = false;  // asks for a decode tile, however often their choices repeat

  // The launch before this one is ours and writes neither offsets nor weights, so both may be read while it runs.
  bool follows_own_launch = false;

  MOE_INLINE bool outer() const { return !weights.data; }
  MOE_INLINE int columns() const { return outer() ? b.width : weights.outputs; }  // of the sums
  MOE_INLINE int out_width() const {
    return epilogue == Epilogue::kActivate && activation.gating != Gating::kNone ? columns() / 2 : columns();
  }

  // Whether a tile takes half of its columns from the gate, and the matching half from up.
  MOE_INLINE bool pairs_halves() const {
    return epilogue == Epilogue::kActivate && activation.gating == Gating::kHalves;
  }

  // Whether every line of every matrix, and of each half of the pre-activation, starts at a multiple of 16 bytes.
  bool aligned() const {
    const int size = size_of(dtype), weight_size = weights.scales ? 1 : size;
    return aligned_16(a.data, b.data, weights.data, out, pre, grad_pre, a.width * size, weights.stride * weight_size,
                      weights.expert_stride * weight_size) &&
           out_width() % 8 == 0;
  }
};

// The tile that the table in tile_choice.cu gives, unless the options force one that is built for the problem.
Tile choose_tile(const Problem& problem, const GemmOptions& options, const DeviceInfo& device);

void run(const Problem& problem, const GemmOptions& options, Cuda target);

}  // namespace moe::gemm
