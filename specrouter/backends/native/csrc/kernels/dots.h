// Products of bytes. A lane multiplies the four bytes of a quad of weights by a quad of inputs.
//
// `extend` adds such products to a partial sum, which holds `run(largest weight)` of them, and
// `add_scaled` adds a partial sum to 32-bit totals. All of it is exact, so that every instruction
// set gets the same totals.
#pragma once

#include "simd.h"

namespace specrouter {
namespace {

#if defined(__AVX512F__)
#define X86(name) _mm512_##name
using Native = __m512i;
#elif defined(__AVX2__)
#define X86(name) _mm256_##name
using Native = __m256i;
#endif

// Keeps a sum in its register, and in its order. GCC would otherwise do all the products first, and
// spill the weights to make room for them.
template <class Vector>
INLINE Vector pinned(Vector v) {
#if defined(__AVX2__)
  asm("" : "+v"(v));
#endif
  return v;
}

// Four bytes, in every lane. On AMD's cores only the floating-point form needs no arithmetic unit.
INLINE Ints spread(const void* from) {
#if defined(__AVX2__)
  return (Ints)pinned(X86(set1_ps)(load<float>(from)));
#else
  return splat(load<int32_t>(from));
#endif
}

#if defined(__AVX2__) && !defined(__AVX512VNNI__) && !defined(__AVXVNNI__)

// A partial sum is two 16-bit halves, so that it is widened only once for its whole run.
constexpr bool kWidePartials = false;
constexpr int kSignedOffset = 0;

constexpr int run(int largest) {
  int quads = kQuads;
  while (quads * 2 * largest * 127 > 32767) quads /= 2;
  return quads;
}

// A weight's sign moves to the input: with an offset, even one pair of products could overflow.
INLINE Ints with_sign_of(Ints x, Ints w) {
#if defined(__AVX512F__)
  __mmask64 negative = _mm512_movepi8_mask((Native)w);
  return (Ints)_mm512_mask_sub_epi8((Native)x, negative, Native{}, (Native)x);
#else
  return (Ints)_mm256_sign_epi8((Native)x, (Native)w);
#endif
}

template <bool Signed>
INLINE Ints extend(Ints partial, Ints w, Ints x) {
  if (Signed) return extend<false>(partial, (Ints)X86(abs_epi8)((Native)w), with_sign_of(x, w));
  return (Ints)((Shorts)partial + (Shorts)X86(maddubs_epi16)((Native)w, (Native)x));
}

// The sum wraps, as VNNI's does. Only factors rounded from NaN can make it.
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return (Ints)((Words)sum + (Words)X86(madd_epi16)((Native)a, (Native)b));
}

INLINE Ints as_factor(Ints scale) { return (scale & 0xffff) | (Ints)((Words)scale << 16); }
INLINE Ints add_scaled(Ints sum, Ints partial, Ints factor) {
  return dot_pairs(sum, partial, factor);
}

// One byte of each word.
template <bool Signed>
INLINE Ints byte_as_factor(Words words, int byte) {
  // Each copies it to both halves of its word: to their high bytes if it has a sign to extend.
  struct Shuffles {
    uint32_t words[4][kLanes];
  };
  static constexpr Shuffles kShuffles = [] {
    Shuffles made{};
    for (int i = 0; i < 4 * kLanes; ++i) {
      uint32_t from = i % 4 * 4 + i / kLanes;
      made.words[i / kLanes][i % kLanes] = 0x10001 * (Signed ? from << 8 | 0x80 : from | 0x8000);
    }
    return made;
  }();
  auto halves = (Shorts)X86(shuffle_epi8)((Native)words, load<Native>(kShuffles.words[byte]));
  return (Ints)(Signed ? halves >> 8 : halves);
}

#else

constexpr bool kWidePartials = true;
constexpr int run(int) { return kQuads; }
INLINE Ints as_factor(Ints scale) { return scale; }
INLINE Ints add_scaled(Ints sum, Ints partial, Ints factor) { return sum + partial * factor; }

template <bool Signed>
INLINE Ints byte_as_factor(Words words, int byte) {
  return (Ints)(words << (24 - 8 * byte)) >> 24;
}

#if defined(__AVX2__)

constexpr int kSignedOffset = 128;  // The instruction takes unsigned weights.

template <bool Signed>
INLINE Ints extend(Ints partial, Ints w, Ints x) {
  return (Ints)X86(dpbusd_epi32)((Native)partial, (Native)w, (Native)x);
}

INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  return (Ints)X86(dpwssd_epi32)((Native)sum, (Native)a, (Native)b);
}

#else

constexpr int kSignedOffset = 0;

template <bool Signed>
INLINE Ints extend(Ints partial, Ints w, Ints x) {
#if defined(__ARM_FEATURE_DOTPROD)
  return vdotq_s32(partial, (int8x16_t)w, (int8x16_t)x);
#elif defined(__aarch64__)
  int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)w), vget_low_s8((int8x16_t)x));
  return vpadalq_s16(partial, vpaddq_s16(low, vmull_high_s8((int8x16_t)w, (int8x16_t)x)));
#else
  auto low = [](Ints v) { return (Shorts)((Words)v << 8 & 0xff00ff00) >> 8; };
  Ints pairs = (Ints)(low(w) * low(x) + ((Shorts)w >> 8) * ((Shorts)x >> 8));
  return partial + (pairs >> 16) + ((Ints)((Words)pairs << 16) >> 16);
#endif
}

// Adds the products of each lane's two 16-bit halves.
INLINE Ints dot_pairs(Ints sum, Ints a, Ints b) {
  auto low = [](Ints v) { return (Ints)((Words)v << 16) >> 16; };
  return sum + low(a) * low(b) + (a >> 16) * (b >> 16);
}

#endif
#endif

// The entry for each byte, of 16.
INLINE Ints look_up(const signed char* entries, Ints indices) {
#if defined(__AVX512F__)
  Native table = _mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(entries));
  return (Ints)_mm512_shuffle_epi8(table, (Native)indices);
#elif defined(__AVX2__)
  Native table = _mm256_broadcastsi128_si256(load<__m128i>(entries));
  return (Ints)_mm256_shuffle_epi8(table, (Native)indices);
#elif defined(__aarch64__)
  return (Ints)vqtbl1q_s8(vld1q_s8(entries), (uint8x16_t)indices);
#else
  signed char bytes[kVectorBytes];
  save(bytes, indices);
  for (signed char& byte : bytes) byte = entries[byte];
  return load<Ints>(bytes);
#endif
}

}  // namespace
}  // namespace specrouter
