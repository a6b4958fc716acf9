// The statistics' counts. Each thread counts its own tokens, and adds its result to the totals.
#include "common/tally.h"

#include <atomic>
#include <vector>

#include "common/threads.h"
#include "cpu/vec.h"

namespace moe {

void run(const TallyParams& params, Cpu) {
  constexpr int kGrain = 32768;  // slots that are worth waking a thread for
  parallel_for(params.num_tokens, 1 + kGrain / (params.k + 1), [&](int64_t begin, int64_t end) {
    std::vector<int64_t> counts(params.columns());
    for (int token = begin; token < end; ++token) {
      params.count(token, [&](int column, int amount) { counts[column] += amount; });
    }
    for (int column = 0; column < params.columns(); ++column) std::atomic_ref(params.totals[column]) += counts[column];
  });
}

}  // namespace moe
