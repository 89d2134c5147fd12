// Vector types, and the few operations that differ between instruction sets.
//
// Everything under kernels/ has internal linkage and uses no template of the standard library:
// the linker must never pick a copy that was compiled for a wider instruction set.
#pragma once

#include "../kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINED __attribute__((always_inline))
#define INLINE inline INLINED
#define UNROLL _Pragma("GCC unroll 32")

namespace specrouter {
namespace {

// These are as large as the register file allows. A quantised product keeps the sums of up to
// kFewRows in registers. With more, it holds a block's weights for kHeld of a panel's vectors, and
// takes kAbreast rows past them at a time.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kPanelVectors = 2, kFloatTile = 12, kAttentionVectors = 4;
constexpr int kHeld = 2, kAbreast = 2, kFewRows = 6;
#elif defined(__AVXVNNI__)
constexpr int kLanes = 8, kPanelVectors = 2, kFloatTile = 6, kAttentionVectors = 2;
constexpr int kHeld = 1, kAbreast = 4, kFewRows = 6;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kPanelVectors = 2, kFloatTile = 6, kAttentionVectors = 2;
constexpr int kHeld = 1, kAbreast = 2, kFewRows = 6;
#else
constexpr int kLanes = 4, kPanelVectors = 4, kFloatTile = 6, kAttentionVectors = 4;
constexpr int kHeld = 2, kAbreast = 2, kFewRows = 3;
#endif
constexpr int kPanel = kLanes * kPanelVectors;
static_assert(kPanel <= kWidestPanel, "rows of outputs are padded for a narrower panel");
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kLine = 64;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
using Shorts = int16_t __attribute__((vector_size(kVectorBytes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

template <class T>
INLINE T load(const void* from) {
  T value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void save(void* to, T value) {
  __builtin_memcpy(to, &value, sizeof value);
}

template <class T>
INLINE constexpr T lesser(T a, T b) {
  return a < b ? a : b;
}

template <class T>
INLINE T greater(T a, T b) {
  return a > b ? a : b;
}

INLINE Floats splat(float value) { return value - Floats{}; }
INLINE Ints splat(int32_t value) { return value - Ints{}; }
INLINE Floats to_floats(Ints v) { return __builtin_convertvector(v, Floats); }
INLINE Floats magnitude(Floats v) { return (Floats)((Ints)v & 0x7fffffff); }

// NaN becomes `low`.
INLINE Floats clamp(Floats v, float low, float high) {
  return lesser(greater(v, splat(low)), splat(high));
}

// To the nearest integer, for magnitudes under 2^22.
INLINE Floats nearest(Floats v) { return (v + 0x1.8p23f) - 0x1.8p23f; }
INLINE Ints to_ints(Floats whole) { return __builtin_convertvector(whole, Ints); }

// Exchanges the lanes that lie `distance` apart, which is a power of two.
template <class Vector>
INLINE Vector swapped(Vector v, int distance) {
  Vector other = v;
  UNROLL for (int i = 0; i < kLanes; ++i) other[i] = v[i ^ distance];
  return other;
}

// Combines the lanes pairwise, in a fixed order.
template <class Vector, class Combine>
INLINE auto reduce(Vector v, Combine combine) {
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) v = combine(v, swapped(v, half));
  return v[0];
}

template <class Vector>
INLINE auto total(Vector v) {
  return reduce(v, [](Vector a, Vector b) { return a + b; });
}

INLINE float maximum(Floats v) {
  return reduce(v, [](Floats a, Floats b) { return greater(a, b); });
}

// fma(a, b, c) is a * b + c.
#if defined(__AVX512F__)

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats widen(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h); }
INLINE Halves narrow(Floats v) { return (Halves)_mm512_maskz_cvtps_ph(0xffff, v, 0); }

#elif defined(__AVX2__)

INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats widen(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE Halves narrow(Floats v) { return (Halves)_mm256_cvtps_ph(v, 0); }

#elif defined(__aarch64__)

INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats widen(Halves h) { return vcvt_f32_f16((float16x4_t)h); }
INLINE Halves narrow(Floats v) { return (Halves)vcvt_f16_f32(v); }

#else

INLINE Floats fma(Floats a, Floats b, Floats c) { return a * b + c; }
// Both conversions are for finite values, and move the exponent's bias by a multiplication.
INLINE Floats widen(Halves h) {
  Words bits = __builtin_convertvector(h, Words);
  return (Floats)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}
INLINE Halves narrow(Floats v) {
  Words bits = (Words)(magnitude(v) * 0x1p-112f);
  Words rounded = (bits + 0xfff + (bits >> 13 & 1)) >> 13;
  return __builtin_convertvector(rounded | ((Words)v >> 16 & 0x8000), Halves);
}

#endif

constexpr float kLargestHalf = 65504.0f;
INLINE Halves saturate(Floats v) { return narrow(clamp(v, -kLargestHalf, kLargestHalf)); }

// e^x = 2^n * e^r with |r| <= ln(2) / 2, and e^r by its series: relative error about 2e-7.
// The clamp keeps results, and their products with values, clear of slow denormals.
INLINE Floats exponential(Floats x) {
  x = clamp(x, -60.0f, 80.0f);
  Floats n = nearest(x * 1.44269504f);
  Floats r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
  constexpr float kSeries[] = {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
  Floats sum = splat(1.0f / 720);
  UNROLL for (float term : kSeries) sum = fma(sum, r, splat(term));
  return sum * (Floats)((to_ints(n) + 127) << 23);
}

// Calls body.operator()<N>() with N equal to `n`, which lies in [1, Most].
template <int Most, class Body>
INLINE void with_constant(int n, Body body) {
  if constexpr (Most > 1) {
    if (n < Most) return with_constant<Most - 1>(n, body);
  }
  body.template operator()<Most>();
}

}  // namespace
}  // namespace specrouter
