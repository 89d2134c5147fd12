// The formats of weights, and how the quantised ones lie in memory.
//
// A weight is  scale × small scale × (level − offset) − minimum × small minimum,  where a format
// has those parts. A span of inputs shares the scale and the minimum, and a group the small ones.
//
// For each span, a panel holds these, each once for every output, side by side:
//   a float16 scale; a float16 minimum; words of four small scales; words of four small minimums;
//   and for each block of 32 inputs, as many words of levels as a level has bits.
// A quad is four successive inputs, one in each byte of a word. Levels are cut into planes of 8, 4,
// 2 or 1 bits, the widest first and lowest. A plane's word holds as many quads as fit.
#pragma once

namespace specrouter {

enum class Format {
  float32,
  bfloat16,
  float16,
  int8,  // GGUF's Q8_0.
  int6,
  int4,  // GGUF's Q4_0.
  q4_1,
  q5_0,
  q5_1,
  iq4_nl,
  q2_k,
  q3_k,
  q4_k,
  q5_k,
  q6_k,
  iq4_xs,
};
constexpr Format kLastFormat = Format::iq4_xs;

constexpr int kBlock = 32;  // Widths are multiples of this.
constexpr int kQuads = kBlock / 4;
constexpr int kLongSpan = 256;

// Internal linkage, because the kernels of every instruction set include this.
namespace {

struct Packing {
  int bits;
  int offset = 0;
  bool minimum = false;
  int span = kBlock;
  int group = kBlock;
  bool table = false;  // A level is an index into kTable. At 8 bits, it is a signed byte.

  constexpr bool is_signed() const { return table || bits == 8; }
  constexpr int groups() const { return span == kBlock ? 0 : span / group; }

  // Places in a span, in bytes for each output.
  constexpr int small_scales() const { return minimum ? 4 : 2; }
  constexpr int small_minimums() const { return small_scales() + groups(); }
  constexpr int levels(int block) const {
    return small_minimums() + minimum * groups() + block * bits * 4;
  }
  constexpr int bytes() const { return levels(span / kBlock); }
};

constexpr Packing packing(Format format) {
  switch (format) {
    case Format::int6: return {6, 32};
    case Format::int4: return {4, 8};
    case Format::q4_1: return {4, 0, true};
    case Format::q5_0: return {5, 16};
    case Format::q5_1: return {5, 0, true};
    case Format::iq4_nl: return {4, 0, false, kBlock, kBlock, true};
    case Format::q2_k: return {2, 0, true, kLongSpan, 16};
    case Format::q3_k: return {3, 4, false, kLongSpan, 16};
    case Format::q4_k: return {4, 0, true, kLongSpan};
    case Format::q5_k: return {5, 0, true, kLongSpan};
    case Format::q6_k: return {6, 32, false, kLongSpan, 16};
    case Format::iq4_xs: return {4, 0, false, kLongSpan, kBlock, true};
    default: return {8};
  }
}

// The byte of its word that holds a group's small scale. Shifting each half of the word then gives
// two neighbouring groups as a pair of 16-bit numbers.
constexpr int byte_of(int group) { return group % 2 * 2 + group / 2 % 2; }

constexpr signed char kTable[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                    1,    13,   25,  38,  53,  69,  89,  113};

// Calls body.operator()<F>() with F equal to `format`, which is First or a later one.
template <Format First, class Body>
inline auto with_format(Format format, Body body) {
  if constexpr (First != kLastFormat) {
    if (format != First) return with_format<static_cast<Format>(1 + int(First))>(format, body);
  }
  return body.template operator()<First>();
}

}  // namespace
}  // namespace specrouter
