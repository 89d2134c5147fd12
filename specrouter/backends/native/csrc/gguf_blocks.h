// The types in which files hold weights, and a reader for one segment of each quantised one. Any
// bytes at all are a valid segment.
#pragma once

#include <cstdint>
#include <cstring>

#include "repack.h"

namespace specrouter {
namespace {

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
inline void read_six_bit_pairs(const uint8_t* from, Unpacked& p) {
  for (int i = 0; i < 4; ++i) {
    p.small_scales[i] = from[i] & 63;
    p.small_minimums[i] = from[4 + i] & 63;
    p.small_scales[4 + i] = (from[8 + i] & 15) | from[i] >> 6 << 4;
    p.small_minimums[4 + i] = from[8 + i] >> 4 | from[4 + i] >> 6 << 4;
  }
}

template <int Bits, bool Minimum>
inline void read_short(const uint8_t* from, Unpacked& p) {
  p.scale = half_at(from);
  if (Minimum) p.minimum = half_at(from + 2) ^ 0x8000;  // These types add theirs.
  from += Minimum ? 4 : 2;
  if (Bits == 8) std::memcpy(p.levels, from, kBlock);
  if (Bits == 5) add_fields<1, 1, 16>(from, p.levels, 4);
  if (Bits == 5) add_fields<1, 1, 16>(from + 2, p.levels + 16, 4);
  if (Bits < 8) add_fields<4, 16, kBlock>(from + (Bits == 5 ? 4 : 0), p.levels);
}

inline void read_q2_k(const uint8_t* from, Unpacked& p) {
  for (int i = 0; i < 16; ++i) {
    p.small_scales[i] = from[i] & 15;
    p.small_minimums[i] = from[i] >> 4;
  }
  add_fields<2, 32, kLongSegment>(from + 16, p.levels);
  p.scale = half_at(from + 80);
  p.minimum = half_at(from + 82);
}

inline void read_q3_k(const uint8_t* from, Unpacked& p) {
  add_fields<1, 32, kLongSegment>(from, p.levels, 2);
  add_fields<2, 32, kLongSegment>(from + 32, p.levels);
  add_fields<4, 8, 16>(from + 96, p.small_scales);
  add_fields<2, 4, 16>(from + 104, p.small_scales, 4);
  for (int8_t& scale : p.small_scales) scale -= 32;
  p.scale = half_at(from + 108);
}

template <int Bits>
inline void read_q4_or_q5_k(const uint8_t* from, Unpacked& p) {
  p.scale = half_at(from);
  p.minimum = half_at(from + 2);
  read_six_bit_pairs(from + 4, p);
  if (Bits == 5) add_fields<1, 32, kLongSegment>(from + 16, p.levels, 4);
  add_fields<4, 32, kLongSegment>(from + (Bits == 5 ? 48 : 16), p.levels);
}

inline void read_q6_k(const uint8_t* from, Unpacked& p) {
  add_fields<4, 64, kLongSegment>(from, p.levels);
  add_fields<2, 32, kLongSegment>(from + 128, p.levels, 4);
  std::memcpy(p.small_scales, from + 192, 16);
  p.scale = half_at(from + 208);
}

inline void read_iq4_xs(const uint8_t* from, Unpacked& p) {
  p.scale = half_at(from);
  add_fields<2, 1, 8>(from + 2, p.small_scales, 4);
  add_fields<4, 1, 8>(from + 4, p.small_scales);
  for (int8_t& scale : p.small_scales) scale -= 32;
  add_fields<4, 16, kLongSegment>(from + 8, p.levels);
}

constexpr FileType kFileTypes[] = {
    {"F32", Format::float32, 128, nullptr},
    {"F16", Format::float16, 64, nullptr},
    {"BF16", Format::bfloat16, 64, nullptr},
    {"Q4_0", Format::int4, 18, read_short<4, false>},
    {"Q4_1", Format::int4_minimum, 20, read_short<4, true>},
    {"Q5_0", Format::int5, 22, read_short<5, false>},
    {"Q5_1", Format::int5_minimum, 24, read_short<5, true>},
    {"Q8_0", Format::int8, 34, read_short<8, false>},
    {"IQ4_NL", Format::table4, 18, read_short<4, false>},
    {"Q2_K", Format::long_int2_minimum, 84, read_q2_k},
    {"Q3_K", Format::long_int3, 110, read_q3_k},
    {"Q4_K", Format::long_int4_minimum, 144, read_q4_or_q5_k<4>},
    {"Q5_K", Format::long_int5_minimum, 176, read_q4_or_q5_k<5>},
    {"Q6_K", Format::long_int6, 210, read_q6_k},
    {"IQ4_XS", Format::long_table4, 136, read_iq4_xs},
};

}  // namespace
}  // namespace specrouter
