// Products of a page's levels with factors, which are a query or its weights, 16 at a time.
//
// Each type of level has a `Factors`, with:
//   Sums                        what a lane adds its products to;
//   add(sums, levels, factors)  for each query's 16 factors, and the lines that they meet;
//   round(numbers, ...)         which makes factors, and returns a step that they all still lack.
#pragma once

#include "dots.h"

namespace specrouter {
namespace {

constexpr int kLineVectors = 16 / kLanes;  // In a line of 16 words.

#if defined(__AVX2__)
constexpr int kQueryTile = 6;
constexpr int kKeyOffset = 128;  // A product of bytes takes one side unsigned.
#else
constexpr int kQueryTile = 4;
constexpr int kKeyOffset = 0;
#endif

// Euclidean norms, before rounding. By Cauchy–Schwarz, no sum of 16-bit products can pass 2^31.
constexpr float kFactorsNorm = 32750, kLevelsNorm = 65520;

enum class Side { keys, values };

INLINE Floats to_floats(Floats v) { return v; }

// Vector `v` of a line, counting on through the same line of the further sets of `levels`.
INLINE Ints load_words(const std::byte* const* levels, int line, int v) {
  return load<Ints>(levels[v / kLineVectors] + line * kLine + v % kLineVectors * kVectorBytes);
}

// Rounds 16 numbers, times `scale`, to integers that they are known to fit.
template <class Integer>
INLINE void save_rounded(const float* numbers, Floats scale, Integer* out) {
#if defined(__AVX512F__)
  Native all = _mm512_maskz_cvtps_epi32(0xffff, load<Floats>(numbers) * scale);
  if constexpr (sizeof(Integer) == 2) save(out, _mm512_maskz_cvtepi32_epi16(0xffff, all));
  if constexpr (sizeof(Integer) == 1) save(out, _mm512_maskz_cvtepi32_epi8(0xffff, all));
#elif defined(__AVX2__)
  Native all = _mm256_packs_epi32(_mm256_cvtps_epi32(load<Floats>(numbers) * scale),
                                  _mm256_cvtps_epi32(load<Floats>(numbers + 8) * scale));
  if constexpr (sizeof(Integer) == 2) {
    save(out, _mm256_permute4x64_epi64(all, 0b11'01'10'00));
  } else {
    all = _mm256_shuffle_epi8(all, _mm256_set1_epi64x(0x0e0c0a0806040200));
    save(out, _mm256_castsi256_si128(_mm256_permutevar8x32_epi32(all, (Native)Ints{0, 4, 1, 5})));
  }
#else
  for (int i = 0; i < 16; i += kLanes) {
    Ints rounded = to_ints(nearest(load<Floats>(numbers + i) * scale));
    UNROLL for (int lane = 0; lane < kLanes; ++lane) out[i + lane] = rounded[lane];
  }
#endif
}

template <KvType>
struct Factors;

// On x86, 16-bit products are twice as fast as float32's. Elsewhere they would be no faster, so the
// levels become floats.
template <>
struct Factors<KvType::int16> {
#if defined(__AVX2__)
  using Sums = Ints;
  int16_t numbers[16];
#else
  using Sums = Floats;
  float numbers[16];
#endif

  template <Side, int Count, int Vectors>
  static INLINE void add(Sums (&sums)[Count][Vectors], const std::byte* const* levels,
                         const Factors* factors, size_t stride) {
    UNROLL for (int line = 0; line < 8; ++line) {
      Ints pairs[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) pairs[v] = load_words(levels, line, v);
      UNROLL for (int q = 0; q < Count; ++q) {
        const auto* two = factors[q * stride].numbers + 2 * line;
        UNROLL for (int v = 0; v < Vectors; ++v) {
#if defined(__AVX2__)
          sums[q][v] = pinned(dot_pairs(sums[q][v], pairs[v], spread(two)));
#else
          sums[q][v] =
              fma(to_floats((Ints)((Words)pairs[v] << 16) >> 16), splat(two[0]), sums[q][v]);
          sums[q][v] = fma(to_floats(pairs[v] >> 16), splat(two[1]), sums[q][v]);
#endif
        }
      }
    }
  }

  // `squares` is the sum of the numbers' squares.
  template <Side>
  static INLINE float round(const float* numbers, int count, float squares, Factors* out) {
    float step = __builtin_sqrtf(greater(squares, 0x1p-120f)) * (1 / kFactorsNorm),
          scale = 1 / step;
    for (const float* end = numbers + count; numbers < end; numbers += 16, ++out) {
#if defined(__AVX2__)
      save_rounded(numbers, splat(scale), out->numbers);
#else
      for (int i = 0; i < 16; ++i) out->numbers[i] = numbers[i] * scale;
#endif
    }
    return step;
  }

  float excess() const { return 0; }
};

// Eight bits are too few for one step to serve a whole chunk's weights, so each 16 have their own.
template <>
struct Factors<KvType::int8> {
  using Sums = Floats;
  int8_t numbers[16];  // On x86, weights are unsigned.
  float step;

  template <Side S, int Count, int Vectors>
  static INLINE void add(Sums (&sums)[Count][Vectors], const std::byte* const* levels,
                         const Factors* factors, size_t stride) {
    constexpr int kAtOnce = lesser(Vectors, 2);
    UNROLL for (int first = 0; first < Vectors; first += kAtOnce) {
      Ints quads[4][kAtOnce];
      UNROLL for (int line = 0; line < 4; ++line) {
        UNROLL for (int v = 0; v < kAtOnce; ++v) quads[line][v] =
            pinned(load_words(levels, line, first + v));
      }
      UNROLL for (int q = 0; q < Count; ++q) {
        Ints partials[kAtOnce] = {};
        UNROLL for (int line = 0; line < 4; ++line) {
          Ints four = spread(factors[q * stride].numbers + 4 * line);
          UNROLL for (int v = 0; v < kAtOnce; ++v) {
            partials[v] =
                pinned(S == Side::keys ? extend<false>(partials[v], quads[line][v], four)
                                       : extend<false>(partials[v], four, quads[line][v]));
          }
        }
        UNROLL for (int v = 0; v < kAtOnce; ++v) {
          Floats whole = to_floats(add_scaled(Ints{}, partials[v], as_factor(splat(1))));
          sums[q][first + v] = fma(whole, splat(factors[q * stride].step), sums[q][first + v]);
        }
      }
    }
  }

  // In every lane, the largest of 16 numbers that are not negative. Where partial sums have only 16
  // bits, it is the larger sum of the eight that go into one: the first two of each quad, or the
  // rest.
  template <class Each>
  static INLINE Floats extent(const float* numbers, Each each) {
    auto join = [](Floats a, Floats b) INLINED { return kWidePartials ? greater(a, b) : a + b; };
    Floats v = each(load<Floats>(numbers));
    UNROLL for (int i = kLanes; i < 16; i += kLanes) v = join(v, each(load<Floats>(numbers + i)));
    UNROLL for (int distance = 4; distance < kLanes; distance *= 2) v =
        join(v, swapped(v, distance));
    v = join(v, swapped(v, 1));
    return greater(v, swapped(v, 2));
  }

  // Rounding adds up to 4 to a sum of eight, which may reach 128 against 255, or 258 against 127.
  template <Side S>
  static INLINE float round(const float* numbers, int count, float, Factors* out) {
    constexpr float kMost = S == Side::values && kKeyOffset ? 254 : kWidePartials ? 127 : 124;
    for (const float* end = numbers + count; numbers < end; numbers += 16, ++out) {
      Floats top = S == Side::values
                       ? extent(numbers, [](Floats v) { return v; })
                       : greater(extent(numbers, [](Floats v) { return greater(v, Floats{}); }),
                                 extent(numbers, [](Floats v) { return greater(-v, Floats{}); }));
      Floats steps = fma(top, splat(1 / kMost), splat(0x1p-100f));
      save_rounded(numbers, 1 / steps, out->numbers);
      out->step = steps[0];
    }
    return 1;
  }

  // What the keys' offset adds to a score.
  float excess() const {
    int sum = 0;
    for (int number : numbers) sum += number;
    return kKeyOffset * sum * step;
  }
};

}  // namespace
}  // namespace specrouter
