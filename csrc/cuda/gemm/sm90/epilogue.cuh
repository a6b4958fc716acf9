// One consumer warp's epilogue. It takes its sums a piece of 16 x 64 at a time through two buffers of its own, so it
// waits for no other warp, and the last TMA stores are still under way when the next tile begins.
#pragma once

#include "cuda/gemm/epilogue.cuh"
#include "cuda/gemm/sm90/config.cuh"
#include "cuda/ptx/tma.cuh"

namespace moe::gemm::sm90 {

template <typename C>
class WarpEpilogue {
  using T = typename C::T;
  using Gradient = ActivationGradient<T>;
  static constexpr int kAcross = C::kBoxesOfB, kPieces = C::kSlabs * kAcross;
  static constexpr int kRowsAtOnce = 4;  // eight lanes to a row of a piece
  static_assert(kAcross % 2 == 0, "a piece and the next use different buffers, and are gate and up of each other");

 public:
  // Made before the main loop, which hides the loads that this starts. `warp` counts the consumers' warps.
  MOE_DEVICE WarpEpilogue(const Params& params, const Work& work, int warp)
      : params_(params),
        problem_(params.problem),
        work_(work),
        staging_(SharedMemory<C>().staging(warp)),
        first_row_(work.rows.begin + warp % C::kWarpsOfTile * kPieceRows) {
    if constexpr (C::kEpilogue == Epilogue::kActivationGradient) prefetch();
  }

  MOE_DEVICE void run(const typename C::Sums& sums) const {
    Pre<T> next_pre;
    if constexpr (C::kEpilogue == Epilogue::kActivationGradient) next_pre = gradient_share(0, 0).load_pre();

    // Rolled, to hold one copy of the activations' code.
#pragma unroll 1
    for (int piece = 0; piece < kPieces && row_of(piece) < work_.rows.end; ++piece) {
      if (stores_sums()) ptx::await_store_sources<1>();
      __syncwarp();
      MOE_UNROLL
      for (int i = 0; i < kPieces; ++i) {
        if (i == piece) stage(sums[i / kAcross] + i % kAcross * 32, buffer(i));
      }
      if (stores_sums()) ptx::fence_for_tma();
      __syncwarp();
      if (stores_sums() && lane_index() == 0) store(piece);
      if constexpr (C::kEpilogue == Epilogue::kActivate) activate(piece);
      if constexpr (C::kEpilogue == Epilogue::kActivationGradient) activation_gradient(piece, next_pre);
    }
  }

 private:
  MOE_DEVICE bool stores_sums() const {
    return C::kEpilogue == Epilogue::kStore || (C::kEpilogue == Epilogue::kActivate && problem_.pre);
  }
  MOE_DEVICE int row_of(uint32_t piece) const { return first_row_ + piece / kAcross * kBoxSide; }
  MOE_DEVICE uint32_t buffer(uint32_t piece) const { return staging_ + piece % 2 * kPieceBytes; }

  // Of a piece in a matrix in which `merged` neighbouring pieces make one.
  MOE_DEVICE int column_of(uint32_t piece, uint32_t merged = 1) const {
    return (work_.column_tile * kAcross + piece % kAcross) / merged * kBoxSide;
  }

  // `place` counts columns from the start of the buffer of `piece`, and may run on into the next.
  MOE_DEVICE Eight<T> staged(int piece, int row, uint32_t place) const {
    const uint32_t at = buffer(piece + place / kBoxSide) + swizzled(row, place % kBoxSide / 8);
    return Eight<T>::load(static_cast<const T*>(__cvta_shared_to_generic(at)));
  }

  static MOE_DEVICE void stage(const float* sums, uint32_t to) {
    MOE_UNROLL
    for (int i = 0; i < 4; ++i) {
      uint32_t matrices[4];
      MOE_UNROLL
      for (int m = 0; m < 4; ++m) matrices[m] = pack_pair<T>(sums[8 * i + 2 * m], sums[8 * i + 2 * m + 1]);
      ptx::store_matrices(to + swizzled(lane_index() % 16, 2 * i + lane_index() / 16), matrices);
    }
  }

  MOE_DEVICE void store(int piece) const {
    const bool halves = C::kEpilogue == Epilogue::kActivate && problem_.pairs_halves();
    const int4 at = ragged_box(halves ? column_of(piece, 2) : column_of(piece), row_of(piece), work_.rows.end);
    ptx::store_box(params_.stored[halves ? piece % 2 : 0], at, buffer(piece));
    ptx::commit_stores();
  }

  MOE_DEVICE void activate(int piece) const {
    const Gating gating = problem_.activation.gating;
    const bool gated = gating != Gating::kNone;
    if (gated && piece % 2 == 0) return;
    const int place = lane_index() % 8 * 8, column = (gated ? column_of(piece, 2) : column_of(piece)) + place;
    const int first = pre_columns(gating, kBoxSide, place, false).begin;
    const int second = pre_columns(gating, kBoxSide, place, true).begin;
    const int rows = min(kPieceRows, work_.rows.end - row_of(piece));
#pragma unroll 1
    for (int row = lane_index() / 8; row < rows; row += kRowsAtOnce) {
      store_activation<T>(problem_, true, row_of(piece) + row, column,
                          {staged(piece - gated, row, first), staged(piece - gated, row, second)});
    }
  }

  // Lane i takes the i-th of this warp's rows: it reads the routing weight, and calls the pre-activation into L2.
  MOE_DEVICE void prefetch() {
    const int row = row_of(lane_index() / kPieceRows % C::kSlabs * kAcross) + lane_index() % kPieceRows;
    routing_weight_ = Gradient::routing_weight(problem_, row, work_.rows.end);
    if (row >= work_.rows.end || lane_index() >= C::kSlabs * kPieceRows) return;
    const Gating gating = problem_.activation.gating;
    const int n = problem_.weights.outputs;
    const T* const line = static_cast<const T*>(problem_.pre) + int64_t{row} * (n * problem_.activation.inputs());
#pragma unroll 1
    for (int i = 0; i < 2 * kAcross; ++i) {
      const Span columns = pre_columns(gating, n, column_of(i / 2) + i % 2 * kBoxSide / 2, i % 2);
      if (columns.size() > 0) ptx::prefetch_to_l2(line + columns.begin);
    }
  }

  // This lane's eight columns in four rows of a piece, from row `first` on.
  MOE_DEVICE Gradient gradient_share(int piece, int first) const {
    return {problem_, true, row_of(piece) + first + lane_index() / 8, piece < kPieces ? work_.rows.end : 0,
            column_of(piece) + lane_index() % 8 * 8};
  }

  MOE_DEVICE void activation_gradient(int piece, Pre<T>& next_pre) const {
#pragma unroll 1
    for (int first = 0; first < kPieceRows; first += kRowsAtOnce) {
      const Pre<T> pre = next_pre;
      const uint32_t next = first + kRowsAtOnce;
      next_pre = gradient_share(piece + next / kPieceRows, next % kPieceRows).load_pre();
      const int row = first + lane_index() / 8;
      const float weight = __shfl_sync(kAllLanes, routing_weight_, piece / kAcross * kPieceRows + row);
      gradient_share(piece, first).store(pre, staged(piece, row, lane_index() % 8 * 8), weight);
    }
  }

  const Params& params_;
  const Problem& problem_;
  const Work work_;
  const uint32_t staging_;
  const int first_row_;
  float routing_weight_ = 0;
};

}  // namespace moe::gemm::sm90
