// The gate and its gradient. Threads share out tiles of tokens.
#include "common/gate_backward.h"
#include "common/gate_forward.h"
#include "cpu/row.h"

namespace moe {

namespace {

// Calls f(setting, the value that it has unless a policy needs more than the top k of a softmax).
template <typename Params, typename F>
MOE_INLINE void for_each_rare_setting(Params& params, F f) {
  f(params.logits.mask, nullptr), f(params.logits.score, Score::kSoftmax), f(params.logits.logit_std, 0);
  f(params.bias, nullptr), f(params.shift, nullptr), f(params.replay.data, nullptr);
  f(params.expert_groups, 0), f(params.groups_kept, 0), f(params.top_p, 0), f(params.keep_threshold, 0);
  f(params.loss_counts, LossCounts::kTopK), f(params.entropy_coef, 0);
  f(params.raw_weights, false), f(params.rounds, 0), f(params.priority_keys, nullptr);
}

// With kPlain, the compiler knows the rare settings, and leaves their code out. A kChoices other than 0 fixes k.
template <bool kPlain, int kChoices>
void gate_tiles(const GateParams& params, const Tiling& tiling, const TileSums& sums) {
  for_each_tile(params.logits, tiling, [&](Row& row, int tile) {
    GateParams own = params;  // a local copy, which the stores below cannot alias
    if (kPlain) for_each_rare_setting(own, [](auto& setting, auto value) { setting = value; });
    if (kChoices) own.k = kChoices;
    const SumColumns columns(own);
    row.values = row.s;  // only the scores are published, and one thread sees them all
    std::vector<int32_t> counters(columns.num_ints());
    RunningSums<Vec> running = {counters.data()};
    row.each([&](int i) { row.sums[i] = Vec{}; });
    row.walk(tiling, tile, [&] { gate_row(own, row, running); });

    counters[columns.tokens()] = running.tokens;
    counters[columns.picks()] = running.picks;
    for (int column = 0; column < columns.num_ints(); ++column) sums.ints.at(column, tile) = counters[column];
    row.each([&](int i) { sums.floats.at(columns.shares(i), tile) = sum_lanes(row.sums[i]); });
    sums.floats.at(columns.z_loss(), tile) = sum_lanes(running.z_loss);
    sums.floats.at(columns.entropy(), tile) = sum_lanes(running.entropy);
  });
}

}  // namespace

void run(const GateParams& params, Cpu) {
  const SumColumns columns(params);
  const Tiling tiling(params.num_groups, params.group_tokens);
  TileSums sums(columns, params.num_groups, tiling.per_group);
  std::vector<int32_t> ints(sums.ints.size(sums.tiles));
  std::vector<float> floats(sums.floats.size(sums.tiles));
  sums.ints.values = ints.data(), sums.floats.values = floats.data();

  bool plain = true;
  for_each_rare_setting(params, [&](auto setting, auto value) { plain &= setting == value; });
  (!plain          ? gate_tiles<false, 0>
   : params.k == 1 ? gate_tiles<true, 1>
   : params.k == 2 ? gate_tiles<true, 2>
                   : gate_tiles<true, 0>)(params, tiling, sums);

  double balance = 0;
  for (int expert = 0; expert < columns.experts; ++expert) {
    count_choices(params, sums, Solo{}, expert, true);
    for (int group = 0; group < params.num_groups; ++group) {
      balance += summarize(params, sums, Solo{}, group, expert, true);
    }
  }
  finish_losses(params, sums, Solo{}, balance);
}

void run(const GateBackwardParams& params, Cpu) {
  const Tiling tiling(params.num_groups, params.group_tokens);
  for_each_tile(params.logits, tiling, [&](Row& row, int tile) {
    const GateBackwardParams own = params;
    row.walk(tiling, tile, [&] { gate_row_backward(own, row, tiling.group(tile)); });
  });
}

}  // namespace moe
