// The fused kernels take the rows in waves: runs of up to a thousand rows a thread, and fewer if they are wide, which
// go through every step before the next run starts. That bounds the memory between the steps, which is paged in once.
// This cuts the waves, and moves their rows from and to token order.
#pragma once

#include <array>
#include <numeric>
#include <vector>

#include "common/experts.h"
#include "cpu/gemm/multiply.h"
#include "cpu/rows.h"

namespace moe::inline MOE_CPU {

// An expert's rows in a wave, counted from the wave's first.
struct Share {
  int expert;
  int64_t first;
  int count;
};

struct Wave {
  int64_t first_row;
  int num_rows;
  std::vector<Share> shares;
};

enum class Cuts { kAnywhere, kBetweenExperts };

// `row_bytes` is what the steps keep of each row.
std::vector<Wave> cut_waves(const Groups& groups, int64_t row_bytes, Cuts cuts);

inline int64_t most_rows(const std::vector<Wave>& waves) {
  int rows = 0;
  for (const Wave& wave : waves) rows = std::max(rows, wave.num_rows);
  return rows;
}

// Room for `rows` rows of each width, or null for a width of 0. It is one allocation, which the C library keeps from
// call to call where it would give several back to the system.
template <typename T, size_t kCount>
std::array<T*, kCount> wave_buffers(Scratch& scratch, int64_t rows, const int64_t (&widths)[kCount]) {
  T* next = scratch.array<T>(rows * std::reduce(widths, widths + kCount));
  std::array<T*, kCount> buffers;
  for (size_t i = 0; i < kCount; next += rows * widths[i++]) buffers[i] = widths[i] ? next : nullptr;
  return buffers;
}

// Where the rows of a wave come from. A row on which the plan's two maps disagree has slot and token -1, and weight 0.
struct Origins {
  void find(const ExpertsInputs& inputs, const Wave& wave);

  std::vector<int> slots, tokens;
  std::vector<float> weights;
};

// out = rows @ weights[expert]^T + biases[expert], for a share of a wave's rows.
template <typename T>
Product times_weights(const Share& share, const T* rows, const Weights& weights, const void* biases, T* out) {
  return times_weights(rows + share.first * weights.inputs, share.count, weights, share.expert, biases,
                       out + share.first * weights.outputs);
}

// rows[r] = tokens[the token of r]
template <typename T>
void gather(const Origins& origins, const void* tokens, int64_t width, T* rows) {
  parallel_for(origins.tokens.size(), grain(width), [&](int64_t begin, int64_t end) {
    for (int64_t row = begin; row < end; ++row) {
      const int token = origins.tokens[row];
      if (token < 0) {
        std::fill_n(rows + row * width, width, T{});
      } else {
        std::copy_n(static_cast<const T*>(tokens) + token * width, width, rows + row * width);
      }
    }
  });
}

// Sums rows into their tokens, in fp32 and in the order of the rows. Threads share out the tokens.
template <typename T>
class TokenSums {
 public:
  TokenSums(void* out, int64_t num_tokens, int64_t width, Scratch& scratch)
      : out_(static_cast<T*>(out)),
        sums_(std::is_same_v<T, float> ? static_cast<float*>(out) : scratch.array<float>(num_tokens * width)),
        width_(width),
        started_(num_tokens) {}

  // `weights` may be null for ones.
  void add(const Origins& origins, const T* rows, const float* weights) {
    const int64_t num_rows = origins.tokens.size(), width = width_;
    const int64_t tokens_of_thread = started_.size() * grain(width) / num_rows + 1;
    parallel_for(started_.size(), tokens_of_thread, [&](int64_t begin, int64_t end) {
      for (int64_t row = 0; row < num_rows; ++row) {
        const int token = origins.tokens[row];
        if (token < begin || token >= end) continue;
        const float weight = weights ? weights[row] : 1;
        const T* const from = rows + row * width;
        float* const sum = sums_ + token * width;
        const bool started = std::exchange(started_[token], true);
        for_each_vector(width, [=](int64_t i, auto count) {
          store(sum + i, (started ? load(sum + i, count) : Vec{}) + weight * load(from + i, count), count);
        });
      }
    });
  }

  // Writes the sums out, and zeros for the tokens that had no rows.
  void finish() {
    parallel_for(started_.size(), grain(width_), [&](int64_t begin, int64_t end) {
      for (int64_t token = begin; token < end; ++token) {
        T* const out = out_ + token * width_;
        const float* const sum = sums_ + token * width_;
        if (!started_[token]) {
          std::fill_n(out, width_, T{});
        } else if constexpr (!std::is_same_v<T, float>) {
          for_each_vector(width_, [=](int64_t i, auto count) { store(out + i, load(sum + i, count), count); });
        }
      }
    });
  }

 private:
  T* out_;
  float* sums_;
  int64_t width_;
  std::vector<char> started_;
};

}  // namespace moe::inline MOE_CPU
