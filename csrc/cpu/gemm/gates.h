// Reads and writes a row of the pre-activation, or of its gradient, as vectors of gates and ups.
#pragma once

#include "common/activation.h"
#include "cpu/math.h"

namespace moe::inline MOE_CPU {

template <int kOdd>
constexpr int every_other(int lane) {
  return 2 * lane + kOdd;
}

template <int kHigh>
constexpr int zip(int lane) {
  return (lane & 1) * kLanes + lane / 2 + kHigh * kLanes / 2;
}

// The activation of columns [start, start + count) of n, at most one vector, from a row of the pre-activation.
template <typename T>
MOE_INLINE Activated<Vec> activate_columns(const Activation& activation, const T* pre, int64_t n, int64_t start,
                                           int64_t count) {
  Vec gate[1], up[1] = {};
  if (activation.gating == Gating::kInterleaved) {
    const Vec low = load(pre + 2 * start, 2 * count);
    const Vec high = 2 * count > kLanes ? load(pre + 2 * start + kLanes, 2 * count - kLanes) : Vec{};
    gate[0] = shuffle<every_other<0>>(low, high);
    up[0] = shuffle<every_other<1>>(low, high);
  } else {
    gate[0] = load(pre + start, count);
    if (activation.gating == Gating::kHalves) up[0] = load(pre + n + start, count);
  }
  Activated<Vec> out[1];
  activate(activation, gate, up, out);
  return out[0];
}

// Stores what belongs to the same columns' gates and ups.
template <typename T>
MOE_INLINE void store_columns(Gating gating, T* row, int64_t n, int64_t start, int64_t count, Vec gate, Vec up) {
  if (gating == Gating::kInterleaved) {
    store(row + 2 * start, shuffle<zip<0>>(gate, up), 2 * count);
    if (2 * count > kLanes) store(row + 2 * start + kLanes, shuffle<zip<1>>(gate, up), 2 * count - kLanes);
  } else {
    store(row + start, gate, count);
    if (gating == Gating::kHalves) store(row + n + start, up, count);
  }
}

}  // namespace moe::inline MOE_CPU
