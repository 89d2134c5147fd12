// Reads one span of each of GGUF's quantised types. Any bytes at all are a valid span.
#pragma once

#include <cstdint>
#include <cstring>

#include "packing.h"

namespace specrouter {
namespace {

// The parts that packing.h names, one to a byte.
struct Parts {
  uint16_t scale, minimum;
  int8_t small_scales[16], small_minimums[16];
  uint8_t levels[kLongSpan];
};

constexpr int span_bytes_in_file(Format format) {
  switch (format) {
    case Format::int8: return 34;
    case Format::int4:
    case Format::iq4_nl: return 18;
    case Format::q4_1: return 20;
    case Format::q5_0: return 22;
    case Format::q5_1: return 24;
    case Format::q2_k: return 84;
    case Format::q3_k: return 110;
    case Format::q4_k: return 144;
    case Format::q5_k: return 176;
    case Format::q6_k: return 210;
    case Format::iq4_xs: return 136;
    default: return 0;
  }
}

// Adds `Count` fields of `Bits` to `out`, shifted up. The file takes `Run` bytes at a time: first
// the lowest field of each, then the next.
template <int Bits, int Run, int Count, class Out>
inline void add_fields(const uint8_t* __restrict from, Out* __restrict out, int shift = 0) {
  constexpr int kFields = 8 / Bits;
  _Pragma("GCC unroll 16") for (int run = 0; run < Count / Run; ++run) {
    for (int i = 0; i < Run; ++i) {
      int field = from[run / kFields * Run + i] >> (run % kFields * Bits) & ((1 << Bits) - 1);
      out[run * Run + i] |= field << shift;
    }
  }
}

inline uint16_t half_at(const uint8_t* from) { return from[0] | from[1] << 8; }

// Twelve bytes hold eight scales and eight minimums of six bits.
inline void read_six_bit_pairs(const uint8_t* from, Parts& p) {
  for (int i = 0; i < 4; ++i) {
    p.small_scales[i] = from[i] & 63;
    p.small_minimums[i] = from[4 + i] & 63;
    p.small_scales[4 + i] = (from[8 + i] & 15) | from[i] >> 6 << 4;
    p.small_minimums[4 + i] = from[8 + i] >> 4 | from[4 + i] >> 6 << 4;
  }
}

// `p` starts as zeros.
template <Format F>
inline void read_span(const uint8_t* from, Parts& p) {
  constexpr Packing K = packing(F);
  if constexpr (K.span == kBlock) {
    p.scale = half_at(from);
    if (K.minimum) p.minimum = half_at(from + 2) ^ 0x8000;  // These types add theirs.
    from += K.small_scales();
    if (K.bits == 8) std::memcpy(p.levels, from, kBlock);
    if (K.bits == 5) add_fields<1, 1, 16>(from, p.levels, 4);
    if (K.bits == 5) add_fields<1, 1, 16>(from + 2, p.levels + 16, 4);
    if (K.bits < 8) add_fields<4, 16, kBlock>(from + (K.bits == 5 ? 4 : 0), p.levels);
  } else if constexpr (F == Format::q2_k) {
    for (int i = 0; i < 16; ++i) {
      p.small_scales[i] = from[i] & 15;
      p.small_minimums[i] = from[i] >> 4;
    }
    add_fields<2, 32, kLongSpan>(from + 16, p.levels);
    p.scale = half_at(from + 80);
    p.minimum = half_at(from + 82);
  } else if constexpr (F == Format::q3_k) {
    add_fields<1, 32, kLongSpan>(from, p.levels, 2);
    add_fields<2, 32, kLongSpan>(from + 32, p.levels);
    add_fields<4, 8, 16>(from + 96, p.small_scales);
    add_fields<2, 4, 16>(from + 104, p.small_scales, 4);
    for (int8_t& scale : p.small_scales) scale -= 32;
    p.scale = half_at(from + 108);
  } else if constexpr (F == Format::q4_k || F == Format::q5_k) {
    p.scale = half_at(from);
    p.minimum = half_at(from + 2);
    read_six_bit_pairs(from + 4, p);
    if (K.bits == 5) add_fields<1, 32, kLongSpan>(from + 16, p.levels, 4);
    add_fields<4, 32, kLongSpan>(from + (K.bits == 5 ? 48 : 16), p.levels);
  } else if constexpr (F == Format::q6_k) {
    add_fields<4, 64, kLongSpan>(from, p.levels);
    add_fields<2, 32, kLongSpan>(from + 128, p.levels, 4);
    std::memcpy(p.small_scales, from + 192, 16);
    p.scale = half_at(from + 208);
  } else {
    static_assert(F == Format::iq4_xs);
    p.scale = half_at(from);
    add_fields<2, 1, 8>(from + 2, p.small_scales, 4);
    add_fields<4, 1, 8>(from + 4, p.small_scales);
    for (int8_t& scale : p.small_scales) scale -= 32;
    add_fields<4, 16, kLongSpan>(from + 8, p.levels);
  }
}

}  // namespace
}  // namespace specrouter
