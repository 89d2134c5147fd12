// The formats of weights, and how the quantised ones lie in memory.
//
// A weight is  factor × scale × small scale × (spacing × value − offset) − minimum × small minimum,
// where a format has those terms. A value is a level, or a table's entry for it. A segment of
// inputs shares the scale and the minimum, and a group the small ones.
//
// For each segment, a panel holds these, each once for every output, side by side:
//   a 16-bit scale; a float16 minimum; words of four small scales; words of four small minimums;
//   and for each block of 32 inputs, as many words of levels as a level has bits.
// A quad is four successive inputs, one in each byte of a word. Levels are cut into planes of 8, 4,
// 2 or 1 bits, the widest first and lowest. A plane's word holds as many quads as fit.
#pragma once

namespace specrouter {

// What the kernels read. The types of files are in gguf_blocks.h, and several may share a format.
// A long format has segments of kLongSegment inputs, with small scales. A fine one has groups of 16
// where its namesake has 32.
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
  mxfp4,
  nvfp4,
  long_int2,
  long_int2_minimum,
  long_int3,
  long_int4_minimum,
  long_int5_minimum,
  long_int6,
  long_table4,
  long_odd4,
  long_iq3,
  long_iq2,
  long_iq2_fine,
  long_iq1,
  long_iq1_fine,
  count,
};

// The types of files whose blocks choose runs of weights from a codebook.
enum class CodebookType { iq3_s, iq3_xxs, iq2_s, iq2_xs, iq2_xxs, iq1_m, iq1_s, count };

constexpr int kBlock = 32;  // Widths are multiples of this.
constexpr int kQuads = kBlock / 4;
constexpr int kLongSegment = 256;

// Internal linkage, because the kernels of every instruction set include this.
namespace {

// Products with values that are never negative take about half the instructions on AVX2, so a table
// holds its format's offset too wherever that fits.
enum Table { kNoTable, kIq4, kFp4, kIq3, kIq2, kIq1 };
constexpr signed char kTables[][16] = {
    {},
    {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113},
    {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0},
    {33, 37, 41, 45, 49, 53, 57, 62, 29, 25, 21, 17, 13, 9, 5, 0},
    {51, 68, 86, 0, 35, 18, 0},
    {1, 5, 9, 0, 0, 4, 8},
};

struct Packing {
  int bits;
  int offset = 0;
  bool minimum = false;
  int segment = kBlock;
  int group = kBlock;  // Of a short segment, a second group has its scale in the minimum's place.
  Table table = kNoTable;
  int spacing = 1;
  float factor = 1;     // Within a float16 scale, it would lose the bits of a subnormal.
  bool bfloat = false;  // Whether the scale is a bfloat16.

  constexpr bool is_signed() const { return bits == 8 || kTables[table][0] < 0; }
  constexpr int groups() const { return segment == kBlock ? 0 : segment / group; }
  constexpr bool has_two_scales() const { return segment == kBlock && group < kBlock; }

  // The greatest magnitude of a value.
  constexpr int largest() const {
    if (is_signed()) return 128;
    int most = table ? 0 : (1 << bits) - 1;
    for (int value : kTables[table]) most = value > most ? value : most;
    return most;
  }

  // Places in a segment, in bytes for each output.
  constexpr int small_scales() const { return minimum || has_two_scales() ? 4 : 2; }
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
    case Format::table4: return {4, 0, false, kBlock, kBlock, kIq4};
    case Format::mxfp4: return {4, 12, false, kBlock, kBlock, kFp4, 1, 1, true};
    case Format::nvfp4: return {4, 12, false, kBlock, 16, kFp4, 1, 128};
    case Format::long_int2: return {2, 1, false, kLongSegment};
    case Format::long_int2_minimum: return {2, 0, true, kLongSegment, 16};
    case Format::long_int3: return {3, 4, false, kLongSegment, 16};
    case Format::long_int4_minimum: return {4, 0, true, kLongSegment};
    case Format::long_int5_minimum: return {5, 0, true, kLongSegment};
    case Format::long_int6: return {6, 32, false, kLongSegment, 16};
    case Format::long_table4: return {4, 0, false, kLongSegment, kBlock, kIq4};
    case Format::long_odd4: return {4, 15, false, kLongSegment, kBlock, kNoTable, 2};
    case Format::long_iq3: return {4, 31, false, kLongSegment, kBlock, kIq3, 1, 0.5f};
    case Format::long_iq2: return {3, 43, false, kLongSegment, kBlock, kIq2, 1, 0.125f};
    case Format::long_iq2_fine: return {3, 43, false, kLongSegment, 16, kIq2, 1, 0.125f};
    case Format::long_iq1: return {3, 9, false, kLongSegment, kBlock, kIq1, 2, 0.125f};
    case Format::long_iq1_fine: return {3, 9, false, kLongSegment, 16, kIq1, 2, 0.125f};
    case Format::int8: return {8};
    case Format::float32: return {32};
    case Format::bfloat16:
    case Format::float16: return {16};
    case Format::count: break;
  }
  __builtin_unreachable();  // With no default, a format that is left out is a compiler's warning.
}

constexpr Format format_of(CodebookType type) {
  using enum Format;
  constexpr Format kFormats[] = {long_odd4, long_iq3,      long_iq2_fine, long_iq2_fine,
                                 long_iq2,  long_iq1_fine, long_iq1};
  static_assert(sizeof kFormats / sizeof(Format) == int(CodebookType::count));
  return kFormats[int(type)];
}

// At the start of a block. All that follows is whole words.
constexpr int scale_bytes(CodebookType type) { return type == CodebookType::iq1_m ? 0 : 2; }

// The byte of its word that holds a group's small scale. Shifting each half of the word then gives
// two neighbouring groups as a pair of 16-bit numbers.
constexpr int byte_of(int group) { return group % 2 * 2 + group / 2 % 2; }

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
