// The gate's work on one Row, for both devices. See common/scores.h and common/choose.h for what a Row is.
#pragma once

#include "common/choose.h"
#include "common/gate_sums.h"

namespace moe {

// What a thread adds up over a tile, beside the sums of the shares, which the Row keeps.
template <typename V>
struct RunningSums {
  int32_t* counters;  // [SumColumns::num_ints], shared by all who work on the tile
  int tokens = 0, picks = 0;
  V z_loss = {}, entropy = {};  // the same throughout a team
};

// Counts ids[:count] for the balance loss.
template <typename Team, typename Token, typename V>
MOE_INLINE void count_picks(const GateParams& params, const Team& team, Token token, int count, RunningSums<V>& sums) {
  if (!token.present || !params.logits.is_real(token.index)) return;
  for (int j = team.lane; j < count; j += team.size) {
    if (token.id(j) < 0) continue;
    team.increment(sums.counters + SumColumns(params).picked(token.id(j)));
    ++sums.picks;
  }
}

// Counts the token, its choices ids[:used], and the expert groups that they lie in.
template <typename Team, typename Token, typename V>
MOE_INLINE void count_token(const GateParams& params, const Team& team, Token token, int used, RunningSums<V>& sums) {
  if (!token.present || !params.logits.is_real(token.index)) return;
  const SumColumns columns(params);
  sums.tokens += team.lane == 0;
  for (int j = team.lane; j < used; j += team.size) {
    const int expert = token.id(j);
    if (expert < 0) continue;
    team.increment(sums.counters + columns.chosen(expert));
    if (!params.expert_groups) continue;
    const unsigned size = columns.experts / params.expert_groups, group = expert / size;
    bool visited = false;
    for (int earlier = 0; earlier < j; ++earlier) visited |= token.id(earlier) - group * size < size;
    if (!visited) team.increment(sums.counters + columns.visits(group));
  }
}

// How many of the k choices the token makes. Its values are its scores.
template <typename Token>
MOE_INLINE int choices_used(const GateParams& params, Token token, float to_share) {
  if (!token.present || !(params.route_masked || params.logits.is_real(token.index))) return 0;
  if (!params.top_p || params.replay.data) return params.k;
  int used = 0;
  for (float sum = 0; used < params.k && !(sum * to_share >= params.top_p); ++used) sum += token.value(token.id(used));
  return used;
}

// Writes the token's choices, the slots that it offers, their weights, and what a drop kernel needs.
template <typename Team, typename Token>
MOE_INLINE void write_slots(const GateParams& params, const Team& team, Token token, int used) {
  const int k = params.k, first = token.index * k;
  const auto choice = [&](int j) { return j < used ? token.id(j) : -1; };
  const auto score = [&](int expert) { return expert < 0 ? 0 : token.value(expert); };
  const auto sum_scores = [&](auto expert_of) {
    typename Team::Float sum = 0;
    for (int j = team.lane; j < k; j += team.size) sum += score(expert_of(j));
    return float(team.sum(sum));
  };
  const float total = larger(kScoresFloor, sum_scores(choice));
  const auto offer = [&](int j) {
    const bool at_risk = params.keep_threshold && j > 0;
    return at_risk && !(params.draws[first + j] < score(choice(j)) / total / params.keep_threshold) ? -1 : choice(j);
  };

  float divisor = 1;
  if (!params.raw_weights && params.normalize == Normalize::kBeforeDrop) divisor = total;
  if (!params.raw_weights && params.normalize == Normalize::kAfterDrop) {
    divisor = larger(kSurvivorsFloor, sum_scores(offer));
  }
  const float scale = params.raw_weights ? 1 : params.scale;

  if (!token.present) return;
  const auto write = [&](auto offered) {
    for (int j = team.lane; j < k; j += team.size) {
      const int chosen = choice(j), expert = offered(j);
      params.weights[first + j] = expert < 0 ? 0 : score(expert) / divisor * scale;
      params.choices[first + j] = chosen;
      params.experts[first + j] = expert;
    }
  };
  params.keep_threshold ? write(offer) : write(choice);  // two loops, so that the usual one has no branches
  for (int j = team.lane; params.priority_keys && j < k; j += team.size) {
    params.priority_keys[first + j] = score(choice(j)) / (params.normalize_keys ? total : 1);
  }
  for (int round = team.lane; round < params.rounds; round += team.size) {
    const int64_t at = int64_t{token.index} * params.rounds + round;
    params.runners_up[at] = token.id(k + round);
    params.runner_up_weights[at] = score(token.id(k + round)) * scale;
  }
}

template <typename Row, typename V>
MOE_INLINE void gate_row(const GateParams& params, Row& row, RunningSums<V>& sums) {
  const auto& team = row.team;
  row.load_tokens(params.logits.values, row.z, -kInfinity);
  const Scored<V> scored = start_scores(params.logits, row, true);

  // A masked token may hold NaN, so its terms are replaced, not multiplied by 0.
  row.publish(row.values, [&, real = row.real, to_score = scored.to_score, to_share = scored.to_share](int i) {
    const V score = row.s[i] *= to_score;
    row.sums[i] += real ? score * to_share : V{};
    return score;
  });
  const V log_sum_exp = scored.log_sum_exp();
  sums.z_loss += row.real ? log_sum_exp * log_sum_exp : V{};
  if (params.entropy_coef) {
    const V sum = row.sum([&](int i) { return row.s[i] * log_share(row.s[i] * scored.to_share); });
    sums.entropy -= row.real ? sum * scored.to_share : V{};
  }

  // Every score grows with its logit, and logits keep apart what scores round to the same value.
  const bool counts_top_k = params.loss_counts == LossCounts::kTopK;
  if (params.ranks_by_logit() || counts_top_k) {
    rank_by(row, [&](int i) { return row.z[i]; });
    row.pick(0, params.ranks_by_logit() ? params.k + params.rounds : params.k);
    if (counts_top_k) row.for_each_token([&](auto token) { count_picks(params, team, token, params.k, sums); });
  }
  if (!params.ranks_by_logit()) {
    team.sync();
    choose_steered(params, row);
  }

  row.for_each_token([&](auto token) {
    const int used = choices_used(params, token, row.lane_of(scored.to_share, token));
    count_token(params, team, token, used, sums);
    if (!counts_top_k) count_picks(params, team, token, params.loss_counts == LossCounts::kFirst ? 1 : used, sums);
    write_slots(params, team, token, used);
  });
  team.sync();
}

}  // namespace moe
