// The GPU's Row (see common/scores.h and common/choose.h): one token, in the registers of a team of threads.
// A lane holds packs of four neighbouring experts. What is looked up by expert id lies in shared memory. The team's
// size follows from the number of experts alone, so a token's results do not depend on the batch.
#pragma once

#include <bit>

#include "common/choose.h"
#include "cuda/team.cuh"

namespace moe {

inline constexpr int kRowThreads = 256;

template <>
struct RowMath<float> {
  static MOE_DEVICE float log(float x) { return logf(x); }
  static MOE_DEVICE float sqrt(float x) { return ptx::sqrt(x); }
};

struct RowLayout {
  int values;  // of one lane
  int lanes;
  int rows;    // of one block
  int stride;  // between the rows' keys, and their values: padded where 16-byte accesses would meet in a bank
  int ids, groups;

  RowLayout(int num_experts, int ids, int groups)
      : values(num_experts <= 32 ? 4 : 16),
        lanes(std::bit_ceil(unsigned(ceil_div(num_experts, values)))),
        rows(kRowThreads / lanes),
        stride(lanes * (values > 4 && lanes < 8 ? values + 4 : values)),
        ids(ids),
        groups(groups) {}

  // A multiple of 4. Values come first, then keys, ids and the groups' keys.
  MOE_INLINE int shared_words() const { return ceil_div(rows * (2 * stride + ids + groups), 4) * 4; }

  // Calls body.template operator()<Row>() with the Row for this layout.
  template <typename Body>
  void with_row(Body body) const;
};

// How many blocks of a kernel with __launch_bounds__(kRowThreads, 2) fill the card.
inline int resident_blocks(Cuda target, int shared_bytes) {
  constexpr int kOverhead = 2048;  // static shared memory, and what the system reserves
  const DeviceInfo& device = device_info(target.device);
  return device.multiprocessors * (2 * (shared_bytes + kOverhead) <= device.max_shared_bytes ? 2 : 1);
}

template <int kValues, bool kWide>
class Row {
 public:
  using Value = float;
  using Key = int32_t;

  const Team<kWide> team;
  float z[kValues], s[kValues], d[kValues], sums[kValues];
  float* const values;
  int32_t *const keys, *const ids, *const group_keys;
  bool real;

  MOE_DEVICE Row(const Logits& logits, const RowLayout& layout, int32_t* shared)
      : team(layout.lanes),
        values(reinterpret_cast<float*>(shared) + team.index() * layout.stride),
        keys(shared + (layout.rows + team.index()) * layout.stride),
        ids(shared + 2 * layout.rows * layout.stride + team.index() * (layout.ids + layout.groups)),
        group_keys(ids + layout.ids),
        logits_(logits),
        layout_(layout) {}

  // Puts the block's teams on the tokens from `first` on. Those at or past `end` repeat the last, and write nothing.
  // Returns false where the caller's warp has no part in any token, nor in any barrier, and may skip the work.
  MOE_DEVICE bool seek(int first, int end) {
    present_ = first + team.index() < end;
    token_ = min(first + team.index(), end - 1);
    real = present_ && logits_.is_real(token_);
    return kWide || __any_sync(kAllLanes, present_);
  }

  MOE_DEVICE int token() const { return token_; }
  MOE_DEVICE bool exists(int i) const { return expert(i) < logits_.num_experts; }
  static MOE_DEVICE float lane_of(float value, Token<1>) { return value; }

  template <typename F>
  static MOE_DEVICE void each(F f) {
    MOE_UNROLL
    for (int i = 0; i < kValues; ++i) f(i);
  }

  template <typename F>
  MOE_DEVICE float sum(F f) const {
    float parts[4] = {};
    each([&](int i) { parts[i % 4] = i < 4 ? f(i) : parts[i % 4] + f(i); });
    return team.sum((parts[0] + parts[1]) + (parts[2] + parts[3]));
  }

  template <typename F>
  MOE_DEVICE float max(F f) const {
    float top = -kInfinity;
    each([&](int i) { top = fmaxf(top, f(i)); });
    return team.max(top);
  }

  template <typename T, typename F>
  MOE_DEVICE void publish(T* array, F f) const {
    each_pack([&](int i) { Pack<T, 4>{{f(i), f(i + 1), f(i + 2), f(i + 3)}}.store(array + expert(i)); });
    team.sync();
  }

  MOE_DEVICE void collect(const float* array, float (&part)[kValues]) const {
    team.sync();
    each_pack([&](int i) { unpack(Pack<float, 4>::load(array + expert(i)), part, i); });
    team.sync();
  }

  template <typename F>
  MOE_DEVICE void for_each_expert(const float* from, F f) const {
    float part[kValues];
    load(from, part, 0);
    each([&](int i) { f(i, part[i]); });
  }

  template <typename F>
  MOE_DEVICE void for_each_token(F f) const {
    f(Token<1>{token_, present_, 0, ids, keys, values});
  }

