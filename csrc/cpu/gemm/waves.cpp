#include "cpu/gemm/waves.h"

namespace moe::inline MOE_CPU {

std::vector<Wave> cut_waves(const Groups& groups, int64_t row_bytes, Cuts cuts) {
  const int limit = std::clamp<int64_t>((8 << 20) / row_bytes, 288, 1024) * thread_count();
  std::vector<Wave> waves;
  for (int expert = 0; expert < groups.num_experts; ++expert) {
    const int64_t start = groups.offsets[expert], rows = groups.offsets[expert + 1] - start;
    // Equal parts have half the limit or more, so they take the method of the whole, and get its bits.
    const int parts = cuts == Cuts::kAnywhere ? ceil_div(rows, limit) : rows > 0;
    for (int part = 0; part < parts; ++part) {
      const int64_t first = start + rows * part / parts;
      const int count = start + rows * (part + 1) / parts - first;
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
