// The gate: from logits to choices, weights, counts and losses, and back to the logits' gradient.
#pragma once

#include "common/base.h"

namespace moe {

inline constexpr int64_t kMaxExpertGroups = 1024;

// The least that a sum of scores counts for when they are divided by it: before drops, and after.
inline constexpr float kScoresFloor = 1e-20f;
inline constexpr float kSurvivorsFloor = 0x1p-23f;

enum class Score { kSoftmax, kSigmoid, kSqrtSoftplus };
enum class Normalize { kNone, kBeforeDrop, kAfterDrop };

// What the balance loss counts: the top k logits, the actual choices, or the first of those.
enum class LossCounts { kTopK, kChoices, kFirst };

struct Logits {
  AnyFloats values;  // [num_tokens, num_experts]
  int num_tokens, num_experts;
  const bool* mask;  // [num_tokens], or null: true for real tokens
  Score score;
  float logit_std;  // unless 0, each token's logits are standardised to this deviation before they are scored

  MOE_INLINE bool is_real(int token) const { return !mask || mask[token]; }
};

// One row for each loss group: these four values, then each expert's relative load, then each expert group's visits.
struct Summary {
  enum Column { kTokens, kPicks, kGroupWeight, kTokenWeight, kLoad };

  float* values;
  int width;

  MOE_INLINE float* row(int group) const { return values + int64_t{group} * width; }
};

// The losses, their coefficients or their gradients.
template <typename T>
struct Losses {
  T balance, z, aux;
};

// What the forward and the backward pass share.
struct Gate {
  Logits logits;
  int k;
  Normalize normalize;
  float scale;
  int num_groups, group_tokens;  // of the losses
  float balance_coef, z_coef, entropy_coef;
  Summary summary;
  int32_t* choices;  // [num_tokens, k]
  int32_t* experts;  // [num_tokens, k]. The forward pass leaves the slots that it offers to the experts.
};

struct GateParams : Gate {
  bool route_masked;  // whether masked tokens, though never counted, get experts

  // Experts are ranked by logit + shift, or else by score + bias.
  const float* bias;   // [num_experts], or null
  const float* shift;  // [num_experts], or [num_tokens, num_experts] under shift_per_token, or null
  bool shift_per_token;
  bool plain_first;  // whether the first choice ignores the shift

  // A group of experts scores the sum of its `group_top` largest keys, and only the best `groups_kept` are open.
  int expert_groups, groups_kept, group_top;  // all 0 without groups

  AnyIds replay;         // [num_tokens, k], or null: the choices to make
  float top_p;           // unless 0, choices end once their shares of the scores reach this
  float keep_threshold;  // unless 0, a choice after the first is offered if its draw < its share / keep_threshold
  const float* draws;    // [num_tokens, k]
  LossCounts loss_counts;

  // What the drop kernel needs, if one follows.
  bool raw_weights;  // it normalises and scales
  int rounds;
  int32_t* runners_up;       // [num_tokens, rounds]
  float* runner_up_weights;  // [num_tokens, rounds]
  float* priority_keys;      // [num_tokens, k], or null: the scores, normalised under normalize_keys
  bool normalize_keys;

  float* weights;      // [num_tokens, k]
  int64_t* counts;     // [num_experts]
  float* mean_scores;  // [num_groups, num_experts]
  Losses<float*> losses;

  MOE_INLINE bool limits_groups() const { return groups_kept < expert_groups; }
  MOE_INLINE bool ranks_by_logit() const { return !bias && !shift && !limits_groups() && !replay.data; }
};
MOE_DECLARE_WIDE_KERNEL(GateParams);

// Any gradient that comes in may be null.
struct GateBackwardParams : Gate {
  const float* grad_weights;      // [num_tokens, k]
  const float* grad_mean_scores;  // [num_groups, num_experts]
  Losses<const float*> grad_losses;
  AnyFloats grad_logits;  // [num_tokens, num_experts]
};
MOE_DECLARE_WIDE_KERNEL(GateBackwardParams);

// The shift of each expert's logits under which the real tokens' softmax gives all experts the same total.
struct SinkhornParams {
  Logits logits;
  int iterations;
  float* shift;  // [num_experts]
};
MOE_DECLARE_KERNEL(SinkhornParams);

// Counts, for each expert, the biases at which it would just enter each real token's choices: the best score + bias
// among the experts not chosen, less the expert's own score. The bins divide [min bias - 1, max bias + 1].
struct MarginHistogramParams {
  Logits logits;
  const float* bias;       // [num_experts]
  const int32_t* choices;  // [num_tokens, k]
  int k, bins;
  int32_t* histogram;  // [num_experts, bins]
};
MOE_DECLARE_KERNEL(MarginHistogramParams);

}  // namespace moe
