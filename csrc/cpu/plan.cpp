// The plan. Threads count tiles of slots, one scan turns the counts into rows, and threads then place their tiles.
#include "common/plan.h"

#include <utility>
#include <vector>

#include "common/threads.h"
#include "cpu/vec.h"

namespace moe {

void run(const PlanParams& params, Cpu) {
  constexpr int kGrain = 8192;  // slots that are worth waking a thread for
  const Slots slots = params.slots;
  const int pools = slots.num_pools(), groups = slots.num_groups, group_slots = slots.size() / groups;
  const int tiles_per_group = std::clamp(group_slots / kGrain, 1, thread_count());
  const int64_t tiles = int64_t{groups} * tiles_per_group, tile_slots = ceil_div(group_slots, tiles_per_group);

  // For each tile and pool: the count, and then the next free row. Threads' tiles are a cache line apart.
  const int64_t stride = pools + (tiles_per_group > 1 ? kCacheLine / sizeof(int32_t) : 0);
  std::vector<int32_t> table(tiles * stride);
  const auto for_each_slot = [&](auto body) {
    parallel_for(tiles, 1 + kGrain / (tile_slots + 1), [&](int64_t begin, int64_t end) {
      const Slots own = slots;  // a local copy, which the stores below cannot alias
      for (int64_t tile = begin; tile < end; ++tile) {
        const int group = tile / tiles_per_group, first = group * group_slots + tile % tiles_per_group * tile_slots;
        const int last = std::min<int64_t>(first + tile_slots, (group + 1) * group_slots);
        int32_t* const entries = table.data() + tile * stride;
        for (int slot = first; slot < last; ++slot) body(group, slot, own.pool(slot), entries);
      }
    });
  };

  for_each_slot([](int, int, int pool, int32_t* counts) {
    if (pool >= 0) ++counts[pool];
  });

  std::vector<int32_t> own_offsets(params.group_offsets ? 0 : int64_t{pools} * groups + 1);
  int32_t* const group_offsets = params.group_offsets ? params.group_offsets : own_offsets.data();
  int rows = 0;
  for (int64_t pool = 0; pool < pools; ++pool) {
    params.offsets[pool] = rows;
    for (int64_t group = 0, tile = 0; group < groups; ++group) {
      group_offsets[pool * groups + group] = rows;
      for (; tile < (group + 1) * tiles_per_group; ++tile) rows += std::exchange(table[tile * stride + pool], rows);
    }
  }
  params.offsets[pools] = group_offsets[int64_t{pools} * groups] = rows;
  std::fill(params.slot_of_row + rows, params.slot_of_row + params.num_rows, -1);

  for_each_slot(
      [row_of_slot = params.row_of_slot, slot_of_row = params.slot_of_row](int, int slot, int pool, int32_t* next) {
        const int row = row_of_slot[slot] = pool < 0 ? -1 : next[pool]++;
        if (pool >= 0) slot_of_row[row] = slot;
      });

  if (params.slot_of_place) std::fill_n(params.slot_of_place, int64_t{pools} * groups * params.capacity, -1);
  if (!params.place_of_slot) return;
  for_each_slot([&](int group, int slot, int pool, int32_t*) {
    const int64_t run = int64_t{pool} * groups + group;
    const int place = pool < 0 ? -1 : run * params.capacity + params.row_of_slot[slot] - group_offsets[run];
    params.place_of_slot[slot] = place;
    if (pool >= 0) params.slot_of_place[place] = slot;
  });
}

}  // namespace moe
