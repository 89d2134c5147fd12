// The formats of weights, and how the quantised ones lie in memory.
//
// A weight is  scale × small scale × (level − offset) − minimum × small minimum,  where a format
// has those terms. A segment of inputs shares the scale and the minimum, and a group the small
// ones.
//
// For each segment, a panel holds these, each once for every output, side by side:
//   a float16 scale; a float16 minimum; words of four small scales; words of four small minimums;
//   and for each block of 32 inputs, as many words of levels as a level has bits.
// A quad is four successive inputs, one in each byte of a word. Levels are cut into planes of 8, 4,
// 2 or 1 bits, the widest first and lowest. A plane's word holds as many quads as fit.
#pragma once

namespace specrouter {

// What the kernels read. The types of files are in gguf_blocks.h, and several may share a format.
// A long format has segments of kLongSegment inputs, with small scales.
enum class Format {
  float32,
  bfloat16,
  float16,
  int8,
  int6,
  int4,
  int4_minimum,
  int5,
  int5_minimum,
  table4,
  long_int2_minimum,
  long_int3,
  long_int4_minimum,
  long_int5_minimum,
  long_int6,
  long_table4,
  count,
};

constexpr int kBlock = 32;  // Widths are multiples of this.
constexpr int kQuads = kBlock / 4;
constexpr int kLongSegment = 256;

// Internal linkage, because the kernels of every instruction set include this.
namespace {

struct Packing {
  int bits;
  int offset = 0;
  bool minimum = false;
  int segment = kBlock;
  int group = kBlock;
  bool table = false;  // A level is an index into kTable. At 8 bits, it is a signed byte.

  constexpr bool is_signed() const { return table || bits == 8; }
  constexpr int groups() const { return segment == kBlock ? 0 : segment / group; }

  // Places in a segment, in bytes for each output.
  constexpr int small_scales() const { return minimum ? 4 : 2; }
  constexpr int small_minimums() const { return small_scales() + groups(); }
  constexpr int levels(int block) const {
    return small_minimums() + minimum * groups() + block * bits * 4;
  }
  constexpr int bytes() const { return levels(segment / kBlock); }
  constexpr double bits_per_weight() const { return bits > 8 ? bits : 8.0 * bytes() / segment; }
};

constexpr Packing packing(Format format) {
  switch (format) {
    case Format::int6: return {6, 32};
    case Format::int4: return {4, 8};
    case Format::int4_minimum: return {4, 0, true};
    case Format::int5: return {5, 16};
    case Format::int5_minimum: return {5, 0, true};
    case Format::table4: return {4, 0, false, kBlock, kBlock, true};
    case Format::long_int2_minimum: return {2, 0, true, kLongSegment, 16};
    case Format::long_int3: return {3, 4, false, kLongSegment, 16};
    case Format::long_int4_minimum: return {4, 0, true, kLongSegment};
    case Format::long_int5_minimum: return {5, 0, true, kLongSegment};
    case Format::long_int6: return {6, 32, false, kLongSegment, 16};
    case Format::long_table4: return {4, 0, false, kLongSegment, kBlock, true};
    case Format::int8: return {8};
    case Format::float32: return {32};
    case Format::bfloat16:
    case Format::float16: return {16};
    case Format::count: break;
  }
  __builtin_unreachable();  // With no default, a format that is left out is a compiler's warning.
}

// The byte of its word that holds a group's small scale. Shifting each half of the word then gives
// two neighbouring groups as a pair of 16-bit numbers.
constexpr int byte_of(int group) { return group % 2 * 2 + group / 2 % 2; }

constexpr signed char kTable[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                    1,    13,   25,  38,  53,  69,  89,  113};

// Calls body.operator()<F>() with F equal to `format`, which is First or a later one.
template <Format First, class Body>
inline auto with_format(Format format, Body body) {
  if constexpr (int(First) + 1 < int(Format::count)) {
    if (format != First) return with_format<static_cast<Format>(1 + int(First))>(format, body);
  }
  return body.template operator()<First>();
}

}  // namespace
}  // namespace specrouter
