// Dropping by position, rerouting and normalising, in one launch. A request is granted if its rank in its pool, counted
// on from what the pool already holds, is below the capacity. See cuda/ranker.cuh.
#include "cuda/ranker.cuh"
#include "cuda/select.cuh"

namespace moe {
namespace {

struct Arguments : DropParams {
  RankerLayout layout;
  bool decided;     // by select_slots
  int32_t* filled;  // [2, groups, pools], when rerouting: one half is read while the other is written
};

__global__ void __launch_bounds__(kRankerThreads) drop_kernel(const __grid_constant__ Arguments args) {
  extern __shared__ int32_t shared[];
  const int pools = args.layout.buckets, runs = args.layout.groups * pools, tokens = args.slots.group_tokens();
  Ranker ranker(args.layout, shared);
  ptx::await_previous_kernel();

  // Round -1 places the choices themselves, or counts the ones that select_slots has placed.
  for (int round = args.decided && !args.rounds ? 0 : -1; round < args.rounds; ++round) {
    const int items = round < 0 ? tokens * args.slots.k : tokens;
    const auto pool_of = [&](int group, int item) {
      if (round >= 0) return args.request(group * tokens + item, round);
      const int slot = args.slot_in_turn(group, item, tokens);
      return args.decided ? args.slots.pool_of(args.experts[slot]) : args.slots.pool(slot);
    };
    const auto held = [&](int group, int pool) {
      return round < 0 ? 0 : args.filled[(round & 1) * runs + group * pools + pool];
    };
    ranker.count(items, pool_of);
    if (round >= 0 || !args.decided) {
      ranker.rank(items, pool_of, held, [&](int group, int item, int pool, int rank) {
        const bool fits = pool >= 0 && rank < args.capacity;
        if (round < 0) args.decide(args.slot_in_turn(group, item, tokens), fits);
        if (round >= 0 && fits) args.grant(group * tokens + item, round);
      });
    }
    if (round + 1 < args.rounds) {
      for_each_in_grid(runs, [&](int run) {
        const int group = run / pools, pool = run % pools;
        const int asked = ranker.before_group(group + 1, pool) - ranker.before_group(group, pool);
        args.filled[(~round & 1) * runs + run] = min(held(group, pool) + asked, args.capacity);
      });
    }
    if (round + 1 < args.rounds || args.normalize) sync_grid();
  }
  if (args.normalize) for_each_in_grid(args.slots.num_tokens, [&](int token) { args.normalize_survivors(token); });
}

}  // namespace

void run(const DropParams& params, Cuda target) {
  const Slots& slots = params.slots;
  if (slots.size() == 0) return;
  const bool decided = params.keyed() || params.priority == Priority::kPrefix;
  if (decided) select_slots(params, target);
  if (decided && !params.rounds && !params.normalize) return;

  const RankerLayout layout(target, slots.num_pools(), slots.num_groups, slots.size() / slots.num_groups);
  int32_t* const filled =
      params.rounds ? target.scratch.array<int32_t>(int64_t{2} * layout.groups * layout.buckets) : nullptr;
  launch(target, drop_kernel, layout.blocks, kRankerThreads, layout.shared_ints() * sizeof(int32_t),
         Arguments{params, layout, decided, filled}, /*cooperative=*/layout.blocks > 1);
}

}  // namespace moe
