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

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace specrouter {
namespace {

// Tiles are as large as the register file allows.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kPanelVectors = 2, kFloatTile = 12, kIntTile = 6, kAttentionVectors = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kPanelVectors = 2, kFloatTile = 6, kIntTile = 4, kAttentionVectors = 2;
#else
constexpr int kLanes = 4, kPanelVectors = 4, kFloatTile = 6, kIntTile = 3, kAttentionVectors = 4;
#endif
constexpr int kPanel = kLanes * kPanelVectors;
constexpr int kVectorBytes = 4 * kLanes;
constexpr int kLine = 64;

using Floats = float __attribute__((vector_size(kVectorBytes)));
using Ints = int32_t __attribute__((vector_size(kVectorBytes)));
using Words = uint32_t __attribute__((vector_size(kVectorBytes)));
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
INLINE T lesser(T a, T b) {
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

// Combines the lanes pairwise, in a fixed order.
template <class Vector, class Combine>
INLINE auto reduce(Vector v, Combine combine) {
  UNROLL for (int half = kLanes / 2; half > 0; half /= 2) {
    Vector other;
    UNROLL for (int i = 0; i < kLanes; ++i) other[i] = v[i ^ half];
    v = combine(v, other);
  }
  return v[0];
}

template <class Vector>
INLINE auto total(Vector v) {
  return reduce(v, [](Vector a, Vector b) { return a + b; });
}

INLINE float maximum(Floats v) {
  return reduce(v, [](Floats a, Floats b) { return greater(a, b); });
}

// fma(a, b, c) is a * b + c. The dot products add to each lane of `sum` the four products of that
// lane's bytes: dot_int8 adds kInt8Offset to each weight first, dot_small takes weights in [0, 64).
#if defined(__AVX512F__)

constexpr int kInt8Offset = 128;
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
INLINE Floats widen(Halves h) { return _mm512_maskz_cvtph_ps(0xffff, (__m256i)h); }
INLINE Halves narrow(Floats v) { return (Halves)_mm512_maskz_cvtps_ph(0xffff, v, 0); }
INLINE Ints dot_small(Ints sum, Ints w, Ints x) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)w, (__m512i)x);
}
INLINE Ints dot_int8(Ints sum, Ints w, Ints x) { return dot_small(sum, w ^ ~0x7f7f7f7f, x); }

#elif defined(__AVX2__)

constexpr int kInt8Offset = 0;
INLINE Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
INLINE Floats widen(Halves h) { return _mm256_cvtph_ps((__m128i)h); }
INLINE Halves narrow(Floats v) { return (Halves)_mm256_cvtps_ph(v, 0); }
INLINE Ints dot_small(Ints sum, Ints w, Ints x) {
  __m256i pairs = _mm256_maddubs_epi16((__m256i)w, (__m256i)x);
  return sum + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
}
// The weight's sign moves to the input: an offset would saturate the 16-bit pairs.
INLINE Ints dot_int8(Ints sum, Ints w, Ints x) {
  return dot_small(sum, (Ints)_mm256_abs_epi8((__m256i)w),
                   (Ints)_mm256_sign_epi8((__m256i)x, (__m256i)w));
}

#elif defined(__aarch64__)

constexpr int kInt8Offset = 0;
INLINE Floats fma(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
INLINE Floats widen(Halves h) { return vcvt_f32_f16((float16x4_t)h); }
INLINE Halves narrow(Floats v) { return (Halves)vcvt_f16_f32(v); }
INLINE Ints dot_int8(Ints sum, Ints w, Ints x) {
  int8x16_t a = (int8x16_t)w, b = (int8x16_t)x;
#if defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(sum, a, b);
#else
  int16x8_t low = vmull_s8(vget_low_s8(a), vget_low_s8(b));
  return vpadalq_s16(sum, vpaddq_s16(low, vmull_high_s8(a, b)));
#endif
}
INLINE Ints dot_small(Ints sum, Ints w, Ints x) { return dot_int8(sum, w, x); }

#else

constexpr int kInt8Offset = 0;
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
INLINE Ints dot_int8(Ints sum, Ints w, Ints x) {
  UNROLL for (int shift = 0; shift < 32; shift += 8) {
    sum += ((Ints)((Words)w << shift) >> 24) * ((Ints)((Words)x << shift) >> 24);
  }
  return sum;
}
INLINE Ints dot_small(Ints sum, Ints w, Ints x) { return dot_int8(sum, w, x); }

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
