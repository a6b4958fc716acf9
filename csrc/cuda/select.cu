// Dropping where a slot's fate does not follow from its rank alone. A block takes one run of competing slots.
#include "cuda/select.cuh"

#include "common/runs.h"
#include "cuda/collective.cuh"

namespace moe {
namespace {

constexpr int kDigits = 256;  // also the least number of threads
constexpr int kMaxThreads = 1024;

struct Arguments : DropParams {
  Runs runs;
};

// The limits never fall, so after slot i the pool holds n(i) = min(n(i - 1) + 1, limit(i)) slots. Unrolled, that is
// i + 1 + the least of 0 and limit(m) - (m + 1) over m <= i: a scan. Slot i is kept if n(i - 1) < limit(i).
MOE_DEVICE void keep_prefix(const Arguments& args, const int32_t* slots, int size) {
  const int tokens = args.slots.group_tokens();
  for (int first = 0, carry = 0; first < size; first += blockDim.x) {
    const int i = first + threadIdx.x;
    const int spare_before = i > 0 && i < size ? args.prefix_limit(slots[i - 1], tokens) - i : 0;
    const int held = i + scan_block(spare_before, carry, Minimum{});
    if (i < size) args.decide(slots[i], held < args.prefix_limit(slots[i], tokens));
  }
}

// Finds the standing of the last slot to be kept, a byte at a time from the top, and keeps the earliest of its equals.
MOE_DEVICE void keep_best(const Arguments& args, const int32_t* slots, int size) {
  __shared__ int counts[kDigits], found_digit, found_room;
  uint64_t bar = 0;
  int room = args.capacity;  // for the slots whose standing begins as `bar` does
  for (int shift = args.standing_bits() - 8; shift >= 0 && size > args.capacity && room > 0; shift -= 8) {
    if (threadIdx.x < kDigits) counts[threadIdx.x] = 0;
    __syncthreads();
#pragma unroll 4
    for (int i = threadIdx.x; i < size; i += blockDim.x) {
      const uint64_t digit = (args.standing(slots[i]) ^ bar) >> shift;
      if (digit < kDigits) atomicAdd(counts + digit, 1);
    }
    __syncthreads();
    const int digit = kDigits - 1 - int(threadIdx.x), count = digit >= 0 ? counts[digit] : 0;
    int total = 0;
    const int above = scan_block(count, total) - count;
    if (above < room && room <= above + count) found_digit = digit, found_room = room - above;
    __syncthreads();
    bar |= uint64_t(found_digit) << shift;
    room = found_room;
  }
  for (int first = 0, equals = 0; first < size; first += blockDim.x) {
    const int i = first + threadIdx.x;
    const uint64_t standing = i < size ? args.standing(slots[i]) : 0;
    const bool has_room = scan_block(i < size && standing == bar, equals) <= room;
    const bool kept = room > 0 && (standing > bar || (standing == bar && has_room));
    if (i < size) args.decide(slots[i], kept || args.is_exempt(slots[i]));
  }
}

__global__ void __launch_bounds__(kMaxThreads) select_kernel(const __grid_constant__ Arguments args) {
  ptx::await_previous_kernel();
  const int begin = args.runs.offsets[blockIdx.x], size = args.runs.offsets[blockIdx.x + 1] - begin;
  if (args.keyed()) {
    keep_best(args, args.runs.slots + begin, size);
  } else {
    keep_prefix(args, args.runs.slots + begin, size);
  }
}

}  // namespace

void select_slots(const DropParams& params, Cuda target) {
  const Runs runs = list_runs(params, target);
  const int threads = params.slots.size() / runs.count > 2 * kMaxThreads ? kMaxThreads : kDigits;
  launch(target, select_kernel, runs.count, threads, 0, Arguments{params, runs});
}

}  // namespace moe
