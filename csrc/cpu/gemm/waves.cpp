#include "cpu/gemm/waves.h"

#include "cpu/gemm/block.h"

namespace moe::inline MOE_CPU {

std::vector<Wave> cut_waves(const Groups& groups, Cuts cuts) {
  const int limit = kBlockRows * thread_count();
  std::vector<Wave> waves;
  for (int expert = 0; expert < groups.num_experts; ++expert) {
    const Range rows{groups.offsets[expert], groups.offsets[expert + 1]};
    if (rows.size() == 0) continue;
    // Each part reads the weights again, so only an expert far over the limit is cut.
    const int parts = cuts == Cuts::kAnywhere ? ceil_div(rows.size(), 4 * limit) : 1;
    const int length = ceil_div(rows.size(), parts);
    for (int first = rows.begin; first < rows.end; first += length) {
      const int count = rows.part(first, length).size();
      if (waves.empty() || waves.back().num_rows + count > limit) waves.push_back({first, 0, {}});
      Wave& wave = waves.back();
      wave.shares.push_back({expert, wave.num_rows, count});
      wave.num_rows += count;
    }
  }
  return waves;
}

void Origins::find(const ExpertsInputs& inputs, const Wave& wave) {
  const SlotMap& map = inputs.map;
  slots.assign(wave.num_rows, -1);
  tokens.assign(wave.num_rows, -1);
  weights.assign(wave.num_rows, 0);
  for (int row = 0; row < wave.num_rows; ++row) {
    const int slot = map.slot_of_row[wave.first_row + row];
    if (!in_range(slot, map.num_tokens * map.k) || map.row_of_slot[slot] != wave.first_row + row) continue;
    slots[row] = slot;
    tokens[row] = slot / map.k;
    weights[row] = read(inputs.weights, slot);
  }
}

}  // namespace moe::inline MOE_CPU
