// Scores and their gradients, written once for both devices over a Row: the experts' values for a few tokens.
//
// On CUDA a Row is one token, shared out among a team of threads, and its Value is a float. On the CPU it is a token to
// each lane of a vector. See cuda/row.cuh and cpu/row.h. A Row has:
//   z, s, d, sums            the caller's part of the logits, of the scores, and of two more arrays
//   each(f), sum(f), max(f)  f(i) over that part; the reductions cover the whole row
//   exists(i)                false for padding, whose logit is -inf and whose score is therefore 0
//   load_tokens, store_tokens, for_each_expert  move that part from or to [tokens, experts], or from [experts]
//   real                     whether the token exists and is not masked
#pragma once

#include <limits>

#include "common/gate.h"
#include "common/math.h"

namespace moe {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Gives log, for positive normal numbers, and sqrt. The two Row headers specialise it.
template <typename V>
struct RowMath;

// `b` if either is NaN.
template <typename V>
MOE_INLINE V larger(V a, V b) {
  return a > b ? a : b;
}

template <typename V>
MOE_INLINE V at_least(V value, float floor) {
  return larger(Math<V>::splat(floor), value);
}

// log(1 + u) for u in [-0.5, 1], as 2 atanh(u / (2 + u)).
template <typename V>
MOE_INLINE V log_one_plus(V u) {
  const V t = u * Math<V>::reciprocal(2.0f + u), square = t * t;
  V series = Math<V>::splat(2.0f / 15);
  MOE_UNROLL
  for (int power = 13; power > 0; power -= 2) series = series * square + 2.0f / power;
  return t * series;
}

template <typename V>
MOE_INLINE V softplus(V x) {
  return at_least(x, 0) + log_one_plus(Math<V>::exp(-larger(x, -x)));
}

template <typename V>
MOE_INLINE V log_share(V share) {
  return RowMath<V>::log(at_least(share, 1e-30f));
}

template <typename V>
struct Scored {
  static constexpr float kVarianceFloor = 1e-12f;

  V mean = {}, variance = {}, gain = Math<V>::splat(1);  // of the standardisation
  V to_score = Math<V>::splat(1);                        // what start_scores() leaves out
  V to_share = Math<V>::splat(1);                        // makes the scores sum to 1
  V top = {}, exponentials = {};  // of the raw logits: the largest, and the sum of exp(logit - top)

  MOE_INLINE V standardized(V logit) const { return (logit - mean) * gain; }
  MOE_INLINE V log_sum_exp() const { return top + RowMath<V>::log(exponentials); }
};

// Fills row.s from row.z, but for the factor `to_score`.
template <typename Row, typename V = typename Row::Value>
MOE_INLINE Scored<V> start_scores(const Logits& logits, Row& row, bool needs_log_sum_exp) {
  Scored<V> scored;
  if (logits.logit_std != 0) {
    const int count = logits.num_experts;
    scored.mean = row.sum([&](int i) { return row.exists(i) ? row.z[i] : V{}; }) / float(count);
    const V squares = row.sum([&](int i) {
      const V centered = row.exists(i) ? row.z[i] - scored.mean : V{};
      return centered * centered;
    });
    scored.variance = squares / float(larger(count - 1, 1));
    scored.gain = logits.logit_std / RowMath<V>::sqrt(at_least(scored.variance, scored.kVarianceFloor));
  }

  const bool softmax = logits.score == Score::kSoftmax;
  if (softmax || needs_log_sum_exp) scored.top = row.max([&](int i) { return row.z[i]; });
  if (softmax) {
    scored.exponentials =
        row.sum([&row, scored](int i) { return row.s[i] = Math<V>::exp((row.z[i] - scored.top) * scored.gain); });
    scored.to_score = 1.0f / scored.exponentials;
  } else {
    if (logits.score == Score::kSigmoid) {
      row.each([&](int i) { row.s[i] = sigmoid(scored.standardized(row.z[i])); });
    } else {
      row.each([&](int i) { row.s[i] = RowMath<V>::sqrt(softplus(scored.standardized(row.z[i]))); });
    }
    scored.to_share = 1.0f / at_least(row.sum([&](int i) { return row.s[i]; }), kScoresFloor);
  }

  if (needs_log_sum_exp && (!softmax || logits.logit_std != 0)) {
    scored.exponentials = row.sum([&](int i) { return Math<V>::exp(row.z[i] - scored.top); });
  }
  return scored;
}

template <typename Row, typename V = typename Row::Value>
MOE_INLINE Scored<V> score_row(const Logits& logits, Row& row, bool needs_log_sum_exp) {
  const Scored<V> scored = start_scores(logits, row, needs_log_sum_exp);
  if (logits.score == Score::kSoftmax) row.each([&, factor = scored.to_score](int i) { row.s[i] *= factor; });
  return scored;
}

// Turns row.d from the gradient of the scores into that of the logits.
template <typename Row, typename V>
MOE_INLINE void score_row_backward(const Logits& logits, Row& row, const Scored<V>& scored) {
  if (logits.score == Score::kSoftmax) {
    const V mean = row.sum([&](int i) { return row.d[i] * row.s[i]; });
    row.each([&](int i) { row.d[i] = (row.d[i] - mean) * row.s[i]; });
  } else if (logits.score == Score::kSigmoid) {
    row.each([&](int i) { row.d[i] *= row.s[i] * sigmoid(-scored.standardized(row.z[i])); });  // 1 - s would cancel
  } else {
    row.each([&](int i) {
      row.d[i] *= sigmoid(scored.standardized(row.z[i])) * Math<V>::reciprocal(at_least(2.0f * row.s[i], kScoresFloor));
    });
  }
  if (logits.logit_std == 0) return;

  const auto centered = [&](int i) { return row.exists(i) ? row.z[i] - scored.mean : V{}; };
  const V mean = row.sum([&](int i) { return row.d[i]; }) / float(logits.num_experts);
  const V along = row.sum([&](int i) { return row.d[i] * centered(i); });
  const V slope =
      scored.variance > scored.kVarianceFloor ? along / (scored.variance * float(logits.num_experts - 1)) : V{};
  row.each([&](int i) { row.d[i] = (row.d[i] - mean - centered(i) * slope) * scored.gain; });
}

}  // namespace moe
