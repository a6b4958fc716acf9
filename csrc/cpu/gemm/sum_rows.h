// The gradient of a bias.
#pragma once

#include "cpu/rows.h"

namespace moe::inline MOE_CPU {

// out = the sum of weights[r] * rows[r], with ones for null weights. Threads share out strips of columns. Rows are
// summed in short runs, and what adding a run to the total loses goes into the next, so that errors do not pile up.
template <typename T>
void sum_rows(const T* rows, int count, int width, const float* weights, T* out) {
  constexpr int kStrip = 512, kRun = 16;
  parallel_for(ceil_div(width, kStrip), grain(int64_t{count} * kStrip), [=](int64_t begin, int64_t end) {
    for (int64_t start = begin * kStrip; start < end * kStrip; start += kStrip) {
      const int64_t columns = std::min<int64_t>(kStrip, width - start);
      Vec sums[kStrip / kLanes] = {}, lost[kStrip / kLanes] = {};
      for (int first = 0; first < count; first += kRun) {
        for_each_vector(columns, [&](int64_t i, auto lanes) {
          Vec run = lost[i / kLanes];
          for (int64_t row = first; row < std::min(first + kRun, count); ++row) {
            run += (weights ? weights[row] : 1.0f) * load(rows + row * width + start + i, lanes);
          }
          const Vec sum = sums[i / kLanes] + run, rest = run - (sum - sums[i / kLanes]);
          sums[i / kLanes] = sum;
          lost[i / kLanes] = sum - sum == 0 ? rest : Vec{};  // an infinite sum stays one
        });
      }
      for_each_vector(columns, [&](int64_t i, auto lanes) { store(out + start + i, sums[i / kLanes], lanes); });
    }
  });
}

}  // namespace moe::inline MOE_CPU
