// The work on one Row of the two rules that solve for a balancing offset: Sinkhorn and quantile balancing.
#pragma once

#include "common/choose.h"

namespace moe {

// Adds softmax(logits + shift) to row.sums, unless the token is masked or its scores are NaN.
template <typename Row, typename V = typename Row::Value>
MOE_INLINE void sinkhorn_row(const Logits& logits, Row& row, const float* shift) {
  row.load_tokens(logits.values, row.z, -kInfinity);
  row.for_each_expert(shift, [&](int i, V value) { row.z[i] += value; });
  score_row({.score = Score::kSoftmax}, row, false);
  row.each([&](int i) { row.sums[i] += row.real ? larger(row.s[i], V{}) : V{}; });
}

// What to add to the shift of an expert whose scores sum to `sum`, of `total` for all.
template <typename V>
MOE_INLINE V sinkhorn_step(V sum, float total, int num_experts) {
  return total > 0 ? -log_share(sum * (num_experts / total)) : V{};
}

template <typename Row, typename V = typename Row::Value>
MOE_INLINE void margin_histogram_row(const MarginHistogramParams& params, Row& row) {
  const int experts = params.logits.num_experts;
  const V none = Math<V>::splat(-kInfinity);
  row.load_tokens(params.logits.values, row.z, -kInfinity);
  score_row(params.logits, row, false);
  row.for_each_expert(params.bias, [&](int i, V bias) { row.d[i] = bias; });
  const V low = -row.max([&](int i) { return row.exists(i) ? -row.d[i] : none; }) - 1.0f;
  const V high = row.max([&](int i) { return row.exists(i) ? row.d[i] : none; }) + 1.0f;
  const V to_bins = float(params.bins) / (high - low);

  read_chosen(row, {params.choices}, params.k, experts);
  rank_by(row, [&](int i) { return row.s[i] + row.d[i]; });
  close_chosen(row, params.k);
  row.pick(0, 1);
  row.publish(row.values, [&](int i) { return row.s[i]; });

  row.for_each_token([&](auto token) {
    if (!token.present || !params.logits.is_real(token.index)) return;
    const float bar = token.value(token.id(0)) + params.bias[token.id(0)];
    for (int expert = row.team.lane; expert < experts; expert += row.team.size) {
      const float place = (bar - token.value(expert) - row.lane_of(low, token)) * row.lane_of(to_bins, token);
      const int bin = place < params.bins ? int(larger(place, 0.0f)) : params.bins - 1;
      row.team.increment_global(params.histogram + expert * params.bins + bin);
    }
  });
  row.team.sync();
}

}  // namespace moe
