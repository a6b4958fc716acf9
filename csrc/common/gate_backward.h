// The gradient of one Row of logits, for both devices. The scores are computed again. See common/scores.h.
#pragma once

#include "common/choose.h"

namespace moe {

// Leaves each slot's expert in `ids`, and in `keys` the gradient of that expert's score. The values are the scores.
template <typename Team, typename Token>
MOE_INLINE void slots_backward(const GateBackwardParams& params, const Team& team, Token token) {
  const int k = params.k, first = token.index * k;
  const bool before = params.normalize == Normalize::kBeforeDrop;
  const AnyIds summed = {before ? params.choices : params.experts};
  const auto is_kept = [&](int j) { return in_range(params.experts[first + j], params.logits.num_experts); };
  const auto grad = [&](int j) { return is_kept(j) ? params.grad_weights[first + j] * params.scale : 0; };

  typename Team::Float sum = 0, weighted = 0;
  for (int j = team.lane; j < k; j += team.size) {
    const int expert = token.id(j) = summed.at(first + j, params.logits.num_experts);
    if (expert >= 0) sum += token.value(expert);
  }
  float divisor = 1, mean = 0;
  if (params.normalize != Normalize::kNone) {
    const float total = team.sum(sum), floor = before ? kScoresFloor : kSurvivorsFloor;
    divisor = larger(floor, total);
    for (int j = team.lane; j < k; j += team.size) {
      if (token.id(j) >= 0 && !(total < floor)) weighted += token.value(token.id(j)) / divisor * grad(j);
    }
    mean = team.sum(weighted);
  }
  for (int j = team.lane; j < k; j += team.size) token.key(j) = __builtin_bit_cast(int32_t, (grad(j) - mean) / divisor);
}

// Sets row.d to the scores' gradient through the weights.
template <typename Row, typename V = typename Row::Value>
MOE_INLINE void weights_backward(const GateBackwardParams& params, Row& row) {
  row.publish(row.values, [&](int i) { return row.s[i]; });
  row.for_each_token([&](auto token) { slots_backward(params, row.team, token); });
  row.team.sync();
  row.publish(row.values, [](int) { return V{}; });
  // One thread adds the slots' gradients in order, since replayed choices may repeat an expert.
  row.for_each_token([&](auto token) {
    if (row.team.lane) return;
    for (int j = 0; j < params.k; ++j) {
      if (token.id(j) >= 0) token.value(token.id(j)) += __builtin_bit_cast(float, token.key(j));
    }
  });
  row.collect(row.values, row.d);
}

template <typename Row, typename V = typename Row::Value>
MOE_INLINE void gate_row_backward(const GateBackwardParams& params, Row& row, int group) {
  const auto read = [](const float* value) { return value ? *value : 0; };
  const float* const summary = params.summary.row(group);
  const float aux = read(params.grad_losses.aux), token_weight = summary[Summary::kTokenWeight];
  const float balance = (read(params.grad_losses.balance) + aux * params.balance_coef) * summary[Summary::kGroupWeight];
  const bool has_z_loss = params.grad_losses.z || (params.grad_losses.aux && params.z_coef);
  const bool has_losses = params.grad_mean_scores || params.grad_losses.balance || params.grad_losses.aux;

  row.load_tokens(params.logits.values, row.z, -kInfinity);
  const Scored<V> scored = score_row(params.logits, row, has_z_loss);
  if (params.grad_weights) {
    weights_backward(params, row);
  } else {
    row.each([&](int i) { row.d[i] = V{}; });
  }

  // Through the shares, s / sum(s), whose gradient goes in row.sums.
  if (has_losses) {
    const float per_token = 1 / larger(summary[Summary::kTokens], 1.0f);
    // Adding a constant to it changes nothing, and loads near 1 would otherwise cancel.
    row.for_each_expert(summary + Summary::kLoad,
                        [&](int i, V load) { row.sums[i] = (load - 1.0f) * (balance * per_token); });
    if (params.grad_mean_scores) {
      row.for_each_expert(params.grad_mean_scores + int64_t{group} * params.logits.num_experts,
                          [&](int i, V grad) { row.sums[i] += grad * per_token; });
    }
    if (params.entropy_coef) {
      const float entropy = aux * params.entropy_coef * token_weight;
      row.each([&](int i) { row.sums[i] -= entropy * log_share(row.s[i] * scored.to_share); });
    }
    const V mean = row.sum([&](int i) { return row.sums[i] * row.s[i]; }) * scored.to_share;
    row.each([&](int i) { row.d[i] += row.real ? (row.sums[i] - mean) * scored.to_share : V{}; });
  }

  // A token with no gradient to pass on gets 0, even if its logits are NaN.
  const V magnitude = row.sum([&](int i) { return larger(row.d[i], -row.d[i]); });
  score_row_backward(params.logits, row, scored);
  row.each([&](int i) { row.d[i] = magnitude == 0 ? V{} : row.d[i]; });

  if (has_z_loss) {
    const V factor = scored.log_sum_exp() / scored.exponentials *
                     (2 * (read(params.grad_losses.z) + aux * params.z_coef) * token_weight);
    row.each([&](int i) { row.d[i] += row.real ? factor * Math<V>::exp(row.z[i] - scored.top) : V{}; });
  }
  row.store_tokens(params.grad_logits, row.d);
}

}  // namespace moe
