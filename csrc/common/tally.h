// The counts behind the routing statistics.
#pragma once

#include "common/base.h"

namespace moe {

// Adds one batch's real tokens to `totals`: these five, then each expert's choices, then the slots that were offered in
// each part of a sequence, then those that were dropped.
struct TallyParams {
  enum Column { kTokens, kUnrouted, kRerouted, kPairs, kRepeats, kLoad };

  AnyIds choices, experts;  // [num_tokens, k]
  const bool* mask;         // [num_tokens], or null
  int num_tokens, k, num_experts, sequence, parts;
  int64_t* totals;

  MOE_INLINE int columns() const { return kLoad + num_experts + 2 * parts; }

  // -1 if the token is masked or has none.
  MOE_INLINE int first_choice(int token) const {
    int expert = -1;
    for (int j = 0; j < k && expert < 0; ++j) expert = choices.at(token * k + j, num_experts);
    return !mask || mask[token] ? expert : -1;
  }

  // Calls add(column, amount).
  template <typename Add>
  MOE_INLINE void count(int token, Add add) const {
    if (mask && !mask[token]) return;
    int offered = 0, kept = 0, rerouted = 0;
    for (int slot = token * k; slot < (token + 1) * k; ++slot) {
      const int choice = choices.at(slot, num_experts), expert = experts.at(slot, num_experts);
      if (choice < 0) continue;
      add(kLoad + choice, 1);
      offered += 1, kept += expert >= 0, rerouted += expert >= 0 && expert != choice;
    }
    const int position = token % sequence, part = int64_t{position} * parts / sequence;
    const int own = first_choice(token), previous = position && own >= 0 ? first_choice(token - 1) : -1;
    add(kTokens, 1);
    add(kUnrouted, kept == 0);
    add(kRerouted, rerouted);
    add(kPairs, previous >= 0);
    add(kRepeats, previous >= 0 && previous == own);
    add(kLoad + num_experts + part, offered);
    add(kLoad + num_experts + parts + part, offered - kept);
  }
};
MOE_DECLARE_KERNEL(TallyParams);

}  // namespace moe