  MOE_DEVICE void load_tokens(AnyFloats matrix, float (&part)[kValues], float padding) const {
    with_token(matrix, [&](const auto* from) { load(from, part, padding); });
  }

  MOE_DEVICE void store_tokens(AnyFloats matrix, const float (&part)[kValues]) const {
    if (!present_) return;
    with_token(matrix, [&]<typename T>(T* to) {
      if (is_packed(to)) {
        each_pack([&](int i) {
          if (exists(i)) Pack<T, 4>::round({part[i], part[i + 1], part[i + 2], part[i + 3]}).store(to + expert(i));
        });
      } else {
        each([&](int i) {
          if (exists(i)) to[expert(i)] = T(part[i]);
        });
      }
    });
  }

  // A tournament: each pack keeps its best in a register, and only the pack that has won plays again.
  MOE_DEVICE void pick(int first, int last) const {
    long long best[kValues / 4];
    each_pack([&](int i) { best[i / 4] = best_of_pack(expert(i)); });
    for (int j = first; j < last; ++j) {
      long long own = best[0];
      each_pack([&](int i) { own = ::max(own, best[i / 4]); });
      if (own != team.max(own)) continue;
      const int winner = ids[j] = ~int(own);
      keys[winner] = kClosed;
      const long long next = best_of_pack(winner & ~3);
      each_pack([&](int i) { best[i / 4] = expert(i) == (winner & ~3) ? next : best[i / 4]; });
    }
    team.sync();
  }

  // Calls emit(expert, total) once for each expert, with the total of `sums` over the block. Overwrites `values`.
  template <typename Emit>
  MOE_DEVICE void total_sums(const int32_t* shared, Emit emit) {
    for (int distance = team.size; distance < 32; distance *= 2) {
      each([&](int i) { sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance); });
    }
    publish(values, [&](int i) { return sums[i]; });
    __syncthreads();
    for (int expert = threadIdx.x; expert < logits_.num_experts; expert += kRowThreads) {
      float total = 0;
      for (int row = 0; row < layout_.rows; row += ::max(32 / team.size, 1)) {
        total += reinterpret_cast<const float*>(shared)[row * layout_.stride + expert];
      }
      emit(expert, total);
    }
    __syncthreads();
  }

 private:
  MOE_DEVICE int expert(int i) const { return (i / 4 * team.size + team.lane) * 4 + i % 4; }

  template <typename F>
  static MOE_DEVICE void each_pack(F f) {
    MOE_UNROLL
    for (int i = 0; i < kValues; i += 4) f(i);
  }

  template <typename T>
  static MOE_DEVICE void unpack(Pack<T, 4> pack, float (&part)[kValues], int first) {
    MOE_UNROLL
    for (int i = 0; i < 4; ++i) part[first + i] = pack[i];
  }

  template <typename T>
  MOE_DEVICE bool is_packed(const T* row) const {
    return logits_.num_experts % 4 == 0 && uintptr_t(row) % sizeof(Pack<T, 4>) == 0;
  }

  template <typename F>
  MOE_DEVICE void with_token(AnyFloats matrix, F f) const {
    const int64_t first = int64_t{token_} * logits_.num_experts;
    if (matrix.dtype == DType::kFloat32) return f(static_cast<float*>(matrix.data) + first);
    if (matrix.dtype == DType::kBFloat16) return f(static_cast<nv_bfloat16*>(matrix.data) + first);
    f(static_cast<half*>(matrix.data) + first);
  }

  template <typename T>
  MOE_DEVICE void load(const T* from, float (&part)[kValues], float padding) const {
    each([&](int i) { part[i] = padding; });
    if (is_packed(from)) {
      each_pack([&](int i) {
        if (exists(i)) unpack(Pack<T, 4>::load(from + expert(i)), part, i);
      });
    } else {
      each([&](int i) {
        if (exists(i)) part[i] = float(from[expert(i)]);
      });
    }
  }

  // The key above the inverted id, so that of two equal keys the lower id is the larger.
  MOE_DEVICE long long best_of_pack(int first) const {
    const auto pack = Pack<int32_t, 4>::load(keys + first);
    int key = pack.words[0], id = first;
    MOE_UNROLL
    for (int i = 1; i < 4; ++i) {
      if (pack.words[i] > key) key = pack.words[i], id = first + i;
    }
    return static_cast<long long>(key) << 32 | uint32_t(~id);
  }

  const Logits& logits_;
  const RowLayout& layout_;
  int token_;
  bool present_;
};

template <typename Body>
void RowLayout::with_row(Body body) const {
  static_assert(16 * kRowThreads >= kMaxExperts);
  if (values == 4) return body.template operator()<Row<4, false>>();
  if (lanes <= 32) return body.template operator()<Row<16, false>>();
  body.template operator()<Row<16, true>>();
}

}  // namespace moe
