// The warpgroup that fills the stages. One thread issues TMA loads. TMA cannot gather, so all 128 copy a gathered
// operand with cp.async, eight to a line, in TMA's swizzle. Either way what lies past an edge arrives as zeros.
#pragma once

#include "cuda/gemm/sm90/config.cuh"
#include "cuda/ptx/tma.cuh"

namespace moe::gemm::sm90 {

// The lines of one box that this thread gathers.
class GatheredLines {
 public:
  MOE_DEVICE void look_up(const Gather& gather, int first_row, int end) {
    MOE_UNROLL
    for (int i = 0; i < kCount; ++i) slots_[i] = gather.slot(first_row + line(i), end);
  }

  MOE_DEVICE void copy(uint32_t box, const Gather& gather, const Rows& rows, int first_column) const {
    const int chunk = threadIdx.x % 8, column = first_column + 8 * chunk;
    const uint16_t* const from = static_cast<const uint16_t*>(rows.data) + column;
    MOE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      ptx::copy_async(box + swizzled(line(i), chunk), from + uint64_t{gather.token(slots_[i])} * uint32_t(rows.width),
                      gather.exists(slots_[i]) && column < rows.width);
    }
  }

 private:
  static constexpr int kCount = kBoxSide * 8 / kWarpgroup;
  static MOE_DEVICE int line(int i) { return threadIdx.x / 8 + i * (kWarpgroup / 8); }

  int slots_[kCount];
};

template <typename C>
class Producer {
 public:
  MOE_DEVICE explicit Producer(const Params& params) : params_(params), problem_(params.problem) {}

  MOE_DEVICE void run() {
    if (warp_ != 0 && !C::gathers(problem_)) return;
    const auto tiles = shared_.tiles(problem_);
    for (uint32_t index = blockIdx.x;; index += gridDim.x) {
      const Work work = tiles.find(index);
      if (!work.exists()) break;
      if constexpr (C::kOuter) {
        load_outer_product(work);
      } else {
        load_ragged_rows(work);
      }
    }
    ptx::commit_copies();
    ptx::await_copies<0>();
  }

 private:
  // Waits for the next stage to be free, and has `by_tma` and `by_gather` fill it.
  template <typename ByTma, typename ByGather>
  MOE_DEVICE void fill(ByTma by_tma, ByGather by_gather) {
    const uint32_t full = shared_.full(cursor_.stage);
    ptx::await_phase(shared_.empty(cursor_.stage), cursor_.parity ^ 1);
    if (warp_ == 0 && ptx::elect_one_lane()) {
      const int boxes = (C::gathers_a(problem_) ? 0 : C::kBoxesOfA) + (C::gathers_b(problem_) ? 0 : C::kBoxesOfB);
      ptx::arrive_expecting(full, boxes * kBoxBytes);
      by_tma(shared_.a(cursor_.stage), shared_.b(cursor_.stage), full);
    }
    if (C::gathers(problem_)) {
      by_gather(shared_.a(cursor_.stage), shared_.b(cursor_.stage));
      ptx::arrive_after_copies(full);
    }
    __syncwarp();  // no lane may fall a whole lap behind
    cursor_.advance();
  }

  MOE_DEVICE void load_ragged_rows(const Work& work) {
    GatheredLines lines[C::kBoxesOfA];
    if (C::gathers(problem_)) {
      MOE_UNROLL
      for (int i = 0; i < C::kBoxesOfA; ++i)
        lines[i].look_up(problem_.gather, work.rows.begin + i * kBoxSide, work.rows.end);
    }
#pragma unroll 1
    for (int depth = 0; depth < work.depth.end; depth += kDepth) {
      fill(
          [&](uint32_t a, uint32_t b, uint32_t full) {
            if (!C::gathers(problem_))
              ptx::load_box(a, params_.a, ragged_box(depth, work.rows.begin, work.rows.end), full);
            MOE_UNROLL
            for (int i = 0; i < C::kBoxesOfB; ++i) {
              const int column = C::columns_at(problem_, work, i * kBoxSide).begin;
              const int4 at = C::kLayout == Layout::kLinear ? int4{depth, column, work.expert, 0}
                                                            : int4{column, depth, work.expert, 0};
              ptx::load_box(b + i * kBoxBytes, params_.b, at, full);
            }
          },
          [&](uint32_t a, uint32_t) {
            MOE_UNROLL
            for (int i = 0; i < C::kBoxesOfA; ++i) lines[i].copy(a + i * kBoxBytes, problem_.gather, problem_.a, depth);
          });
    }
  }

  MOE_DEVICE void load_outer_product(const Work& work) {
    const int a_column = work.rows.begin - work.expert * problem_.a.width, b_column = work.column_tile * C::kColumns;
    const int end = work.depth.end;
    GatheredLines lines;
#pragma unroll 1
    for (int row = work.depth.begin; row < end; row += kDepth) {
      if (C::gathers(problem_)) {
        lines.look_up(problem_.gather, row, end);  // in flight while the stage is awaited
        if (threadIdx.x < kDepth / 32) problem_.gather.prefetch(row + 3 * kDepth + 32 * threadIdx.x, end);
      }
      const auto load_side = [&](uint32_t to, const CUtensorMap& map, int column, int boxes, uint32_t full) {
        MOE_UNROLL
        for (int i = 0; i < boxes; ++i)
          ptx::load_box(to + i * kBoxBytes, map, ragged_box(column + i * kBoxSide, row, end), full);
      };
      const auto gather_side = [&](uint32_t to, const Rows& rows, int column, int boxes) {
        MOE_UNROLL
        for (int i = 0; i < boxes; ++i) lines.copy(to + i * kBoxBytes, problem_.gather, rows, column + i * kBoxSide);
      };
      fill(
          [&](uint32_t a, uint32_t b, uint32_t full) {
            if (!C::gathers_a(problem_)) load_side(a, params_.a, a_column, C::kBoxesOfA, full);
            if (!C::gathers_b(problem_)) load_side(b, params_.b, b_column, C::kBoxesOfB, full);
          },
          [&](uint32_t a, uint32_t b) {
            if (C::gathers_a(problem_)) gather_side(a, problem_.a, a_column, C::kBoxesOfA);
            if (C::gathers_b(problem_)) gather_side(b, problem_.b, b_column, C::kBoxesOfB);
          });
    }
  }

  const Params& params_;
  const Problem& problem_;
  const SharedMemory<C> shared_;
  const int warp_ = warp_index();
  Cursor<C::kStages> cursor_;
};

}  // namespace moe::gemm::sm90
