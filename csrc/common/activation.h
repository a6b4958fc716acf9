// The experts' activations and their derivatives, for a CUDA float or a CPU vector V.
#pragma once

#include "common/math.h"

namespace moe {

enum class Curve { kSwish, kGelu, kGeluTanh, kRelu, kRelu2 };

// Where gate and up lie in a row of the pre-activation. Without gating the whole row is the gate.
enum class Gating { kNone, kHalves, kInterleaved };

// curve(gate), or where gated curve(min(gate, limit)) * (clamp(up, -limit, limit) + up_shift).
struct Activation {
  Curve curve;
  Gating gating;
  float alpha = 1;  // swish is x * sigmoid(alpha * x)
  float limit = 0;  // 0 for none
  float up_shift = 0;

  bool operator==(const Activation&) const = default;

  // Columns of the pre-activation for one of the activation.
  MOE_INLINE int inputs() const { return gating == Gating::kNone ? 1 : 2; }
};

template <typename V>
struct Activated {
  V value, by_gate, by_up;  // the compiler drops the derivatives where nothing reads them
};

// Sets `value` and `by_gate` to the curve and its slope at x.
template <typename V, int N>
MOE_INLINE void apply_curve(const Activation& activation, const V (&x)[N], Activated<V> (&out)[N]) {
  const V zero = Math<V>::splat(0), one = Math<V>::splat(1);
  if (activation.curve == Curve::kSwish) {
    MOE_UNROLL
    for (int i = 0; i < N; ++i) {
      const V scaled = activation.alpha * x[i], s = sigmoid(scaled);
      out[i].value = x[i] * s;
      out[i].by_gate = s + scaled * s * (1.0f - s);
    }
  } else if (activation.curve == Curve::kGeluTanh) {
    constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;  // (1 + tanh(u)) / 2 = sigmoid(2u)
    MOE_UNROLL
    for (int i = 0; i < N; ++i) {
      const V square = x[i] * x[i], odds = Math<V>::exp(-x[i] * (kLinear + kCubic * square));
      const V s = Math<V>::reciprocal(1.0f + odds), rest = odds < 1.0f ? odds * s : 1.0f - s;  // 1 - s, uncancelled
      out[i].value = x[i] * s;
      out[i].by_gate = s + out[i].value * rest * (kLinear + 3 * kCubic * square);
    }
  } else if (activation.curve == Curve::kGelu) {
    MOE_UNROLL
    for (int i = 0; i < N; ++i) {
      const V cdf = 0.5f + 0.5f * Math<V>::erf(0.70710678f * x[i]);
      out[i].value = x[i] * cdf;
      out[i].by_gate = cdf + 0.39894228f * x[i] * Math<V>::exp(-0.5f * x[i] * x[i]);
    }
  } else {
    const bool squared = activation.curve == Curve::kRelu2;
    MOE_UNROLL
    for (int i = 0; i < N; ++i) {
      const V positive = x[i] <= 0.0f ? zero : x[i];  // NaN stays NaN
      out[i].value = squared ? positive * positive : positive;
      out[i].by_gate = squared ? 2.0f * positive : x[i] <= 0.0f ? zero : one;
    }
  }
}

// Takes N values at a time, so that they share the branches. Without gating `up` is not read.
template <typename V, int N>
MOE_INLINE void activate(const Activation& activation, const V (&gate)[N], const V (&up)[N], Activated<V> (&out)[N]) {
  const V limit = Math<V>::splat(activation.limit), zero = Math<V>::splat(0);
  V x[N];
  MOE_UNROLL
  for (int i = 0; i < N; ++i) x[i] = gate[i];
  if (activation.limit > 0) {
    MOE_UNROLL
    for (int i = 0; i < N; ++i) x[i] = gate[i] > limit ? limit : gate[i];
  }
  apply_curve(activation, x, out);

  if (activation.gating == Gating::kNone) {
    MOE_UNROLL
    for (int i = 0; i < N; ++i) out[i].by_up = zero;
  } else if (activation.limit > 0) {
    MOE_UNROLL
    for (int i = 0; i < N; ++i) {
      const V clamped = up[i] > limit ? limit : up[i] < -limit ? -limit : up[i];
      const V factor = clamped + activation.up_shift;
      out[i] = {out[i].value * factor, gate[i] > limit ? zero : out[i].by_gate * factor,
                clamped != up[i] ? zero : out[i].value};
    }
  } else {
    MOE_UNROLL
    for (int i = 0; i < N; ++i) {
      const V factor = up[i] + activation.up_shift;
      out[i] = {out[i].value * factor, out[i].by_gate * factor, out[i].value};
    }
  }
}

}  // namespace moe
