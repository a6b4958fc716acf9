// The functions of common/math.h, on vectors.
#pragma once

#include "common/math.h"
#include "cpu/vec.h"

namespace moe {

template <>
struct Math<Vec> {
  static MOE_INLINE Vec splat(float value) { return moe::splat(value); }
  static MOE_INLINE Vec reciprocal(Vec x) { return 1.0f / x; }

  // e^x = 2^n e^r, with e^r by its Taylor series. Zero below 2^-126, and infinite from 2^128 or a little earlier.
  static MOE_INLINE Vec exp(Vec x) {
    // Adding kRounder leaves n in the low bits. It is whole, or in sixteenths where a register holds their powers.
    constexpr float kRounder = kLanes == 16 ? 0x1.8p19f : 0x1.8p23f;
    const Vec bounded = x > 89.0f ? splat(89.0f) : x;
    const Vec shifted = bounded * 1.44269504f + kRounder, n = shifted - kRounder;
    const Vec r = bounded - n * 0.693359375f + n * 2.12194440e-4f;
#ifdef __AVX512F__
    constexpr Vec kPowers = {1.0f,        1.04427373f, 1.09050775f, 1.13878858f, 1.18920708f, 1.24185777f,
                             1.29683959f, 1.35425556f, 1.41421354f, 1.47682619f, 1.54221082f, 1.61049032f,
                             1.68179286f, 1.75625217f, 1.8340081f,  1.91520655f};
    const Vec power = _mm512_permutexvar_ps(__m512i(shifted), kPowers);
    const Vec result = _mm512_scalef_ps(power + power * (r + r * r * polynomial(r, 1.0f / 6, 0.5f)), n);
#else
    const Vec series = polynomial(r, 1.0f / 5040, 1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f);
    const Vec result = series * Vec((BitsVec(shifted) + 127) << 23);
#endif
    return x < -87.3365f ? Vec{} : result;
  }

  // Minimax fits: of erf(x) / x - 1 in x^2 below 1, and of log(1 - erf(x)) from there to 4, where erf rounds to 1.
  static MOE_INLINE Vec erf(Vec x) {
    const Vec near = x + x * polynomial(x * x, 7.88911952e-5f, -8.02084128e-4f, 5.18953534e-3f, -2.68544446e-2f,
                                        0.112836002f, -0.376126271f, 0.128379166f);
    const Vec magnitude = x < 0 ? -x : x;
    const Vec far = 1.0f - exp(polynomial(magnitude > 4 ? splat(4) : magnitude, -1.15042413e-3f, 1.47781349e-2f,
                                          -8.86342176e-2f, -0.654488885f, -1.11743853f, -2.67169054e-3f));
    return magnitude < 1 ? near : x < 0 ? -far : far;
  }

 private:
  // The highest power's coefficient comes first.
  template <typename... Floats>
  static MOE_INLINE Vec polynomial(Vec x, float leading, Floats... others) {
    Vec sum = splat(leading);
    ((sum = sum * x + others), ...);
    return sum;
  }
};

}  // namespace moe
