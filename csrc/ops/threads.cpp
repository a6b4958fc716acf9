#include "common/threads.h"

#include <torch/csrc/stable/ops.h>

namespace moe {

int thread_count() { return torch::stable::get_num_threads(); }

void parallel_for(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, void*), void* state) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, body, state));
}

}  // namespace moe
