// The epilogues' arithmetic. Both families pass their sums through shared memory, rounded to T, so that a thread holds
// eight neighbouring columns of one row and its accesses to global memory are whole.
#pragma once

#include "cuda/gemm/scheduler.cuh"

namespace moe::gemm {

template <typename T>
using Eight = Pack<T, 8>;

// Eight columns of a row in global memory, of which `count` (any number) exist.
template <typename T>
struct Place {
  T* at;
  int count;
  bool aligned;  // to 16 bytes, and count is not between 1 and 7

  MOE_DEVICE Place(const void* matrix, int width, int row, Span columns, bool aligned)
      : at(static_cast<T*>(const_cast<void*>(matrix)) + int64_t{row} * width + columns.begin),
        count(columns.size()),
        aligned(aligned) {}

  MOE_DEVICE Eight<T> load() const {
    if (aligned) return count > 0 ? Eight<T>::load(at) : Eight<T>{};
    float values[8];
    MOE_UNROLL
    for (int i = 0; i < 8; ++i) values[i] = i < count ? float(at[i]) : 0;
    return Eight<T>::round(values);
  }

  MOE_DEVICE void store(const Eight<T>& values) const {
    if (aligned) {
      if (count > 0) values.store(at);
      return;
    }
    MOE_UNROLL
    for (int i = 0; i < 8; ++i) {
      if (i < count) at[i] = T(values[i]);
    }
  }
};

// The pre-activation of eight columns as it lies in memory: the gate and up, their first and last four pairs where
// they are interleaved, or without gating `first` alone.
template <typename T>
struct Pre {
  Eight<T> first, second;
};

// Where Pre's two parts lie in a row, for the activation's columns from `column` on, of n.
MOE_DEVICE Span pre_columns(Gating gating, int n, int column, bool second) {
  if (gating == Gating::kHalves) return {second * n + column, second * n + n};
  if (gating == Gating::kInterleaved) return {2 * column + second * 8, 2 * n};
  return {column, second ? 0 : n};
}

template <typename T>
MOE_DEVICE void activate(const Activation& activation, const Pre<T>& pre, Activated<float> (&out)[8]) {
  float gate[8], up[8];
  if (activation.gating == Gating::kInterleaved) {
    MOE_UNROLL
    for (int i = 0; i < 8; ++i) {
      const Eight<T>& pairs = i < 4 ? pre.first : pre.second;
      gate[i] = pairs[i % 4 * 2], up[i] = pairs[i % 4 * 2 + 1];
    }
  } else {
    MOE_UNROLL
    for (int i = 0; i < 8; ++i) gate[i] = pre.first[i], up[i] = pre.second[i];
  }
  moe::activate(activation, gate, up, out);
}

template <typename T>
MOE_DEVICE void store_activation(const Problem& problem, bool aligned, int row, int column, const Pre<T>& pre) {
  Activated<float> activated[8];
  activate(problem.activation, pre, activated);
  float values[8];
  MOE_UNROLL
  for (int i = 0; i < 8; ++i) values[i] = activated[i].value;
  const int n = problem.out_width();
  Place<T>(problem.out, n, row, {column, n}, aligned).store(Eight<T>::round(values));
}

// Eight columns of one row under Epilogue::kActivationGradient.
template <typename T>
class ActivationGradient {
 public:
  // `activation` is the problem's, perhaps as a constant. A row from `end` on is read as zeros and not written.
  MOE_DEVICE ActivationGradient(const Problem& problem, const Activation& activation, bool aligned, int row, int end,
                                int column)
      : problem_(problem),
        activation_(activation),
        aligned_(aligned),
        row_(row),
        column_(row < end ? column : problem.weights.outputs) {}

  static MOE_DEVICE float routing_weight(const Problem& problem, int row, int end) {
    const int slot = problem.gather.slot(row, end);
    return problem.gather.exists(slot) ? read(problem.routing_weights, slot) : 0;
  }

  MOE_DEVICE Pre<T> load_pre() const { return {part(problem_.pre, false).load(), part(problem_.pre, true).load()}; }

  // Lanes 4 i to 4 i + 3 must hold the same row's kDotColumns columns, and the whole warp must call.
  MOE_DEVICE void store(const Pre<T>& pre, const Eight<T>& sums, float weight) const {
    const int n = problem_.weights.outputs;
    Activated<float> activated[8];
    activate(activation_, pre, activated);

    float dot = 0, weighted[8], by_gate[8], by_up[8];
    MOE_UNROLL
    for (int i = 0; i < 8; ++i) {
      dot = fmaf(sums[i], activated[i].value, dot);
      weighted[i] = weight * activated[i].value;
      by_gate[i] = weight * sums[i] * activated[i].by_gate;
      by_up[i] = weight * sums[i] * activated[i].by_up;
    }
    if (problem_.out) Place<T>(problem_.out, n, row_, {column_, n}, aligned_).store(Eight<T>::round(weighted));
    if (problem_.grad_pre) {
      const Pre<T> gradient = arrange(by_gate, by_up);
      part(problem_.grad_pre, false).store(gradient.first);
      part(problem_.grad_pre, true).store(gradient.second);
    }
    dot = sum_across_lanes<kDotColumns / 8>(column_ < n ? dot : 0);
    if (problem_.dots && column_ < n && column_ % kDotColumns == 0) {
      problem_.dots[int64_t{row_} * ceil_div(uint32_t(n), kDotColumns) + uint32_t(column_) / kDotColumns] = dot;
    }
  }

 private:
  MOE_DEVICE Place<T> part(const void* matrix, bool second) const {
    const int n = problem_.weights.outputs;
    return {matrix, n * activation_.inputs(), row_, pre_columns(activation_.gating, n, column_, second), aligned_};
  }

  MOE_DEVICE Pre<T> arrange(const float (&gate)[8], const float (&up)[8]) const {
    if (activation_.gating != Gating::kInterleaved) return {Eight<T>::round(gate), Eight<T>::round(up)};
    return {Eight<T>::round({gate[0], up[0], gate[1], up[1], gate[2], up[2], gate[3], up[3]}),
            Eight<T>::round({gate[4], up[4], gate[5], up[5], gate[6], up[6], gate[7], up[7]})};
  }

  const Problem& problem_;
  const Activation activation_;
  bool aligned_;
  int row_, column_;
};

// What the sum of the first of `columns` starts from.
template <typename T>
MOE_DEVICE float bias_of(const Problem& problem, const Work& work, Span columns) {
  if (columns.size() <= 0) return 0;
  return float(static_cast<const T*>(problem.bias)[int64_t{work.expert} * problem.weights.outputs + columns.begin]);
}

MOE_DEVICE bool has_bias(const Problem& problem, const Work& work) { return problem.bias && work.depth.end > 0; }

}  // namespace moe::gemm
