// Numbers the tiles of a problem, from offsets that only the device knows. All lanes of a warp make each call together.
#pragma once

#include "cuda/collective.cuh"
#include "cuda/gemm/problem.cuh"

namespace moe::gemm {

struct Span {
  int begin, end;

  MOE_DEVICE int size() const { return end - begin; }
};

// An expert's rows, inside the tensor whatever the offsets hold.
MOE_DEVICE Span clamped_group(const Groups& groups, int expert) {
  const int begin = min(max(groups.offsets[expert], 0), groups.num_rows);
  return {begin, min(max(groups.offsets[expert + 1], begin), groups.num_rows)};
}

struct Work {
  int expert;
  int column_tile;
  Span rows;   // of the output, from the tile's first to the expert's last. Empty past the last tile.
  Span depth;  // the reduction: columns of `a`, or in an outer product rows. Empty for spare rows.

  MOE_DEVICE bool exists() const { return rows.end > rows.begin; }
};

// Walks a grid of tiles down bands of a few row tiles, so that the blocks that run together share operands in L2.
// Returns (row tile, column tile).
MOE_DEVICE int2 banded_order(uint32_t index, uint32_t row_tiles, uint32_t column_tiles) {
  constexpr uint32_t kBand =
      8;  // the last one takes up to half as many again, which would not repay a pass of their own
  const uint32_t last = (max(row_tiles, kBand) - kBand / 2 - 1) / kBand * kBand;
  const uint32_t first = min(index / (kBand * column_tiles) * kBand, last);
  const uint32_t height = first == last ? row_tiles - first : kBand;
  const uint32_t within = index - first * column_tiles;
  return make_int2(first + within % height, within / height);
}

// Tiles in the order of their experts, then those of the spare rows. If the offsets are not valid, all rows are spare.
template <int kRows, int kColumns>
class RowScheduler {
 public:
  // Enough for any offsets.
  static int64_t most_tiles(const Problem& problem) {
    const int64_t rows = problem.groups.num_rows, groups = problem.groups.num_experts + problem.zero_spare_rows;
    return (rows + std::min(groups, rows) * (kRows - 1)) / kRows * ceil_div(problem.columns(), kColumns);
  }

  MOE_DEVICE explicit RowScheduler(const Problem& problem) : problem_(problem) {
    constexpr int kInFlight = 8;
    const Groups& groups = problem.groups;
    routed_rows_ = __ldcg(groups.offsets + groups.num_experts);
    bool valid = __ldcg(groups.offsets) == 0 && routed_rows_ <= groups.num_rows;
    int tiles = 0;
    for (int first = 0; first * 32 < groups.num_experts; first += kInFlight) {
      Span spans[kInFlight];
      MOE_UNROLL
      for (int i = 0; i < kInFlight; ++i) spans[i] = lane_group(first + i);
      MOE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        valid &= spans[i].begin <= spans[i].end;
        const int chunk_tiles = __reduce_add_sync(kAllLanes, row_tiles(spans[i]));
        if ((first + i) >> run_shift() == lane_index()) tiles += chunk_tiles;
      }
    }
    if (!__all_sync(kAllLanes, valid)) tiles = routed_rows_ = 0;
    tiles_through_ = scan_warp(tiles);
  }

  MOE_DEVICE Work find(uint32_t index) const {
    const uint32_t column_tiles = ceil_div(uint32_t(problem_.columns()), kColumns);
    const int row_tile = index / column_tiles;
    const int run = __popc(__ballot_sync(kAllLanes, tiles_through_ <= row_tile));
    int before = run == 0 ? 0 : __shfl_sync(kAllLanes, tiles_through_, run - 1);

    Work work = {0, 0, {routed_rows_, problem_.groups.num_rows}, {0, 0}};
    if (run < 32) {
      int chunk = run << run_shift(), through, passed;
      Span span;
      for (;; ++chunk) {
        span = lane_group(chunk);
        through = before + scan_warp(row_tiles(span));
        passed = __popc(__ballot_sync(kAllLanes, through <= row_tile));
        if (passed < 32) break;
        before = __shfl_sync(kAllLanes, through, 31);
      }
      work.expert = chunk * 32 + passed;
      work.rows = {__shfl_sync(kAllLanes, span.begin, passed), __shfl_sync(kAllLanes, span.end, passed)};
      work.depth.end = problem_.a.width;
      before = __shfl_sync(kAllLanes, through, passed) - row_tiles(work.rows);
    } else if (!problem_.zero_spare_rows || row_tile >= before + row_tiles(work.rows)) {
      return {};
    }
    const int2 tile = banded_order(index - before * column_tiles, row_tiles(work.rows), column_tiles);
    work.rows.begin += tile.x * kRows;
    work.column_tile = tile.y;
    return work;
  }

