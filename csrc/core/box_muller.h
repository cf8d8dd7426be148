// Two standard normal values from two draws. Library log, sin and cos differ between platforms,
// so these are the stream's own polynomials, spelt out in docs/stream.md.
#pragma once

#include "core/platform.h"

namespace samefeed {

// c0 + x * (c1 + x * (...)), one fused multiply-add a term.
template <class Real, class... Rest>
SF_INLINE Real polynomial([[maybe_unused]] Real x, Real first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return first;
  } else {
    return fused(polynomial(x, rest...), x, first);
  }
}

// u = (draw / 2, made odd) / 2^31, rounded, as `mantissa` / 2^(`halvings` * `unit`). The mantissa
// is near 1: from sqrt(1/2) up.
struct Reduced {
  float mantissa, halvings, unit;
};

SF_INLINE Reduced reduce(uint32_t draw) {
  const int32_t bits = bit_cast<int32_t>(float(int32_t(draw >> 1 | 1)));
  const int32_t exponent = (bits - 0x3f3504f3) >> 23;
  return {bit_cast<float>(bits - (exponent << 23)), float(31 - exponent), 1.0f};
}

// The same in three instructions fewer, where an unsigned number converts in one, as on a GPU.
SF_INLINE Reduced reduce_unshifted(uint32_t draw) {
  const uint32_t bits = bit_cast<uint32_t>(float((draw | 2) & ~1u));
  const uint32_t halvings = (0x4fb504f2u - bits) & 0xff800000u;
  return {bit_cast<float>(bits + halvings - (32u << 23)), float(int32_t(halvings)), 0x1p-23f};
}

// -2 ln u
SF_INLINE float squared_radius(uint32_t draw) {
#ifdef __CUDA_ARCH__
  const Reduced u = reduce_unshifted(draw);
#else
  const Reduced u = reduce(draw);
#endif
  const float x = u.mantissa - 1.0f;
  const float slope = polynomial(x, -2.0f, 0x1.00006cp+0f, -0x1.5558f4p-1f, 0x1.ff6924p-2f,
                                 -0x1.97b154p-2f, 0x1.612454p-2f, -0x1.4b612ep-2f, 0x1.9cfa3cp-3f);
  return fused(u.halvings, u.unit * 0x1.62e430p+0f, x * slope);
}

// -2 ln u, for u = 1 - (top 52 bits of draw) / 2^52, by the series of atanh.
SF_INLINE double squared_radius(uint64_t draw) {
  const uint64_t bits =
      bit_cast<uint64_t>(2.0 - bit_cast<double>(0x3ff0000000000000u | draw >> 12));
  const uint64_t halvings = (0x3ff6a09e667f3bccu - bits) >> 52;  // mantissa: up to sqrt(2)
  const double mantissa = bit_cast<double>(bits + (halvings << 52));
  const double s = (1.0 - mantissa) / (1.0 + mantissa);
  const double series = polynomial(s * s, 4.0, 4.0 / 3, 4.0 / 5, 4.0 / 7, 4.0 / 9, 4.0 / 11,
                                   4.0 / 13, 4.0 / 15, 4.0 / 17, 4.0 / 19, 4.0 / 21);
  return fused(exact_double(halvings), 0x1.62e42fefa39efp+0, s * series);
}

// A point on the right half of the unit circle, from all but the top bit of the draw.
SF_INLINE void half_circle(uint32_t draw, float& cosine, float& sine) {
  const float t = float(int32_t(draw << 1)) * 0x1p-31f;  // in quarter turns
  const float square = t * t;
  cosine =
      polynomial(square, 1.0f, -0x1.3bd3b0p+0f, 0x1.03bdaap-2f, -0x1.550418p-6f, 0x1.c2b966p-11f);
  sine = t * polynomial(square, 0x1.921fb6p+0f, -0x1.4abbc4p-1f, 0x1.4668f2p-4f, -0x1.325358p-8f,
                        0x1.3e17a6p-13f);
}

// The Taylor series of cos (from n = 0) or of sin x / x (from n = 1), in the angle's square.
template <int kTerms, int n>
SF_INLINE double taylor(double square) {
  constexpr double kCoefficient = [] {
    double factorial = 1;  // exact up to 22!
    for (int i = 2; i <= n; ++i) factorial *= i;
    return (n / 2 % 2 ? -1 : 1) / factorial;
  }();
  if constexpr (kTerms == 1) {
    return kCoefficient;
  } else {
    return fused(taylor<kTerms - 1, n + 2>(square), square, kCoefficient);
  }
}

SF_INLINE void half_circle(uint64_t draw, double& cosine, double& sine) {
  const double t = bit_cast<double>(0x4000000000000000u | draw << 1 >> 12) - 3.0;
  const double angle = t * 0x1.921fb54442d18p+0;
  cosine = taylor<11, 0>(angle * angle);
  sine = angle * taylor<11, 1>(angle * angle);
}

template <class Draw, class Real>
SF_INLINE void box_muller(Draw for_radius, Draw for_angle, Real& first, Real& second) {
  constexpr Draw kTopBit = Draw(1) << (8 * sizeof(Draw) - 1);
  const Draw magnitude = bit_cast<Draw>(root(squared_radius(for_radius)));
  const Real radius = bit_cast<Real>(magnitude ^ (for_angle & kTopBit));
  Real cosine, sine;
  half_circle(for_angle, cosine, sine);
  first = radius * cosine;
  second = radius * sine;
}

}  // namespace samefeed
