// Permute and unpermute. Threads share out the tokens, so each token is read or written once.
#include "common/permute.h"

#include <vector>

#include "cpu/rows.h"

namespace moe {
namespace {

template <typename T>
void permute(const PermuteParams& params) {
  const SlotMap& map = params.map;
  const int64_t width = params.width;
  T* const rows = static_cast<T*>(params.rows);

  parallel_for(map.num_tokens, grain(width * map.k), [&](int64_t begin, int64_t end) {
    for (int64_t slot = begin * map.k; slot < end * map.k; ++slot) {
      const T* const token = static_cast<const T*>(params.x) + slot / map.k * width;
      const int64_t row = map.row_of_slot[slot];
      const bool placed = in_range(row, map.num_rows);
      if (params.dots.data) {
        write(params.dots, slot, placed ? dot(token, static_cast<const T*>(params.other) + row * width, width) : 0.0f);
      }
      if (!placed || !rows) continue;
      T* const to = rows + row * width;
      if (params.weights.data) {
        const float weight = read(params.weights, slot);
        for_each_vector(width, [&](int64_t i, auto count) { store(to + i, weight * load(token + i, count), count); });
      } else {
        std::copy_n(token, width, to);
      }
    }
  });

  if (!rows) return;
  parallel_for(map.num_rows, grain(width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      if (!in_range(map.slot_of_row[row], map.num_tokens * map.k)) std::fill_n(rows + row * width, width, T{});
    }
  });
}

template <typename T>
void unpermute(const UnpermuteParams& params) {
  struct Term {
    const T* row;
    float weight;
  };
  const SlotMap& map = params.map;
  const int64_t width = params.width;

  parallel_for(map.num_tokens, grain(width * map.k), [&](int64_t begin, int64_t end) {
    std::vector<Term> terms;
    for (int64_t token = begin; token < end; ++token) {
      terms.clear();
      for (int64_t slot = token * map.k; slot < (token + 1) * map.k; ++slot) {
        const int64_t row = map.row_of_slot[slot];
        if (!in_range(row, map.num_rows)) continue;
        terms.push_back(
            {static_cast<const T*>(params.rows) + row * width, params.weights.data ? read(params.weights, slot) : 1});
      }
      T* const to = static_cast<T*>(params.y) + token * width;
      int64_t start = 0;
      for (; start + 4 * kLanes <= width; start += 4 * kLanes) {
        Vec sums[4] = {};
        for (const Term& term : terms) {
          for (int i = 0; i < 4; ++i) sums[i] += term.weight * load(term.row + start + i * kLanes);
        }
        for (int i = 0; i < 4; ++i) store(to + start + i * kLanes, sums[i]);
      }
      for (; start < width; start += kLanes) {
        Vec sum = {};
        for (const Term& term : terms) sum += term.weight * load(term.row + start, width - start);
        store(to + start, sum, width - start);
      }
    }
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