 private:
  static MOE_DEVICE int row_tiles(Span span) { return ceil_div(uint32_t(span.end) - uint32_t(span.begin), kRows); }

  // A chunk is 32 experts, one a lane. A run is 2^shift chunks, and there are at most 32 runs.
  static_assert(kMaxExperts <= 32 * 32 * 4);
  MOE_DEVICE int run_shift() const { return problem_.groups.num_experts > 32 * 32 ? 2 : 0; }

  // Read past L1, which need not be fresh in a kernel that has not yet awaited the previous one.
  MOE_DEVICE Span lane_group(int chunk) const {
    const int expert = chunk * 32 + lane_index();
    if (expert >= problem_.groups.num_experts) return {0, 0};
    return {__ldcg(problem_.groups.offsets + expert), __ldcg(problem_.groups.offsets + expert + 1)};
  }

  const Problem& problem_;
  int routed_rows_;
  int tiles_through_;  // in lane i, the row tiles of runs 0 to i
};

// Every expert has the same tiles. The output is one matrix, with a.width rows for each expert.
template <int kRows, int kColumns>
class OuterScheduler {
 public:
  static int64_t most_tiles(const Problem& problem) {
    return int64_t{problem.groups.num_experts} * ceil_div(problem.a.width, kRows) * ceil_div(problem.b.width, kColumns);
  }

  // A tile's cost is its expert's rows, so persistent blocks finish together only if they take the experts from the
  // longest down, each round of tiles in the opposite direction to the last. `by_length` is null for the plain order.
  MOE_DEVICE explicit OuterScheduler(const Problem& problem, const uint16_t* by_length = nullptr)
      : problem_(problem), by_length_(by_length) {}

  // By the whole block, before a barrier.
  static MOE_DEVICE void sort_by_length(const Groups& groups, uint16_t* by_length) {
    for (int expert = threadIdx.x; expert < groups.num_experts; expert += blockDim.x) {
      const int length = clamped_group(groups, expert).size();
      int rank = 0;
#pragma unroll 8
      for (int other = 0; other < groups.num_experts; ++other) {
        rank += clamped_group(groups, other).size() + (other < expert) > length;
      }
      by_length[rank] = expert;
    }
  }

  // For persistent blocks, `index` is the block's own plus a multiple of their number.
  MOE_DEVICE Work find(uint32_t index) const {
    if (by_length_ && index / gridDim.x % 2 == 1) index += gridDim.x - 1 - 2 * blockIdx.x;
    const uint32_t height = problem_.a.width;
    const uint32_t row_tiles = ceil_div(height, kRows), column_tiles = ceil_div(uint32_t(problem_.b.width), kColumns);
    const int rank = index / (row_tiles * column_tiles);
    if (rank >= problem_.groups.num_experts) return {};
    const int2 tile = banded_order(index - rank * row_tiles * column_tiles, row_tiles, column_tiles);
    const int expert = by_length_ ? by_length_[rank] : rank, first = expert * height;
    return {expert, tile.y, {first + tile.x * kRows, first + int(height)}, clamped_group(problem_.groups, expert)};
  }

 private:
  const Problem& problem_;
  const uint16_t* by_length_;
};

// Which axis of each operand is contiguous.
enum class Layout {
  kLinear,      // ragged rows: the reduction, in both
  kTransposed,  // ragged rows: the reduction in `a`, the outputs in the weights
  kOuter,       // the reduction in neither
};

template <Layout kLayout, int kRows, int kColumns>
using Scheduler =
    std::conditional_t<kLayout == Layout::kOuter, OuterScheduler<kRows, kColumns>, RowScheduler<kRows, kColumns>>;

// Calls body.template operator()<kLayout>().
template <typename Body>
void with_layout(const Problem& problem, Body body) {
  if (problem.outer()) return body.template operator()<Layout::kOuter>();
  if (problem.weights.transposed) return body.template operator()<Layout::kTransposed>();
  body.template operator()<Layout::kLinear>();
}

// The columns of the sums from the one that stands at `place` in a tile, up to the end of its half or of the matrix.
// Where the tile pairs halves, pieces of kPiece columns come from the gate and from up in turn.
template <int kColumns, int kPiece>
MOE_DEVICE Span columns_at(const Problem& problem, const Work& work, uint32_t place) {
  if (!problem.pairs_halves()) return {int(work.column_tile * kColumns + place), problem.columns()};
  const int half = problem.out_width(), start = place / kPiece % 2 * half;
  return {int(start + work.column_tile * (kColumns / 2) + place / (2 * kPiece) * kPiece + place % kPiece),
          start + half};
}

}  // namespace moe::gemm
