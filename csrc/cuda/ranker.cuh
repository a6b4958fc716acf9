// Numbers the items of each bucket in their order, across the grid: the core of a stable counting sort.
//
// Items come in equal groups, a group is cut into tiles, a block takes a tile, and each of its warps a contiguous part.
// Warps count their parts, the grid scans each bucket's counts over the tiles, and warps then walk their parts again,
// ranking 32 items at a time with match.any. A lone tile keeps everything in shared memory and needs no grid barrier.
#pragma once

#include <algorithm>

#include "cuda/collective.cuh"

namespace moe {

inline constexpr int kRankerThreads = 512;

struct RankerLayout {
  int buckets, groups, tiles_per_group, tiles;
  int warps;       // that count; each needs shared memory for every bucket
  int blocks;      // at most one to a multiprocessor, so that all are resident
  int32_t* table;  // [buckets, tiles], or null for a lone tile

  RankerLayout(Cuda target, int buckets, int groups, int group_items) : buckets(buckets), groups(groups) {
    constexpr int kLoneTile = 4096, kTile = 2048, kCounters = 12288;
    const int multiprocessors = device_info(target.device).multiprocessors;
    const int wanted = group_items <= kLoneTile ? 1 : ceil_div(group_items, std::max(kTile, buckets));
    tiles_per_group = std::clamp(multiprocessors / groups, 1, wanted);
    tiles = groups * tiles_per_group;
    warps = std::clamp(ceil_div(group_items, 32), 1, std::min(kRankerThreads / 32, kCounters / buckets));
    blocks = std::min(tiles, multiprocessors);
    table = tiles > 1 ? target.scratch.array<int32_t>(int64_t{buckets} * tiles) : nullptr;
  }

  MOE_INLINE int shared_ints() const { return (warps + 1) * buckets; }
};

// `bucket_of(group, item)` gives a bucket, or -1 for none. All threads of the grid make every call.
class Ranker {
 public:
  MOE_DEVICE Ranker(const RankerLayout& layout, int32_t* shared)
      : layout_(layout), next_(shared), table_(layout.table ? layout.table : shared + layout.warps * layout.buckets) {}

  template <typename BucketOf>
  MOE_DEVICE void count(int group_items, BucketOf bucket_of) {
    for (int tile = blockIdx.x; tile < layout_.tiles; tile += gridDim.x) {
      count_tile(tile, group_items, bucket_of);
      for (int bucket = threadIdx.x; bucket < layout_.buckets; bucket += kRankerThreads) {
        int total = 0;
        for (int warp = 0; warp < layout_.warps; ++warp) total += next_[warp * layout_.buckets + bucket];
        column(bucket)[tile] = total;
      }
    }
    sync_grid();
    if (layout_.tiles == 1) return;
    for (int bucket = warp_index() * gridDim.x + blockIdx.x; bucket < layout_.buckets;
         bucket += gridDim.x * (kRankerThreads / 32)) {
      for (int first = 0, carry = 0; first < layout_.tiles; first += 32) {
        const int tile = first + lane_index();
        const int sum = carry + scan_warp(tile < layout_.tiles ? column(bucket)[tile] : 0);
        if (tile < layout_.tiles) column(bucket)[tile] = sum;
        carry = __shfl_sync(kAllLanes, sum, 31);
      }
    }
    sync_grid();
  }

  // After count(): the bucket's items in the groups before `group`, which may be the number of groups.
  MOE_DEVICE int before_group(int group, int bucket) const {
    return before_tile(group * layout_.tiles_per_group, bucket);
  }

  // After count(): calls emit(group, item, bucket, rank) for each item. A group's ranks start at start(group, bucket).
  template <typename BucketOf, typename Start, typename Emit>
  MOE_DEVICE void rank(int group_items, BucketOf bucket_of, Start start, Emit emit) {
    for (int tile = blockIdx.x; tile < layout_.tiles; tile += gridDim.x) {
      const int group = tile / layout_.tiles_per_group;
      if (layout_.tiles > gridDim.x) count_tile(tile, group_items, bucket_of);
      for (int bucket = threadIdx.x; bucket < layout_.buckets; bucket += kRankerThreads) {
        int rank = start(group, bucket) + before_tile(tile, bucket) - before_group(group, bucket);
        for (int warp = 0; warp < layout_.warps; ++warp) {
          int32_t& next = next_[warp * layout_.buckets + bucket];
          const int count = next;
          next = rank;
          rank += count;
        }
      }
      __syncthreads();
      walk(tile, group_items, bucket_of, [&](int32_t* next, int item, bool present, int bucket) {
        const unsigned peers = __match_any_sync(kAllLanes, bucket);
        const int rank = bucket < 0 ? -1 : next[bucket] + __popc(peers & ((1u << lane_index()) - 1));
        __syncwarp();
        if (bucket >= 0 && peers >> lane_index() == 1) next[bucket] = rank + 1;
        __syncwarp();
        if (present) emit(group, item, bucket, rank);
      });
    }
  }

 private:
  MOE_DEVICE int32_t* column(int bucket) const { return table_ + int64_t{bucket} * layout_.tiles; }
  MOE_DEVICE int before_tile(int tile, int bucket) const { return tile ? column(bucket)[tile - 1] : 0; }

  // Calls body(the warp's counters, item, present, bucket) in all lanes, for each 32 items of this warp's part.
  template <typename BucketOf, typename Body>
  MOE_DEVICE void walk(int tile, int group_items, BucketOf bucket_of, Body body) const {
    constexpr int kInFlight = 4;
    const int warp = warp_index(), group = tile / layout_.tiles_per_group;
    if (warp >= layout_.warps) return;
    const int part = ceil_div(group_items, 32 * layout_.tiles_per_group * layout_.warps) * 32;
    const int begin = (tile % layout_.tiles_per_group * layout_.warps + warp) * part;
    const int end = min(begin + part, group_items);
    for (int first = begin; first < end; first += 32 * kInFlight) {
      int buckets[kInFlight];
      MOE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int item = first + 32 * i + lane_index();
        buckets[i] = item < end ? bucket_of(group, item) : -1;
      }
      MOE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const int item = first + 32 * i + lane_index();
        if (first + 32 * i < end) body(next_ + warp * layout_.buckets, item, item < end, buckets[i]);
      }
    }
  }

  template <typename BucketOf>
  MOE_DEVICE void count_tile(int tile, int group_items, BucketOf bucket_of) {
    __syncthreads();
    for (int i = threadIdx.x; i < layout_.warps * layout_.buckets; i += kRankerThreads) next_[i] = 0;
    __syncthreads();
    walk(tile, group_items, bucket_of, [](int32_t* counts, int, bool, int bucket) {
      if (bucket >= 0) atomicAdd(counts + bucket, 1);
    });
    __syncthreads();
  }

  const RankerLayout& layout_;
  int32_t* const next_;   // [warps, buckets]: a count, and then the next rank
  int32_t* const table_;  // the count of each bucket in each tile, and then up to and including it
};

}  // namespace moe
