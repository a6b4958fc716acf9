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

  // Most models use SwiGLU, so it has code of its own, free of the branches that choose an activation.
  MOE_DEVICE void run(const typename C::Sums& sums) const {
    if (first_row_ >= work_.rows.end) return;
    const bool swiglu = problem_.activation == swiglu_activation();
    if constexpr (C::kEpilogue == Epilogue::kActivationGradient) {
      swiglu ? activation_gradient(sums, swiglu_activation()) : activation_gradient(sums, problem_.activation);
    } else if constexpr (C::kEpilogue == Epilogue::kActivate) {
      swiglu ? activate_in_registers(sums) : activate(sums);
    } else {
      each_piece(sums, true, [&](int piece) { store(params_.out, piece, column_of(piece), piece); });
    }
  }

 private:
  static constexpr int kPairs = kPieceRows * kBoxSide / 64;  // of a piece's values, in each lane
  using Piece = uint32_t[kPairs];

  static MOE_DEVICE constexpr Activation swiglu_activation() { return {Curve::kSwish, Gating::kHalves}; }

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

  static MOE_DEVICE void round(const typename C::Sums& sums, int piece, Piece& to) {
    const float* const from = sums[piece / kAcross] + piece % kAcross * 2 * kPairs;
    MOE_UNROLL
    for (int i = 0; i < kPairs; ++i) to[i] = pack_pair<T>(from[2 * i], from[2 * i + 1]);
  }

  // Runs `write`, which fills a buffer. If `for_tma`, the buffer is not the one that the last store reads.
  template <typename Write>
  static MOE_DEVICE void refill(bool for_tma, Write write) {
    if (for_tma) ptx::await_store_sources<1>();
    __syncwarp();
    write();
    if (for_tma) ptx::fence_for_tma();
    __syncwarp();
  }

  MOE_DEVICE void stage(const Piece& values, int to) const {
    MOE_UNROLL
    for (int i = 0; i < kPairs / 4; ++i) {
      ptx::store_matrices(buffer(to) + swizzled(lane_index() % 16, 2 * i + lane_index() / 16),
                          {values[4 * i], values[4 * i + 1], values[4 * i + 2], values[4 * i + 3]});
    }
  }

  // Registers have no run-time index, so each piece has a branch.
  template <int kPiece = 0>
  MOE_DEVICE void stage_piece(const typename C::Sums& sums, int piece) const {
    if constexpr (kPiece + 1 < kPieces) {
      if (piece != kPiece) return stage_piece<kPiece + 1>(sums, piece);
    }
    Piece values;
    round(sums, kPiece, values);
    stage(values, kPiece);
  }

  // Sends the buffer of `from` to the rows of `piece`.
  MOE_DEVICE void store(const CUtensorMap& map, int piece, int column, int from) const {
    if (lane_index() != 0) return;
    ptx::store_box(map, ragged_box(column, row_of(piece), work_.rows.end), buffer(from));
    ptx::commit_stores();
  }

  // Calls body(piece) with each piece in its buffer. The loop is rolled, to hold one copy of the activations' code.
  template <typename Body>
  MOE_DEVICE void each_piece(const typename C::Sums& sums, bool for_tma, Body body) const {
#pragma unroll 1
    for (int piece = 0; piece < kPieces && row_of(piece) < work_.rows.end; ++piece) {
      refill(for_tma, [&] { stage_piece(sums, piece); });
      body(piece);
    }
  }

  MOE_DEVICE void activate(const typename C::Sums& sums) const {
    const Gating gating = problem_.activation.gating;
    const bool gated = gating != Gating::kNone, halves = problem_.pairs_halves();
    const int place = lane_index() % 8 * 8;
    const int first = pre_columns(gating, kBoxSide, place, false).begin;
    const int second = pre_columns(gating, kBoxSide, place, true).begin;
    each_piece(sums, problem_.pre, [&](int piece) {
      if (problem_.pre) {
        store(params_.pre[halves ? piece % 2 : 0], piece, halves ? column_of(piece, 2) : column_of(piece), piece);
      }
      if (gated && piece % 2 == 0) return;
      const int column = (gated ? column_of(piece, 2) : column_of(piece)) + place;
      const int rows = min(kPieceRows, work_.rows.end - row_of(piece));
#pragma unroll 1
      for (int row = lane_index() / 8; row < rows; row += kRowsAtOnce) {
        store_activation<T>(problem_, true, row_of(piece) + row, column,
                            {staged(piece - gated, row, first), staged(piece - gated, row, second)});
      }
    });
  }

  // A lane holds a column's gate and its up at the same place in neighbouring pieces. The buffers take strict turns.
  MOE_DEVICE void activate_in_registers(const typename C::Sums& sums) const {
    MOE_UNROLL
    for (int piece = 0; piece < kPieces; piece += 2) {
      const auto send = [&](const CUtensorMap& map, const Piece& values, int turn) {
        refill(true, [&] { stage(values, piece / 2 + turn); });
        store(map, piece, column_of(piece, 2), piece / 2 + turn);
      };
      Piece gate, up, activated;
      round(sums, piece, gate);
      round(sums, piece + 1, up);
      if (problem_.pre) {
        send(params_.pre[0], gate, 0);
        send(params_.pre[1], up, 1);
      }
      MOE_UNROLL
      for (int i = 0; i < kPairs; ++i) {
        const float2 gates = unpack_pair<T>(gate[i]), ups = unpack_pair<T>(up[i]);
        Activated<float> out[2];
        moe::activate(swiglu_activation(), {gates.x, gates.y}, {ups.x, ups.y}, out);
        activated[i] = pack_pair<T>(out[0].value, out[1].value);
      }
      send(params_.out, activated, 2);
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

  MOE_DEVICE void activation_gradient(const typename C::Sums& sums, const Activation& activation) const {
    // This lane's eight columns in four rows of a piece, from row `first` on.
    const auto share = [&](int piece, int first) {
      return Gradient(problem_, activation, true, row_of(piece) + first + lane_index() / 8,
                      piece < kPieces ? work_.rows.end : 0, column_of(piece) + lane_index() % 8 * 8);
    };
    Pre<T> next_pre = share(0, 0).load_pre();
    each_piece(sums, false, [&](int piece) {
#pragma unroll 1
      for (int first = 0; first < kPieceRows; first += kRowsAtOnce) {
        const Pre<T> pre = next_pre;
        const uint32_t next = first + kRowsAtOnce;
        next_pre = share(piece + next / kPieceRows, next % kPieceRows).load_pre();
        const int row = first + lane_index() / 8;
        const float weight = __shfl_sync(kAllLanes, routing_weight_, piece / kAcross * kPieceRows + row);
        share(piece, first).store(pre, staged(piece, row, lane_index() % 8 * 8), weight);
      }
    });
  }

  const Params& params_;
  const Problem& problem_;
  const Work work_;
  const uint32_t staging_;
  const int first_row_;
  float routing_weight_ = 0;
};

}  // namespace moe::gemm::sm90
