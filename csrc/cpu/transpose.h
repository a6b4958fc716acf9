// Moves values between the lanes of several vectors.
#pragma once

#include "cpu/vec.h"

namespace moe::inline MOE_CPU {

using Four = float __attribute__((vector_size(16)));

// Runs of kRun lanes, from a and b in turn: each one's even runs, or (kOdd) its odd ones.
template <int kRun, int kOdd>
constexpr int alternate_runs(int lane) {
  return (lane & kRun ? kLanes : 0) + (lane & ~kRun) + kOdd * kRun;
}

// Single lanes from a and b in turn, out of the low or (kHigh) the high half of each four.
template <int kHigh>
constexpr int zip_fours(int lane) {
  return (lane & 1) * kLanes + (lane & ~3) + (lane >> 1 & 1) + 2 * kHigh;
}

// Between each two vectors that are kApart.
template <int kRun, int kApart = kRun, auto kFirst = alternate_runs<kRun, 0>, auto kSecond = alternate_runs<kRun, 1>,
          int kCount>
MOE_INLINE void exchange(Vec (&vectors)[kCount]) {
  MOE_UNROLL
  for (int i = 0; i < kCount; ++i) {
    if (i & kApart) continue;
    const Vec a = vectors[i], b = vectors[i + kApart];
    vectors[i] = shuffle<kFirst>(a, b);
    vectors[i + kApart] = shuffle<kSecond>(a, b);
  }
}

// Zipping, which is one instruction at every level, stands in for alternating single lanes; the swap makes up for it.
MOE_INLINE void transpose(Vec (&square)[kLanes]) {
  exchange<1, 1, zip_fours<0>, zip_fours<1>>(square);
  exchange<2>(square);
  MOE_UNROLL
  for (int i = 0; i < kLanes; i += 4) std::swap(square[i + 1], square[i + 2]);
  if constexpr (kLanes > 4) exchange<4 % kLanes>(square);
  if constexpr (kLanes > 8) exchange<8 % kLanes>(square);
}

// Lane 4 i + j is the sum of lanes 4 i to 4 i + 3 of v[j].
MOE_INLINE Vec sum_fours(const Vec (&v)[4]) {
  const Vec low = shuffle<zip_fours<0>>(v[0], v[1]) + shuffle<zip_fours<1>>(v[0], v[1]);
  const Vec high = shuffle<zip_fours<0>>(v[2], v[3]) + shuffle<zip_fours<1>>(v[2], v[3]);
  return shuffle<alternate_runs<2, 0>>(low, high) + shuffle<alternate_runs<2, 1>>(low, high);
}

}  // namespace moe::inline MOE_CPU
