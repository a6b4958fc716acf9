// The compile-time shape of an mma.sync kernel, and how its operands lie in shared memory.
#pragma once

#include "cuda/gemm/scheduler.cuh"

namespace moe::gemm::sm80 {

// How the operands are multiplied.
enum class Precision {
  kTensor,  // on the tensor cores; fp32 is rounded to TF32
  kExact,   // fp32 on the CUDA cores
  kFp8,     // e4m3 weights, widened to the type of `a` and scaled block by block
};

// One stage of an operand that is kExtent rows or columns of the tile by kDepth of the reduction. It lies as in global
// memory, in lines whose 16-byte chunks are swizzled so that neither writes nor reads conflict.
template <typename E, int kExtent, int kDepthOf, bool kDepthContiguous>
struct SharedTile {
  using Element = E;
  static constexpr int kDepth = kDepthOf;
  static constexpr bool kAlongDepth = kDepthContiguous;
  static constexpr int kLines = kAlongDepth ? kExtent : kDepth;
  static constexpr int kLineBytes = (kAlongDepth ? kDepth : kExtent) * sizeof(E);
  static constexpr int kBytes = kLines * kLineBytes;
  static constexpr int kChunkValues = 16 / sizeof(E);

  // Of value `index` of a line.
  static MOE_DEVICE uint32_t offset(uint32_t line, uint32_t index) {
    uint32_t swizzle;
    if constexpr (kLineBytes < 128) {
      swizzle = line / (128 / kLineBytes) % (kLineBytes / 16);
    } else if constexpr (sizeof(E) == 4 && !kAlongDepth) {
      swizzle = line % 4 * 2;  // a warp reads two chunks from each of four lines
    } else {
      swizzle = line % 8;
    }
    return line * kLineBytes + (index * sizeof(E) ^ swizzle * 16);
  }
};

template <typename Stored, Precision kPrecisionOf, Layout kLayoutOf, Tile kTileOf>
struct Config {
  using T = Stored;
  static constexpr Precision kPrecision = kPrecisionOf;
  static constexpr Layout kLayout = kLayoutOf;
  static constexpr Tile kTile = kTileOf;
  static constexpr bool kFp8 = kPrecision == Precision::kFp8;
  static constexpr bool kTensorCores = sizeof(T) == 2 || kPrecision == Precision::kTensor;

  static constexpr int kRows = shape_of(kTile).rows, kColumns = shape_of(kTile).columns;
  static constexpr int kDepth = shape_of(kTile).depth_bytes / sizeof(T), kStages = shape_of(kTile).stages;
  static constexpr int kWarpsAcross = kFp8 ? 4 : shape_of(kTile).warps_across;  // fp8 holds two sets of sums
  static constexpr int kThreads = 32 * shape_of(kTile).warps_down * kWarpsAcross;

  // A warp's share, in the 16 x 8 blocks of an mma.
  static constexpr int kBlocksDown = kRows / shape_of(kTile).warps_down / 16,
                       kBlocksAcross = kColumns / kWarpsAcross / 8;
  using Sums = float[kBlocksDown][kBlocksAcross][4];

  using A = SharedTile<T, kRows, kDepth, kLayout != Layout::kOuter>;
  using B = SharedTile<std::conditional_t<kFp8, uint8_t, T>, kColumns, kDepth, kLayout == Layout::kLinear>;
  static constexpr int kStageBytes = A::kBytes + B::kBytes;

  static constexpr int kStagedStride = kColumns + 8;  // of the sums on their way out, which reuse the stages' memory
  static constexpr int kSharedBytes = std::max<int>(kStages * kStageBytes, kRows * kStagedStride * sizeof(T));
  static_assert(kSharedBytes < 99 << 10, "must fit sm_86 and sm_89");

  using Tiles = Scheduler<kLayout, kRows, kColumns>;

  static MOE_DEVICE int warp_row() { return threadIdx.x / 32 / kWarpsAcross * (16 * kBlocksDown); }
  static MOE_DEVICE int warp_column() { return threadIdx.x / 32 % kWarpsAcross * (8 * kBlocksAcross); }

  template <typename Body>
  static MOE_DEVICE void each_sum(Body body) {
    MOE_UNROLL
    for (int i = 0; i < kBlocksDown * kBlocksAcross * 4; ++i) body(i / 4 / kBlocksAcross, i / 4 % kBlocksAcross, i % 4);
  }

  static MOE_DEVICE Span columns_at(const Problem& problem, const Work& work, int place) {
    return gemm::columns_at<kColumns, kColumns / 2>(problem, work, place);
  }
};

}  // namespace moe::gemm::sm80
