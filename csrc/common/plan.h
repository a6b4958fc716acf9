// Sorting slots by expert, and dropping those that exceed a capacity.
#pragma once

#include "common/gate.h"

namespace moe {

// The expert of each slot, and how slots compete: within a group of tokens, for one pool of neighbouring experts.
struct Slots {
  AnyIds ids;  // [num_tokens, k]. An id outside [0, num_experts) is skipped.
  int num_tokens, k, num_experts;
  int num_groups;  // equal runs of tokens; at least 1
  int pool_size;   // divides num_experts

  MOE_INLINE int size() const { return num_tokens * k; }
  MOE_INLINE int group_tokens() const { return num_tokens / num_groups; }
  MOE_INLINE int num_pools() const { return num_experts / pool_size; }
  MOE_INLINE int pool_of(int expert) const { return pool_size == 1 || expert < 0 ? expert : expert / pool_size; }

  // -1 where the slot is skipped.
  MOE_INLINE int expert(int slot) const { return ids.at(slot, num_experts); }
  MOE_INLINE int pool(int slot) const { return pool_of(expert(slot)); }
};

// A stable counting sort of slots by pool. With places, no pool may hold more than `capacity` slots of a group.
struct PlanParams {
  Slots slots;
  int num_rows, capacity;
  int32_t* offsets;        // [pools + 1]
  int32_t* row_of_slot;    // [num_tokens, k]
  int32_t* slot_of_row;    // [num_rows]
  int32_t* place_of_slot;  // [num_tokens, k], or null
  int32_t* slot_of_place;  // [pools, num_groups, capacity], or null
  int32_t* group_offsets;  // [pools * num_groups + 1], or null: the first row of each group in each pool
};
MOE_DECLARE_KERNEL(PlanParams);

enum class Priority {
  kChoice,      // first choices first, then the earlier token
  kToken,       // the earlier token
  kPrefix,      // the earlier token, under a limit that grows with its position
  kWeight,      // the larger key
  kRandom,      // the same, with random keys
  kConfidence,  // first choices first, then the token with the larger key
};

// Each pool keeps the first `capacity` slots of each group in priority order. Then, in round r of `rounds`, each token
// that still lacks an expert asks for its runner-up r, in token order.
struct DropParams {
  Slots slots;
  int capacity, prefix_slack;
  Priority priority;
  const float* keys;   // [num_tokens, k]. kConfidence reads the first column.
  const bool* exempt;  // [num_tokens], or null: under a keyed priority, tokens that go first and are never dropped
  int rounds;
  const int32_t* runners_up;       // [num_tokens, rounds]: valid ids, or -1
  const float* runner_up_weights;  // [num_tokens, rounds]
  bool normalize;                  // whether to make each token's surviving weights sum to `scale`
  float scale;
  int32_t* experts;  // [num_tokens, k]: the result, -1 where skipped or dropped
  float* weights;    // [num_tokens, k], or null: updated in place

  MOE_INLINE bool keyed() const { return priority >= Priority::kWeight; }
  MOE_INLINE bool is_exempt(int slot) const { return exempt && exempt[slot / slots.k]; }

  // The slot that comes `turn`-th in its group, under kChoice or else in token order.
  MOE_INLINE int slot_in_turn(int group, int turn, int group_tokens) const {
    const int first = group * group_tokens * slots.k;
    return first + (priority == Priority::kChoice ? turn % group_tokens * slots.k + turn / group_tokens : turn);
  }

  // How far a slot may fill its pool under kPrefix.
  MOE_INLINE int prefix_limit(int slot, int group_tokens) const {
    const int64_t position = slot / slots.k % group_tokens + 1;
    const int64_t limit = ceil_div(capacity * position, group_tokens) + prefix_slack;
    return limit < capacity ? int(limit) : capacity;
  }

  // Under a keyed priority the larger standing wins, and of two equal ones the earlier slot. NaN counts as -inf.
  MOE_INLINE int standing_bits() const { return exempt || priority == Priority::kConfidence ? 64 : 32; }
  MOE_INLINE uint64_t standing(int slot) const {
    const int token = slot / slots.k, choice = slot % slots.k;
    const bool by_choice = priority == Priority::kConfidence;
    const float key = keys[by_choice ? slot - choice : slot] + 0.0f;  // -0 becomes +0
    const uint32_t bits = key != key ? 0xff800000 : __builtin_bit_cast(uint32_t, key);
    const uint32_t low = bits >> 31 ? ~bits : bits | 1u << 31;
    const uint32_t high = uint32_t{exempt && exempt[token]} << 31 | (by_choice ? slots.k - choice : 0);
    return uint64_t{high} << 32 | low;
  }

  MOE_INLINE void decide(int slot, bool kept) const {
    experts[slot] = kept ? slots.expert(slot) : -1;
    if (!kept && weights) weights[slot] = 0;
  }

  // The token's first slot that was offered and has no expert, or -1.
  MOE_INLINE int vacancy(int token) const {
    for (int slot = token * slots.k; slot < (token + 1) * slots.k; ++slot) {
      if (experts[slot] < 0 && slots.expert(slot) >= 0) return slot;
    }
    return -1;
  }

  // The pool that a token asks for in a round, or -1.
  MOE_INLINE int request(int token, int round) const {
    return vacancy(token) < 0 ? -1 : slots.pool_of(runners_up[int64_t{token} * rounds + round]);
  }

  MOE_INLINE void grant(int token, int round) const {
    const int slot = vacancy(token);
    experts[slot] = runners_up[int64_t{token} * rounds + round];
    weights[slot] = runner_up_weights[int64_t{token} * rounds + round];
  }

  MOE_INLINE void normalize_survivors(int token) const {
    float* const own = weights + token * slots.k;
    double sum = 0;
    for (int j = 0; j < slots.k; ++j) sum += own[j];
    const float divisor = sum < kSurvivorsFloor ? kSurvivorsFloor : float(sum);
    for (int j = 0; j < slots.k; ++j) own[j] = experts[token * slots.k + j] < 0 ? 0 : own[j] / divisor * scale;
  }
};
MOE_DECLARE_KERNEL(DropParams);

}  // namespace moe
