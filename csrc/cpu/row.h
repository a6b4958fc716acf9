// The CPU's Row (see common/scores.h and common/choose.h): a token to each lane, and a vector to each expert.
// Nothing is reduced across lanes, so few experts fill the vectors as well as many, and a token's results do not depend
// on its neighbours.
#pragma once

#include <atomic>
#include <vector>

#include "common/choose.h"
#include "common/threads.h"
#include "cpu/math.h"
#include "cpu/transpose.h"

namespace moe {

template <>
struct RowMath<Vec> {
  // x = 2^n m with m in [0.75, 1.5).
  static MOE_INLINE Vec log(Vec x) {
    const IntVec n = (IntVec(x) - 0x3f400000) >> 23;
    const Vec result = __builtin_convertvector(n, Vec) * 0.693147181f + log_one_plus(Vec(IntVec(x) - (n << 23)) - 1.0f);
    return x == x ? result : x;
  }

  static MOE_INLINE Vec sqrt(Vec x) {
    for (int lane = 0; lane < kLanes; ++lane) x[lane] = __builtin_sqrtf(x[lane]);
    return x;
  }
};

inline namespace MOE_CPU {

// A team of one thread.
struct Solo {
  using Float = double;
  static constexpr int lane = 0, size = 1;

  static MOE_INLINE auto sum(auto value) { return value; }
  static MOE_INLINE void sync() {}
  static MOE_INLINE int bank() { return 0; }
  static MOE_INLINE void increment(int32_t* counter) { ++*counter; }
  static MOE_INLINE void increment_global(int32_t* counter) {
    std::atomic_ref(*counter).fetch_add(1, std::memory_order_relaxed);
  }
};

// Cuts each group of tokens into tiles of a fixed size, so that sums do not depend on the number of threads.
struct Tiling {
  static constexpr int kTokens = 256;
  int group_tokens, per_group, count;

  Tiling(int groups, int group_tokens)
      : group_tokens(group_tokens), per_group(ceil_div(group_tokens, kTokens)), count(groups * per_group) {}

  int group(int tile) const { return tile / per_group; }
  int begin(int tile) const { return group(tile) * group_tokens + tile % per_group * kTokens; }
  int end(int tile) const { return std::min(begin(tile) + kTokens, (group(tile) + 1) * group_tokens); }
};

class Row {
 public:
  using Value = Vec;
  using Key = IntVec;
  static constexpr Solo team = {};

  Vec *z, *s, *d, *sums, *values;
  IntVec *keys, *group_keys, *ids;
  IntVec real;

  explicit Row(const Logits& logits)
      : logits_(logits),
        experts_(logits.num_experts),
        blocks_(ceil_div(experts_, kBlock)),
        floats_(5 * padded_length()),
        ints_(3 * padded_length() + 2 * blocks_, IntVec{} + kClosed) {
    const int padded = padded_length();
    z = floats_.data(), s = z + padded, d = s + padded, sums = d + padded, values = sums + padded;
    keys = ints_.data(), group_keys = keys + padded, ids = group_keys + padded;
    block_keys_ = ids + padded, block_ids_ = block_keys_ + blocks_;
  }
  Row(const Row&) = delete;

  // Calls body() with the Row on each run of kLanes tokens of a tile.
  template <typename Body>
  MOE_INLINE void walk(const Tiling& tiling, int tile, Body body) {
    const int end = tiling.end(tile);
    for (first_ = tiling.begin(tile); first_ < end; first_ += kLanes) {
      tokens_ = std::min(kLanes, end - first_);
      real = IntVec{} - 1;
      if (tokens_ < kLanes || logits_.mask) {
        for (int lane = 0; lane < kLanes; ++lane) real[lane] = -(lane < tokens_ && logits_.is_real(first_ + lane));
      }
      body();
    }
  }

  static MOE_INLINE bool exists(int) { return true; }
  static MOE_INLINE float lane_of(const Vec& value, Token<kLanes> token) { return value[token.lane]; }

  template <typename F>
  MOE_INLINE void each(F f) const {
    for (int i = 0, count = experts_; i < count; ++i) f(i);
  }

  // Compensated from block to block, which keeps the rounding errors of thousands of terms small.
  // The terms are the slow part of every score, so the next tokens' logits are fetched beside them.
  template <typename F>
  MOE_INLINE Vec sum(F f) const {
    const int64_t size = size_of(logits_.values.dtype), next_tokens = int64_t{first_ + kLanes} * experts_ * size;
    const void* const logits = logits_.values.data;
    Vec total = {}, lost = {};
    for (int first = 0, count = experts_; first < count; first += kBlock) {
      Vec part = -lost;
      for (int i = first; i < std::min(first + kBlock, count); ++i) {
        prefetch_to_l2(logits, next_tokens + i * kLanes * size);
        part += f(i);
      }
      const Vec next = total + part;
      lost = next - next == 0 ? (next - total) - part : Vec{};
      total = next;
    }
    return total;
  }

  template <typename F>
  MOE_INLINE Vec max(F f) const {
    Vec tops[4];
    for (int i = 0; i < 4; ++i) tops[i] = f(std::max(experts_ - 1 - i, 0));
    for (int first = 0; first + 4 <= experts_; first += 4) {
      for (int i = 0; i < 4; ++i) tops[i] = larger(f(first + i), tops[i]);
    }
    return larger(larger(tops[0], tops[1]), larger(tops[2], tops[3]));
  }

  template <typename T, typename F>
  MOE_INLINE void publish(T* array, F f) const {
    each([&](int i) { array[i] = f(i); });
  }

  MOE_INLINE void collect(const Vec* array, Vec* part) const { std::copy_n(array, experts_, part); }

  template <typename F>
  MOE_INLINE void for_each_expert(const float* from, F f) const {
    each([&](int i) { f(i, splat(from[i])); });
  }

  template <typename F>
  MOE_INLINE void for_each_token(F f) const {
    for (int lane = 0, count = tokens_; lane < count; ++lane) {
      f(Token<kLanes>{first_ + lane, true, lane, reinterpret_cast<int32_t*>(ids), reinterpret_cast<int32_t*>(keys),
                      reinterpret_cast<float*>(values)});
    }
  }

  // Lanes past the last token repeat it.
  [[gnu::noinline]] void load_tokens(AnyFloats matrix, Vec* part, float /*padding*/) const {
    with_type(matrix.dtype, [&]<typename T> {
      const T* rows[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) {
        rows[lane] = static_cast<const T*>(matrix.data) + int64_t{first_ + std::min(lane, tokens_ - 1)} * experts_;
      }
      // A short last vector runs on into the next token, where the matrix has room, and lands in the padding.
      const bool overruns = int64_t{logits_.num_tokens - first_ - tokens_} * experts_ >= kLanes;
      for_each_vector(overruns ? ceil_div(experts_, kLanes) * kLanes : experts_, [&](int64_t start, auto count) {
        Vec square[kLanes];
        MOE_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) square[lane] = load(rows[lane] + start, count);
        transpose(square);
        MOE_UNROLL
        for (int i = 0; i < kLanes; ++i) part[start + i] = square[i];
      });
    });
  }

  [[gnu::noinline]] void store_tokens(AnyFloats matrix, const Vec* part) const {
    with_type(matrix.dtype, [&]<typename T> {
      T* const rows = static_cast<T*>(matrix.data) + int64_t{first_} * experts_;
      for_each_vector(experts_, [&](int64_t start, auto count) {
        Vec square[kLanes];
        MOE_UNROLL
        for (int i = 0; i < kLanes; ++i) square[i] = part[start + i];
        transpose(square);
        MOE_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) {
          if (lane < tokens_) store(rows + lane * experts_ + start, square[lane], count);
        }
      });
    });
  }

