// Permute and unpermute. Each is a gather, in which threads share out the output and write it from front to back: a
// fresh page is then filled while it is still in cache. The rows of a later output are fetched beside the present ones.
#include "common/permute.h"

#include <span>
#include <vector>

#include "cpu/rows.h"

namespace moe {
namespace {

constexpr int64_t kLeastStreamedBytes = 2 << 20;  // past the cores' own caches, a plain store first fetches its line
constexpr int kStepVectors = 4;
constexpr int kStep = kStepVectors * kLanes;

// How many outputs ahead to fetch, where each reads `bytes`.
int64_t rows_ahead(int64_t bytes) { return 1 + 4096 / (bytes + kCacheLine); }

bool is_worth_streaming(const void* out, int64_t rows, int64_t row_bytes) {
  return rows * row_bytes >= kLeastStreamedBytes && (reinterpret_cast<uintptr_t>(out) | row_bytes) % kCacheLine == 0;
}

template <typename T>
MOE_INLINE void prefetch_step(const T* from) {
  for (size_t byte = 0; byte < kStep * sizeof(T); byte += kCacheLine) prefetch_to_l2(from, byte);
}

// Copies a row, and fetches one that will be copied soon.
MOE_INLINE void copy_row(const void* from_row, const void* next, int64_t bytes, void* to_row, bool streamed) {
  const char* const from = static_cast<const char*>(from_row);
  char* const to = static_cast<char*>(to_row);
  int64_t line = 0;
  for (; line + kCacheLine <= bytes; line += kCacheLine) {
    prefetch_to_l2(next, line);
    for (int64_t at = line; at < line + kCacheLine; at += sizeof(Vec)) {
      float* const place = reinterpret_cast<float*>(to + at);
      streamed ? stream(place, load_bytes<Vec>(from + at)) : store(place, load_bytes<Vec>(from + at));
    }
  }
  std::copy(from + line, from + bytes, to + line);
}

template <typename T>
struct Term {
  const T *row, *next;  // `next` is to be fetched meanwhile
  float weight;
};

template <typename T>
MOE_INLINE void sum_terms(std::span<const Term<T>> terms, int64_t width, T* to, bool streamed) {
  int64_t start = 0;
  for (; start + kStep <= width; start += kStep) {
    Vec sums[kStepVectors] = {};
    for (const Term<T>& term : terms) {
      prefetch_step(term.next + start);
      for (int i = 0; i < kStepVectors; ++i) sums[i] += term.weight * load(term.row + start + i * kLanes);
    }
    Vec rounded[kStep * sizeof(T) / sizeof(Vec)];
    T* const place = streamed ? reinterpret_cast<T*>(rounded) : to + start;
    for (int i = 0; i < kStepVectors; ++i) store(place + i * kLanes, sums[i]);
    for (size_t i = 0; streamed && i < std::size(rounded); ++i) {
      stream(reinterpret_cast<float*>(to + start) + i * kLanes, rounded[i]);
    }
  }
  for (; start < width; start += kLanes) {
    Vec sum = {};
    for (const Term<T>& term : terms) sum += term.weight * load(term.row + start, width - start);
    store(to + start, sum, width - start);
  }
}

template <typename T>
void permute(const PermuteParams& params) {
  const SlotMap map = params.map;
  const int64_t width = params.width, num_slots = map.num_tokens * map.k;
  const T* const x = static_cast<const T*>(params.x);
  const int64_t row_bytes = width * sizeof(T);
  const int64_t ahead = rows_ahead(row_bytes);
  const bool streamed = is_worth_streaming(params.rows, map.num_rows, row_bytes);
  if (params.dots.data) fill_zeros(params.dots, num_slots);

  parallel_for(map.num_rows, grain(width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      T* const to = params.rows ? static_cast<T*>(params.rows) + row * width : nullptr;
      const int slot = map.slot_of_row[row];
      if (!in_range(slot, num_slots)) {
        if (to) std::fill_n(to, width, T{});
        continue;
      }
      const T* const token = x + slot / map.k * width;
      const int next_slot = map.slot_of_row[std::min(row + ahead, end - 1)];
      const T* const next = in_range(next_slot, num_slots) ? x + next_slot / map.k * width : token;
      if (to && params.weights.data) {
        const Term<T> term{token, next, read(params.weights, slot)};
        sum_terms<T>({&term, 1}, width, to, streamed);
      } else if (to) {
        copy_row(token, next, row_bytes, to, streamed);
      }
      if (params.dots.data && map.row_of_slot[slot] == row) {
        write(params.dots, slot, dot(token, static_cast<const T*>(params.other) + row * width, width));
      }
    }
    finish_streaming();
  });
}

template <typename T>
void unpermute(const UnpermuteParams& params) {
  const SlotMap map = params.map;
  const int64_t width = params.width;
  const int64_t ahead = rows_ahead(width * map.k * sizeof(T));
  const T* const rows = static_cast<const T*>(params.rows);
  const bool streamed = is_worth_streaming(params.y, map.num_tokens, width * sizeof(T));

  parallel_for(map.num_tokens, grain(width * map.k), [&](int64_t begin, int64_t end) {
    std::vector<Term<T>> terms(map.k);
    for (int64_t token = begin; token < end; ++token) {
      size_t count = 0;
      for (int64_t slot = token * map.k; slot < (token + 1) * map.k; ++slot) {
        const int64_t row = map.row_of_slot[slot],
                      next = token + ahead < end ? map.row_of_slot[slot + ahead * map.k] : row;
        if (!in_range(row, map.num_rows)) continue;
        terms[count++] = {rows + row * width, rows + (in_range(next, map.num_rows) ? next : row) * width,
                          params.weights.data ? read(params.weights, slot) : 1};
      }
      sum_terms<T>({terms.data(), count}, width, static_cast<T*>(params.y) + token * width, streamed);
    }
    finish_streaming();
  });
}

}  // namespace

void run(const PermuteParams& params, Cpu) {
  with_type(params.dtype, [&]<typename T> { permute<T>(params); });
}

void run(const UnpermuteParams& params, Cpu) {
  with_type(params.dtype, [&]<typename T> { unpermute<T>(params); });
}

}  // namespace moe
