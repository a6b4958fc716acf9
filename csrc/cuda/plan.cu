// The plan, in one launch: a slot's row is its pool's offset plus its rank in the pool. See cuda/ranker.cuh.
#include "common/plan.h"
#include "cuda/ranker.cuh"

namespace moe {
namespace {

struct Arguments : PlanParams {
  RankerLayout layout;
};

__global__ void __launch_bounds__(kRankerThreads) plan_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ int32_t shared[];
  const Slots& slots = args.slots;
  const int pools = args.layout.buckets, groups = slots.num_groups, group_slots = slots.size() / groups;
  int32_t* const offsets = shared + args.layout.shared_ints();
  Ranker ranker(args.layout, shared);
  const auto pool_of = [&](int group, int item) { return slots.pool(group * group_slots + item); };
  const auto first_row = [&](int group, int pool) { return offsets[pool] + ranker.before_group(group, pool); };

  ptx::await_previous_kernel();
  for_each_in_grid(int64_t{pools} * groups * args.capacity, [&](int64_t place) { args.slot_of_place[place] = -1; });
  ranker.count(group_slots, pool_of);

  // Every block scans the pools' totals for itself.
  int rows = 0;
  for (int first = 0; first < pools; first += kRankerThreads) {
    const int pool = first + threadIdx.x, count = pool < pools ? ranker.before_group(groups, pool) : 0;
    const int offset = scan_block(count, rows) - count;
    if (pool < pools) offsets[pool] = offset;
  }
  __syncthreads();
  for_each_in_grid(pools + 1, [&](int pool) { args.offsets[pool] = pool < pools ? offsets[pool] : rows; });
  for_each_in_grid(args.num_rows - rows, [&](int unused) { args.slot_of_row[rows + unused] = -1; });
  if (args.group_offsets) {
    for_each_in_grid(pools * groups + 1, [&](int run) {
      args.group_offsets[run] = run < pools * groups ? first_row(run % groups, run / groups) : rows;
    });
  }

  ranker.rank(group_slots, pool_of, first_row, [&](int group, int item, int pool, int row) {
    const int slot = group * group_slots + item;
    args.row_of_slot[slot] = row;
    if (pool >= 0) args.slot_of_row[row] = slot;
    if (!args.place_of_slot) return;
    const int place = pool < 0 ? -1 : (pool * groups + group) * args.capacity + row - first_row(group, pool);
    args.place_of_slot[slot] = place;
    if (pool >= 0) args.slot_of_place[place] = slot;
  });
}

}  // namespace

void run(const PlanParams& params, Cuda target) {
  const Slots& slots = params.slots;
  const RankerLayout layout(target, slots.num_pools(), slots.num_groups, slots.size() / slots.num_groups);
  const int shared_bytes = (layout.shared_ints() + layout.buckets) * sizeof(int32_t);
  launch(target, plan_kernel, layout.blocks, kRankerThreads, shared_bytes, Arguments{params, layout},
         /*cooperative=*/layout.blocks > 1);
}

}  // namespace moe
