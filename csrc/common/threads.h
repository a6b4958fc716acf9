// Torch's thread pool, for the CPU kernels. csrc/ops/threads.cpp connects it.
#pragma once

#include <cstdint>

namespace moe {

int thread_count();

void parallel_for(int64_t count, int64_t grain, void (*body)(int64_t begin, int64_t end, void* state), void* state);

// Calls body(begin, end) on contiguous parts of [0, count), each at least `grain` long and one to a thread.
// An exception from `body` loses its text, so check arguments first.
template <typename Body>
void parallel_for(int64_t count, int64_t grain, Body body) {
  parallel_for(
      count, grain, [](int64_t begin, int64_t end, void* state) { (*static_cast<Body*>(state))(begin, end); }, &body);
}

}  // namespace moe
