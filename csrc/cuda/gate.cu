// The gate, in one pass over the logits. A block takes a tile of one loss group, and a team a token; see cuda/row.cuh.
// A second launch adds the tiles' sums in a fixed order, and a lone tile does that itself. A grid barrier instead would
// need every multiprocessor at once, and so wait for any collective that runs beside it.
#include <algorithm>

#include "common/gate_forward.h"
#include "cuda/collective.cuh"
#include "cuda/row.cuh"

namespace moe {
namespace {

struct Arguments : GateParams {
  RowLayout layout;
  TileSums sums;  // without tables for a lone tile, whose sums stay in shared memory
  int tile_tokens;
  float* balances;    // [blocks of the second launch]
  int32_t* arrivals;  // of those blocks; the first launch zeroes it
};

// The lanes that share out `count` tiles.
MOE_INLINE int lanes_for(int count) { return count <= 4 ? 1 : count <= 32 ? kRowThreads / 32 : 32; }

using ColumnTeam = SpreadTeam<kRowThreads>;  // a warp reads neighbouring columns of a table

// Calls body(item, present) in all lanes of one team of the grid for each item below `count`.
template <typename Body>
MOE_DEVICE void for_each_in_teams(const ColumnTeam& team, int64_t count, Body body) {
  for (int64_t first = blockIdx.x * team.count(); first < count; first += gridDim.x * team.count()) {
    body(min(first + team.index(), count - 1), first + team.index() < count);
  }
}

template <typename Row>
MOE_DEVICE void gate_tile(const Arguments& args, const TileSums& sums, int tile, int32_t* shared) {
  const SumColumns columns(args);
  const int group = tile / sums.tiles_per_group;
  const int begin = group * args.group_tokens + tile % sums.tiles_per_group * args.tile_tokens;
  const int end = min(begin + args.tile_tokens, (group + 1) * args.group_tokens);

  Row row(args.logits, args.layout, shared);
  RunningSums<float> running = {shared + args.layout.shared_words()};
  row.each([&](int i) { row.sums[i] = 0; });
  for (int column = threadIdx.x; column < columns.num_ints(); column += kRowThreads) running.counters[column] = 0;
  __syncthreads();
  for (int first = begin; first < end; first += args.layout.rows) {
    if (row.seek(first, end)) gate_row(args, row, running);
  }

  const int tokens = __reduce_add_sync(kAllLanes, running.tokens), picks = __reduce_add_sync(kAllLanes, running.picks);
  if (lane_index() == 0) {
    atomicAdd(running.counters + columns.tokens(), tokens);
    atomicAdd(running.counters + columns.picks(), picks);
  }
  row.total_sums(shared, [&](int expert, float total) { sums.floats.at(columns.shares(expert), tile) = total; });
  const Team<true> block(kRowThreads);
  const float z_loss = block.sum(row.team.lane ? 0 : running.z_loss);
  const float entropy = args.entropy_coef ? block.sum(row.team.lane ? 0 : running.entropy) : 0;
  if (threadIdx.x == 0) {
    sums.floats.at(columns.z_loss(), tile) = z_loss;
    sums.floats.at(columns.entropy(), tile) = entropy;
  }
  if (sums.tiles == 1) return;
  for (int column = threadIdx.x; column < columns.num_ints(); column += kRowThreads) {
    sums.ints.at(column, tile) = running.counters[column];
  }
}

template <bool kLoneTile>
MOE_DEVICE void add_tiles(const Arguments& args, const TileSums& sums) {
  const int experts = args.logits.num_experts;
  float balance = 0;
  const ColumnTeam of_group(kLoneTile ? 1 : lanes_for(sums.tiles_per_group));
  const ColumnTeam of_all(kLoneTile ? 1 : lanes_for(sums.tiles));
  for_each_in_teams(of_group, int64_t{args.num_groups} * experts, [&](int64_t item, bool present) {
    balance += summarize(args, sums, of_group, item / experts, item % experts, present);
  });
  for_each_in_teams(of_all, experts,
                    [&](int expert, bool present) { count_choices(args, sums, of_all, expert, present); });

  const Team<true> block(kRowThreads);
  if (gridDim.x == 1) {
    __syncthreads();
  } else {
    balance = block.sum(balance);
    if (threadIdx.x == 0) args.balances[blockIdx.x] = balance;
    if (!arrives_last(args.arrivals, 1, gridDim.x)) return;
    balance = 0;
    for (int other = threadIdx.x; other < gridDim.x; other += kRowThreads) balance += args.balances[other];
  }
  finish_losses(args, sums, block, balance);
}

template <typename Row>
__global__ void __launch_bounds__(kRowThreads, 2) gate_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ __align__(16) int32_t shared[];
  TileSums sums = args.sums;
  if (sums.tiles == 1) {
    sums.ints.values = shared + args.layout.shared_words();
    sums.floats.values =
        reinterpret_cast<float*>(shared) + args.layout.rows * args.layout.stride;  // over the keys and ids
  }
  ptx::await_previous_kernel();
  if (blockIdx.x < sums.tiles) gate_tile<Row>(args, sums, blockIdx.x, shared);
  if (sums.tiles > 1) {
    if (blockIdx.x == 0 && threadIdx.x == 0) *args.arrivals = 0;
    return;
  }
  __syncthreads();
  add_tiles<true>(args, sums);
}

__global__ void __launch_bounds__(kRowThreads) add_tiles_kernel(const __grid_constant__ Arguments args) {
  ptx::await_previous_kernel();
  add_tiles<false>(args, args.sums);
}

}  // namespace

void run(const GateParams& params, Cuda target) {
  const SumColumns columns(params);
  // With two ids or more, the keys and ids have room for a lone tile's floats.
  const RowLayout layout(columns.experts, std::max(params.k + params.rounds, 2), params.expert_groups);
  const int shared_bytes = 4 * (layout.shared_words() + columns.num_ints());
  const int resident = resident_blocks(target, shared_bytes);

  const int steps = ceil_div(params.group_tokens, layout.rows);
  const int tile_steps = std::max(1, ceil_div(steps, std::max(1, resident / std::max(1, params.num_groups))));
  const int per_group = ceil_div(steps, tile_steps), tiles = params.num_groups * per_group;
  const int64_t adding_lanes = int64_t{columns.experts} * params.num_groups * lanes_for(per_group);
  const int adding_blocks = std::min<int64_t>(ceil_div(adding_lanes, kRowThreads), resident);
  Arguments args = {params, layout, TileSums(columns, params.num_groups, per_group), tile_steps * layout.rows};
  if (tiles > 1) {
    const int64_t ints = args.sums.ints.size(tiles), floats = args.sums.floats.size(tiles);
    args.sums.ints.values = target.scratch.array<int32_t>(ints + floats + adding_blocks + 1);
    args.sums.floats.values = reinterpret_cast<float*>(args.sums.ints.values + ints);
    args.balances = args.sums.floats.values + floats;
    args.arrivals = reinterpret_cast<int32_t*>(args.balances + adding_blocks);
  }
  layout.with_row(
      [&]<typename Row> { launch(target, gate_kernel<Row>, std::max(tiles, 1), kRowThreads, shared_bytes, args); });
  if (tiles > 1) launch(target, add_tiles_kernel, adding_blocks, kRowThreads, 0, args);
}

}  // namespace moe
