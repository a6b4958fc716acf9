// One of the two warpgroups that multiply. In ping-pong they take turns at the tensor cores, so that one's epilogue
// runs during the other's main loop.
#pragma once

#include "cuda/gemm/sm90/epilogue.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace moe::gemm::sm90 {

// Of the operand that starts at a box, for the `slice`-th 16 values of the depth.
template <bool kAlongDepth>
MOE_DEVICE uint64_t descriptor(uint32_t box, int slice) {
  constexpr uint32_t kSliceBytes = kAlongDepth ? 32 : 16 * kLineBytes;
  constexpr uint64_t kBetweenBoxes = kBoxBytes / 16, kBetweenEightLines = 8 * kLineBytes / 16, kSwizzle128 = 1;
  const uint32_t low = (box & 0x3ffff) / 16 + slice * kSliceBytes / 16 + (kBetweenBoxes << 16);
  return low | kBetweenEightLines << 32 | kSwizzle128 << 62;
}

template <typename C>
class Consumer {
  using T = typename C::T;

 public:
  MOE_DEVICE explicit Consumer(const Params& params) : params_(params), problem_(params.problem) {}

  MOE_DEVICE void run() {
    const auto tiles = shared_.tiles(problem_);
    const int consumer = warp_ / 4;
    uint32_t index = blockIdx.x + (C::kPingPong ? consumer * gridDim.x : 0), turn_parity = consumer == 0;
    if (C::kPingPong && consumer == 1) skip_others_stages();

    for (Work work = tiles.find(index); work.exists();) {
      typename C::Sums sums;
      start_sums(work, sums);
      pin(sums);
      const WarpEpilogue<C> epilogue(params_, work, warp_);
      if constexpr (C::kPingPong) ptx::await_phase(shared_.turn(consumer), turn_parity);

      const auto find_next = [&] {
        if constexpr (C::kPingPong) arrive_as_warp(shared_.turn(1 - consumer));
        index += C::kPingPong ? 2 * gridDim.x : gridDim.x;
        work = tiles.find(index);
      };
      // An expert's last tile may leave a slab empty.
      const int steps = ceil_div(uint32_t(work.depth.size()), kDepth);
      if (steps == 0 || (!C::kPingPong && work.rows.size() <= consumer * kBoxSide)) {
        let_pass(steps);
        find_next();
      } else if (C::kPingPong && work.rows.size() <= kBoxSide) {
        multiply<1>(steps, sums, find_next);
      } else {
        multiply<C::kSlabs>(steps, sums, find_next);
      }

      if constexpr (C::kPingPong) {
        turn_parity ^= 1;
        skip_others_stages();
      }
      epilogue.run(sums);
    }
    ptx::await_stores();
  }

 private:
  // Spare rows take no stages, but only spare rows follow them.
  MOE_DEVICE void skip_others_stages() {
    static_assert(!C::kPingPong || !C::kOuter, "the other consumer's tile must have a known depth");
    cursor_.skip(ceil_div(uint32_t(problem_.a.width), kDepth));
  }

  MOE_DEVICE void start_sums(const Work& work, typename C::Sums& sums) const {
    const auto set_column = [&](int i, float value) {
      MOE_UNROLL
      for (int slab = 0; slab < C::kSlabs; ++slab)
        sums[slab][i / 2 * 4 + i % 2] = sums[slab][i / 2 * 4 + i % 2 + 2] = value;
    };
    MOE_UNROLL
    for (int i = 0; i < C::kColumns / 4; ++i) set_column(i, 0);
    constexpr bool kMayHaveBias = !C::kOuter && C::kEpilogue != Epilogue::kActivationGradient;
    MOE_UNROLL
    for (int box = 0; box < C::kBoxesOfB; ++box) {
      if (!has_bias(problem_, work) || !kMayHaveBias) break;
      const Span columns = C::columns_at(problem_, work, box * kBoxSide + lane_index() % 4 * 2);
      MOE_UNROLL
      for (int i = 0; i < 16; ++i) {
        set_column(16 * box + i, bias_of<T>(problem_, work, {columns.begin + i / 2 * 8 + i % 2, columns.end}));
      }
    }
  }

  MOE_DEVICE void arrive_as_warp(uint32_t barrier) const {
    __syncwarp();
    if (lane_index() == 0) ptx::arrive(barrier);
  }

  MOE_DEVICE void let_pass(int steps) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, cursor_.advance()) {
      ptx::await_phase(shared_.full(cursor_.stage), cursor_.parity);
      arrive_as_warp(shared_.empty(cursor_.stage));
    }
  }

  // One step's wgmmas stay in flight while the next are issued, so a stage is released a step late. The last step's
  // hide `meanwhile`.
  template <int kLiveSlabs, typename Meanwhile>
  MOE_DEVICE void multiply(int steps, typename C::Sums& sums, Meanwhile meanwhile) {
    const int first_slab = C::kPingPong ? 0 : warp_ / 4;
    uint32_t previous = 0;
    int step = 0;
#pragma unroll 1
    do {  // a loop that might be skipped makes ptxas serialise the wgmmas
      ptx::await_phase(shared_.full(cursor_.stage), cursor_.parity);
      const uint32_t a = shared_.a(cursor_.stage) + first_slab * kBoxBytes, b = shared_.b(cursor_.stage);
      ptx::begin_wgmma();
      MOE_UNROLL
      for (int slice = 0; slice < kDepth / 16; ++slice) {
        MOE_UNROLL
        for (int slab = 0; slab < kLiveSlabs; ++slab) {
          ptx::wgmma<T, C::kOuter, C::kLayout != Layout::kLinear>(sums[slab],
                                                                  descriptor<!C::kOuter>(a + slab * kBoxBytes, slice),
                                                                  descriptor<C::kLayout == Layout::kLinear>(b, slice));
        }
      }
      ptx::commit_wgmma();
      ptx::await_wgmma<1>();
      if (step > 0) arrive_as_warp(shared_.empty(previous));
      previous = cursor_.stage;
      cursor_.advance();
    } while (++step < steps);
    meanwhile();
    ptx::await_wgmma<0>();
    pin(sums);
    arrive_as_warp(shared_.empty(previous));
  }

  static MOE_DEVICE void pin(typename C::Sums& sums) {
    MOE_UNROLL
    for (int i = 0; i < C::kSlabs * C::kColumns / 2; ++i) ptx::pin(sums[i / (C::kColumns / 2)][i % (C::kColumns / 2)]);
  }

  const Params& params_;
  const Problem& problem_;
  const SharedMemory<C> shared_;
  const int warp_ = warp_index() - kWarpgroup / 32;
  Cursor<C::kStages> cursor_;
};

}  // namespace moe::gemm::sm90
