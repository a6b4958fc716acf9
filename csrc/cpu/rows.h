// Small operations on rows that several kernels share.
#pragma once

#include "common/threads.h"
#include "cpu/vec.h"

namespace moe::inline MOE_CPU {

// Rows of work that are worth waking a thread for.
inline int64_t grain(int64_t row_elements) { return 1 + 32768 / (row_elements + 1); }

template <typename T>
void fill_zeros(T* to, int64_t count) {
  parallel_for(count, 4 * grain(0),
               [=](int64_t begin, int64_t end) { std::memset(to + begin, 0, (end - begin) * sizeof(T)); });
}

inline void fill_zeros(AnyFloats to, int64_t count) {
  fill_zeros(static_cast<char*>(to.data), count * size_of(to.dtype));
}

template <typename T>
float dot(const T* a, const T* b, int64_t width) {
  Vec sums[4] = {};
  int64_t start = 0;
  for (; start + 4 * kLanes <= width; start += 4 * kLanes) {
    for (int i = 0; i < 4; ++i) sums[i] += load(a + start + i * kLanes) * load(b + start + i * kLanes);
  }
  for (; start < width; start += kLanes) sums[0] += load(a + start, width - start) * load(b + start, width - start);
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

}  // namespace moe::inline MOE_CPU
