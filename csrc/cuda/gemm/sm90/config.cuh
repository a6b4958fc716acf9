// The compile-time shape of a Hopper kernel, its parameters, and its shared memory.
#pragma once

#include "cuda/gemm/sm90/tensor_map.cuh"
#include "cuda/ptx/barrier.cuh"
#include "cuda/ptx/copy.cuh"

namespace moe::gemm::sm90 {

inline constexpr int kWarpgroup = 128, kConsumerWarps = 8, kThreads = 3 * kWarpgroup;
inline constexpr int kDepth = kBoxSide;                  // of a stage
inline constexpr int kBoxBytes = kBoxSide * kLineBytes;  // every operand of a stage is made of these
inline constexpr int kPieceRows = 16, kPieceBytes = kPieceRows * kLineBytes;  // a warp's unit in the epilogue

struct Params {
  CUtensorMap a, b;
  CUtensorMap out;
  CUtensorMap pre[2];  // all of it, or its gate and up halves
  Problem problem;
};

template <typename Stored, Layout kLayoutOf, Tile kTile, Epilogue kEpilogueOf>
struct Config {
  using T = Stored;
  static constexpr Layout kLayout = kLayoutOf;
  static constexpr Epilogue kEpilogue = kEpilogueOf;
  static constexpr bool kOuter = kLayout == Layout::kOuter;

  static constexpr int kRows = shape_of(kTile).rows, kColumns = shape_of(kTile).columns;
  static constexpr int kBoxesOfA = kRows / kBoxSide, kBoxesOfB = kColumns / kBoxSide;
  static constexpr int kStageBytes = (kBoxesOfA + kBoxesOfB) * kBoxBytes;
  static_assert(shape_of(kTile).depth_bytes == kLineBytes);

  // Cooperating consumers each take a slab of 64 rows of one tile. In ping-pong each takes whole tiles in turn.
  static constexpr int kWarpsOfTile = shape_of(kTile).warps_down;
  static constexpr bool kPingPong = kWarpsOfTile < kConsumerWarps;
  static constexpr int kSlabs = kRows / (kWarpsOfTile * kPieceRows);
  using Sums = float[kSlabs][kColumns / 2];

  static constexpr int kAlignment = 1024, kBarrierBytes = 256, kStagingBytes = kConsumerWarps * 2 * kPieceBytes;
  static constexpr int kMostSorted = 512, kOtherBytes = kAlignment + kStagingBytes + kBarrierBytes + 2 * kMostSorted;
  static constexpr int kStages = ((227 << 10) - kOtherBytes) / kStageBytes;
  static constexpr int kSharedBytes = kStages * kStageBytes + kOtherBytes;

  using Tiles = Scheduler<kLayout, kRows, kColumns>;

  // The experts' two fused products read tokens, and the plain ones rows. An outer product may gather either side.
  static MOE_DEVICE bool gathers_a(const Problem& problem) {
    return kOuter ? problem.a.gathered : kEpilogue != Epilogue::kStore;
  }
  static MOE_DEVICE bool gathers_b(const Problem& problem) { return kOuter && problem.b.gathered; }
  static MOE_DEVICE bool gathers(const Problem& problem) { return gathers_a(problem) || gathers_b(problem); }

  static MOE_DEVICE Span columns_at(const Problem& problem, const Work& work, int place) {
    return gemm::columns_at<kColumns, kBoxSide>(problem, work, place);
  }
};

// The stages, then two pieces of staging for each consumer warp, the barriers, and an outer product's order of experts.
template <typename C>
class SharedMemory {
 public:
  MOE_DEVICE SharedMemory() {
    extern __shared__ char unaligned[];
    base_ = ceil_div(ptx::shared_address(unaligned), C::kAlignment) * C::kAlignment;  // the swizzle follows addresses
  }

  MOE_DEVICE uint32_t a(int stage) const { return base_ + stage * C::kStageBytes; }
  MOE_DEVICE uint32_t b(int stage) const { return a(stage) + C::kBoxesOfA * kBoxBytes; }
  MOE_DEVICE uint32_t staging(int warp) const { return a(C::kStages) + warp * 2 * kPieceBytes; }

  MOE_DEVICE uint32_t full(int stage) const { return staging(kConsumerWarps) + 8 * stage; }
  MOE_DEVICE uint32_t empty(int stage) const { return full(C::kStages + stage); }
  MOE_DEVICE uint32_t turn(int consumer) const { return empty(C::kStages + consumer); }

  // By one thread, before a block barrier.
  MOE_DEVICE void init_barriers(const Problem& problem) const {
    for (int stage = 0; stage < C::kStages; ++stage) {
      ptx::init_barrier(full(stage), C::gathers(problem) ? 1 + kWarpgroup : 1);
      ptx::init_barrier(empty(stage), C::kWarpsOfTile);
    }
    for (int consumer = 0; consumer < 2; ++consumer) ptx::init_barrier(turn(consumer), C::kWarpsOfTile);
    ptx::fence_barrier_init();
  }

  // Null where the experts stay in their order.
  MOE_DEVICE uint16_t* experts_by_length(const Problem& problem) const {
    if (!C::kOuter || problem.groups.num_experts > C::kMostSorted) return nullptr;
    return static_cast<uint16_t*>(__cvta_shared_to_generic(full(0) + C::kBarrierBytes));
  }

  MOE_DEVICE typename C::Tiles tiles(const Problem& problem) const {
    if constexpr (C::kOuter) {
      return typename C::Tiles(problem, experts_by_length(problem));
    } else {
      return typename C::Tiles(problem);
    }
  }

 private:
  uint32_t base_;
};

// A place in the ring of stages, and the parity of the lap.
template <int kStages>
struct Cursor {
  uint32_t stage = 0, parity = 0;

  MOE_DEVICE void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }

  MOE_DEVICE void skip(uint32_t steps) {
    parity ^= (stage + steps) / kStages % 2;
    stage = (stage + steps) % kStages;
  }
};

}  // namespace moe::gemm::sm90
