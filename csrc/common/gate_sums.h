// The gate's sums over tokens. Each loss group is cut into tiles, and the tiles' sums are added in a fixed order.
// A Team is a set of threads with `lane`, `size` and `sum`; on the CPU it is one thread, whose Float is a double.
#pragma once

#include "common/gate.h"

namespace moe {

// The columns of a tile's sums.
struct SumColumns {
  int experts, expert_groups;

  MOE_INLINE explicit SumColumns(const GateParams& params)
      : experts(params.logits.num_experts), expert_groups(params.expert_groups) {}

  MOE_INLINE int chosen(int expert) const { return expert; }
  MOE_INLINE int picked(int expert) const { return experts + expert; }  // as the balance loss counts
  MOE_INLINE int visits(int expert_group) const { return 2 * experts + expert_group; }
  MOE_INLINE int tokens() const { return visits(expert_groups); }
  MOE_INLINE int picks() const { return tokens() + 1; }
  MOE_INLINE int num_ints() const { return tokens() + 2; }

  MOE_INLINE int shares(int expert) const { return expert; }
  MOE_INLINE int z_loss() const { return experts; }
  MOE_INLINE int entropy() const { return experts + 1; }
  MOE_INLINE int num_floats() const { return experts + 2; }
};

// A tile's sums lie together, so that tiles share no sector and few cache lines.
template <typename T>
struct Table {
  T* values;
  int stride;

  MOE_INLINE explicit Table(int columns) : values(nullptr), stride(ceil_div(columns, 8) * 8) {}

  MOE_INLINE int64_t size(int tiles) const { return int64_t{tiles} * stride; }
  MOE_INLINE T& at(int column, int tile) const { return values[size(tile) + column]; }
};

struct TileSums {
  int tiles_per_group, tiles;
  Table<int32_t> ints;
  Table<float> floats;

  // The caller gives the tables their memory.
  MOE_INLINE TileSums(const SumColumns& columns, int groups, int tiles_per_group)
      : tiles_per_group(tiles_per_group),
        tiles(groups * tiles_per_group),
        ints(columns.num_ints()),
        floats(columns.num_floats()) {}

  // This lane's part of a column's sum over `groups` groups from `group` on.
  template <typename Sum, typename Team, typename T>
  MOE_INLINE Sum part(const Team& team, const Table<T>& table, int column, int group, int groups = 1) const {
    Sum sum = 0;
    for (int tile = team.lane; tile < groups * tiles_per_group; tile += team.size) {
      sum += table.at(column, group * tiles_per_group + tile);
    }
    return sum;
  }
};

// Fills in one expert of one loss group. Returns its term of the balance loss in one lane, and 0 in the others.
template <typename Team>
MOE_INLINE float summarize(const GateParams& params, const TileSums& sums, const Team& team, int group, int expert,
                           bool present) {
  const SumColumns columns(params);
  const bool has_visits = expert < params.expert_groups;
  // All loads come before the first reduction, so that they overlap.
  const int parts[] = {sums.part<int>(team, sums.ints, columns.tokens(), group),
                       sums.part<int>(team, sums.ints, columns.picks(), group),
                       sums.part<int>(team, sums.ints, columns.picked(expert), group),
                       sums.part<int>(team, sums.ints, columns.visits(expert), group, has_visits)};
  const float shares = team.sum(sums.part<typename Team::Float>(team, sums.floats, columns.shares(expert), group));
  const float tokens = team.sum(parts[0]), picks = team.sum(parts[1]);
  const float picked = team.sum(parts[2]), visits = team.sum(parts[3]);
  if (!present || team.lane) return 0;

  const float mean_score = tokens ? shares / tokens : 0, load = picks ? picked * columns.experts / picks : 0;
  params.mean_scores[int64_t{group} * columns.experts + expert] = mean_score;
  float* const summary = params.summary.row(group);
  summary[Summary::kLoad + expert] = load;
  if (has_visits) summary[Summary::kLoad + columns.experts + expert] = tokens ? visits / tokens : 0;
  if (expert == 0) summary[Summary::kTokens] = tokens, summary[Summary::kPicks] = picks;
  return load * mean_score;
}

template <typename Team>
MOE_INLINE void count_choices(const GateParams& params, const TileSums& sums, const Team& team, int expert,
                              bool present) {
  const int count = team.sum(sums.part<int>(team, sums.ints, SumColumns(params).chosen(expert), 0, params.num_groups));
  if (present && !team.lane) params.counts[expert] = count;
}

// After every summarize(), whose results sum to `balance` over the team. A group of masked tokens has no weight.
template <typename Team, typename Float = typename Team::Float>
MOE_INLINE void finish_losses(const GateParams& params, const TileSums& sums, const Team& team, Float balance) {
  const SumColumns columns(params);
  const auto is_filled = [&](int group) { return params.summary.row(group)[Summary::kTokens] > 0; };
  int groups = 0, tokens = sums.part<int>(team, sums.ints, columns.tokens(), 0, params.num_groups);
  Float z_loss = sums.part<Float>(team, sums.floats, columns.z_loss(), 0, params.num_groups);
  Float entropy = sums.part<Float>(team, sums.floats, columns.entropy(), 0, params.num_groups);
  for (int group = team.lane; group < params.num_groups; group += team.size) groups += is_filled(group);
  groups = team.sum(groups), tokens = team.sum(tokens);
  const Float group_weight = groups ? Float(1) / groups : 0, token_weight = tokens ? Float(1) / tokens : 0;
  balance = team.sum(balance) * group_weight;
  z_loss = team.sum(z_loss) * token_weight;
  entropy = params.entropy_coef ? team.sum(entropy) * token_weight : 0;

  for (int group = team.lane; group < params.num_groups; group += team.size) {
    params.summary.row(group)[Summary::kGroupWeight] = is_filled(group) ? group_weight : 0;
    params.summary.row(group)[Summary::kTokenWeight] = token_weight;
  }
  if (team.lane) return;
  const auto term = [](float coef, Float loss) { return coef ? coef * loss : 0; };  // an unused loss may be NaN
  *params.losses.balance = balance;
  *params.losses.z = z_loss;
  *params.losses.aux = term(params.balance_coef, balance) + term(params.z_coef, z_loss) + params.entropy_coef * entropy;
}

}  // namespace moe