  // A tournament: each block of experts keeps its best, and only the blocks that have won play again.
  [[gnu::noinline]] void pick(int first, int last) const {
    const int blocks = blocks_;
    IntVec winner = {};
    for (int j = first; j < last; ++j) {
      if (j == first) {
        for (int block = 0; block < blocks; ++block) play<false>(block, winner);
      } else if (blocks <= kLanes) {
        for (int block = 0; block < blocks; ++block) play<true>(block, winner);
      } else {
        for (int lane = 0; lane < kLanes; ++lane) keys[ids[j - 1][lane]][lane] = kClosed;
        for (int lane = 0; lane < kLanes; ++lane) play<false>(unsigned(ids[j - 1][lane]) / kBlock, winner);
      }
      IntVec best = block_keys_[0];
      winner = block_ids_[0];
      for (int block = 1; block < blocks; ++block) {
        winner = block_keys_[block] > best ? block_ids_[block] : winner;
        best = larger(block_keys_[block], best);
      }
      ids[j] = winner;
    }
  }

 private:
  static constexpr int kBlock = 8;

  // Whole blocks and whole vectors, and one more, which keeps the arrays out of one another's cache sets.
  int padded_length() const { return ceil_div(experts_, 16) * 16 + 1; }

  template <bool kCloseWinner>
  MOE_INLINE void play(int block, IntVec winner) const {
    IntVec* const own = keys + block * kBlock;
    const IntVec place = winner - block * kBlock;
    IntVec best = IntVec{} + kClosed, best_place = {};
    MOE_UNROLL
    for (int i = 0; i < kBlock; ++i) {
      if (kCloseWinner) own[i] = place == i ? IntVec{} + kClosed : own[i];
      const IntVec key = own[i];
      best_place = key > best ? IntVec{} + i : best_place;
      best = larger(key, best);
    }
    block_keys_[block] = best;
    block_ids_[block] = best_place + block * kBlock;
  }

  const Logits logits_;
  const int experts_, blocks_;
  int first_ = 0, tokens_ = 0;
  std::vector<Vec> floats_;
  std::vector<IntVec> ints_;
  IntVec *block_keys_, *block_ids_;
};

// Calls body(row, tile) for each tile, across threads.
template <typename Body>
void for_each_tile(const Logits& logits, const Tiling& tiling, Body body) {
  constexpr int kGrain = 16384;  // logits that are worth waking a thread for
  const int tile_logits = std::min(tiling.group_tokens, Tiling::kTokens) * logits.num_experts;
  parallel_for(tiling.count, 1 + kGrain / (tile_logits + 1), [&](int64_t begin, int64_t end) __attribute__((flatten)) {
    Row row(logits);
    for (int tile = begin; tile < end; ++tile) body(row, tile);
  });
}

}  // namespace MOE_CPU
}  // namespace moe
