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
inline void read_short(const uint8_t* from, int, Unpacked& p) {
  p.scale = half_at(from);
  if (Minimum) p.minimum = half_at(from + 2) ^ 0x8000;  // These types add theirs.
  from += Minimum ? 4 : 2;
  if (Bits == 8) std::memcpy(p.levels, from, kBlock);
  if (Bits == 5) add_fields<1, 1, 16>(from, p.levels, 4);
  if (Bits == 5) add_fields<1, 1, 16>(from + 2, p.levels + 16, 4);
  if (Bits < 8) add_fields<4, 16, kBlock>(from + (Bits == 5 ? 4 : 0), p.levels);
}

inline void read_q2_k(const uint8_t* from, int, Unpacked& p) {
  for (int i = 0; i < 16; ++i) {
    p.small_scales[i] = from[i] & 15;
    p.small_minimums[i] = from[i] >> 4;
  }
  add_fields<2, 32, kLongSegment>(from + 16, p.levels);
  p.scale = half_at(from + 80);
  p.minimum = half_at(from + 82);
}

inline void read_q3_k(const uint8_t* from, int, Unpacked& p) {
  add_fields<1, 32, kLongSegment>(from, p.levels, 2);
  add_fields<2, 32, kLongSegment>(from + 32, p.levels);
  add_fields<4, 8, 16>(from + 96, p.small_scales);
  add_fields<2, 4, 16>(from + 104, p.small_scales, 4);
  for (int8_t& scale : p.small_scales) scale -= 32;
  p.scale = half_at(from + 108);
}

template <int Bits>
inline void read_q4_or_q5_k(const uint8_t* from, int, Unpacked& p) {
  p.scale = half_at(from);
  p.minimum = half_at(from + 2);
  read_six_bit_pairs(from + 4, p);
  if (Bits == 5) add_fields<1, 32, kLongSegment>(from + 16, p.levels, 4);
  add_fields<4, 32, kLongSegment>(from + (Bits == 5 ? 48 : 16), p.levels);
}

inline void read_q6_k(const uint8_t* from, int, Unpacked& p) {
  add_fields<4, 64, kLongSegment>(from, p.levels);
  add_fields<2, 32, kLongSegment>(from + 128, p.levels, 4);
  std::memcpy(p.small_scales, from + 192, 16);
  p.scale = half_at(from + 208);
}

inline void read_iq4_xs(const uint8_t* from, int, Unpacked& p) {
  p.scale = half_at(from);
  add_fields<2, 1, 8>(from + 2, p.small_scales, 4);
  add_fields<4, 1, 8>(from + 4, p.small_scales);
  for (int8_t& scale : p.small_scales) scale -= 32;
  add_fields<4, 16, kLongSegment>(from + 8, p.levels);
}

// Its scale is 2^(byte − 128), which is a subnormal bfloat16 for the first two.
inline void read_mxfp4(const uint8_t* from, int, Unpacked& p) {
  p.scale = from[0] < 2 ? 0x20 << from[0] : (from[0] - 1) << 7;
  add_fields<4, 16, kBlock>(from + 1, p.levels);
}

// A scale has four bits of exponent and three of fraction. In a float16's places they stand for
// 1/256 of it, which the format's factor makes up. Its NaN counts as zero.
inline void read_nvfp4(const uint8_t* from, int segment, Unpacked& p) {
  auto scale = [](int byte) { return byte == 0x7f ? 0 : (byte & 0x7f) << 7; };
  p.scale = scale(from[2 * segment]);
  p.minimum = scale(from[2 * segment + 1]);
  add_fields<4, 8, kBlock>(from + 4 + 16 * segment, p.levels);
}

// Each byte is a fraction in base three. As in `add_fields`, the first digit of each comes first.
template <int Run, int Digits>
inline void read_ternary_digits(const uint8_t* __restrict from, uint8_t* __restrict out) {
  for (int digit = 0, power = 1; digit < Digits; ++digit, power *= 3) {
    for (int i = 0; i < Run; ++i) out[digit * Run + i] = uint8_t(from[i] * power) * 3 >> 8;
  }
}

inline void read_tq1_0(const uint8_t* from, int, Unpacked& p) {
  read_ternary_digits<32, 5>(from, p.levels);
  read_ternary_digits<16, 5>(from + 32, p.levels + 160);
  read_ternary_digits<4, 4>(from + 48, p.levels + 240);
  p.scale = half_at(from + 52);
  for (int8_t& scale : p.small_scales) scale = 1;
}

inline void read_tq2_0(const uint8_t* from, int, Unpacked& p) {
  add_fields<2, 32, kLongSegment>(from, p.levels);
  p.scale = half_at(from + 64);
  for (int8_t& scale : p.small_scales) scale = 1;
}

template <CodebookType Type, size_t Size, size_t Run>
Codebook codebook{Type, Size, Run};

// The kernels read these.
template <CodebookType Type, size_t Size, size_t Run>
constexpr FileType with_codebook(const char* name, int bytes) {
  return {name, format_of(Type), bytes, nullptr, &codebook<Type, Size, Run>};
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
    with_codebook<CodebookType::iq3_s, 512, 4>("IQ3_S", 110),
    with_codebook<CodebookType::iq3_xxs, 256, 4>("IQ3_XXS", 98),
    with_codebook<CodebookType::iq2_s, 1024, 8>("IQ2_S", 82),
    with_codebook<CodebookType::iq2_xs, 512, 8>("IQ2_XS", 74),
    with_codebook<CodebookType::iq2_xxs, 256, 8>("IQ2_XXS", 66),
    with_codebook<CodebookType::iq1_m, 2048, 8>("IQ1_M", 56),
    with_codebook<CodebookType::iq1_s, 2048, 8>("IQ1_S", 50),
    {"TQ1_0", Format::long_int2, 54, read_tq1_0},
    {"TQ2_0", Format::long_int2, 66, read_tq2_0},
    {"MXFP4", Format::mxfp4, 17, read_mxfp4},
    {"NVFP4", Format::nvfp4, 36, read_nvfp4, nullptr, 2},
};

}  // namespace
}  // namespace specrouter
