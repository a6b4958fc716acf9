// Dropping and rerouting. Threads share out the groups, or under a keyed priority the runs of competing slots.
#include <functional>
#include <vector>

#include "common/runs.h"
#include "common/threads.h"
#include "cpu/vec.h"

namespace moe {
namespace {

constexpr int64_t kGrain = 16384;  // slots that are worth waking a thread for

void keep_best(const DropParams& params, const Runs& runs) {
  parallel_for(runs.count, 1 + kGrain * runs.count / (params.slots.size() + 1), [&](int64_t begin, int64_t end) {
    std::vector<std::pair<uint64_t, int>> order;  // standing, and the slot negated
    for (int64_t run = begin; run < end; ++run) {
      order.clear();
      for (int row = runs.offsets[run]; row < runs.offsets[run + 1]; ++row) {
        order.emplace_back(params.standing(runs.slots[row]), -runs.slots[row]);
      }
      const int size = order.size();
      std::ranges::nth_element(order, order.begin() + std::min(size, params.capacity), std::greater());
      for (int i = 0; i < size; ++i) {
        params.decide(-order[i].second, i < params.capacity || params.is_exempt(-order[i].second));
      }
    }
  });
}

void fill_group(const DropParams params, int group, std::vector<int>& filled) {
  const Slots& slots = params.slots;
  const int tokens = slots.group_tokens(), first_token = group * tokens;
  std::ranges::fill(filled, 0);
  for (int turn = 0; turn < tokens * slots.k; ++turn) {
    const int slot = params.slot_in_turn(group, turn, tokens), pool = slots.pool(slot);
    const int limit = params.priority == Priority::kPrefix ? params.prefix_limit(slot, tokens) : params.capacity;
    const bool kept = pool >= 0 && filled[pool] < limit;
    if (kept) ++filled[pool];
    if (!params.keyed()) params.decide(slot, kept);
  }
  for (int round = 0; round < params.rounds; ++round) {
    for (int token = first_token; token < first_token + tokens; ++token) {
      const int pool = params.request(token, round);
      if (pool < 0 || filled[pool] >= params.capacity) continue;
      ++filled[pool];
      params.grant(token, round);
    }
  }
  if (!params.normalize) return;
  for (int token = first_token; token < first_token + tokens; ++token) params.normalize_survivors(token);
}

}  // namespace

void run(const DropParams& params, Cpu target) {
  const Slots& slots = params.slots;
  if (params.keyed()) keep_best(params, list_runs(params, target));
  if (params.keyed() && !params.rounds && !params.normalize) return;
  parallel_for(slots.num_groups, 1 + kGrain / (slots.size() / slots.num_groups + 1), [&](int64_t begin, int64_t end) {
    std::vector<int> filled(slots.num_pools());
    for (int64_t group = begin; group < end; ++group) fill_group(params, group, filled);
  });
}

}  // namespace moe
