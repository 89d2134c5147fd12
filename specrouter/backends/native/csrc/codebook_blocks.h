// Readers for the types of gguf_blocks.h whose blocks choose runs of weights from a codebook.
//
// In IQ2 and IQ3, a positive weight's level is its rank plus half the number of levels, and a
// negative one's is the complement of that.
#pragma once

#include <array>
#include <bit>
#include <cstring>

#include "repack.h"

namespace specrouter {
namespace {

Codebook iq3_s{512 * 4}, iq3_xxs{256 * 4}, iq2_s{1024 * 8}, iq2_xs{512 * 8}, iq2_xxs{256 * 8},
    iq1_m{2048 * 8}, iq1_s{2048 * 8};

constexpr uint64_t kEachByte = 0x0101010101010101;

template <class T>
inline T number_at(const uint8_t* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline uint16_t half_at(const uint8_t* from) { return number_at<uint16_t>(from); }

inline uint64_t eight_ranks(const Codebook& book, int entry) {
  return number_at<uint64_t>(book.ranks + 8 * entry);
}

inline uint64_t eight_ranks(const Codebook& book, int first, int second) {
  return number_at<uint32_t>(book.ranks + 4 * first) |
         uint64_t(number_at<uint32_t>(book.ranks + 4 * second)) << 32;
}

// For each set of signs, the bits that turn eight ranks into levels. Of seven signs, the eighth is
// whichever makes the negative ones even in number.
template <int Bits, int Signs>
constexpr auto kFlips = [] {
  std::array<uint64_t, 1 << Signs> flips{};
  for (unsigned given = 0; given < flips.size(); ++given) {
    unsigned signs = Signs == 8 ? given : given | std::popcount(given) % 2 << 7;
    for (int i = 0; i < 8; ++i)
      flips[given] |= uint64_t((1 << (Bits - 1)) - (signs >> i & 1)) << 8 * i;
  }
  return flips;
}();

inline void set_eight(Unpacked& p, int run, uint64_t levels) {
  std::memcpy(p.levels + 8 * run, &levels, sizeof levels);
}

// Each half of a byte stands for an odd number.
template <int Count>
inline void read_odd_scales(const uint8_t* from, Unpacked& p) {
  for (int i = 0; i < Count; ++i) p.small_scales[i] = 1 + 2 * (from[i / 2] >> i % 2 * 4 & 15);
}

#define EACH_RUN _Pragma("GCC unroll 32") for (int run = 0; run < kLongSegment / 8; ++run)

inline void read_iq3_s(const uint8_t* from, int, Unpacked& p) {
  p.scale = half_at(from);
  read_odd_scales<8>(from + 106, p);
  EACH_RUN {
    int high = from[66 + run / 4] >> run % 4 * 2;
    uint64_t ranks = eight_ranks(iq3_s, from[2 + 2 * run] | (high & 1) << 8,
                                 from[3 + 2 * run] | (high & 2) << 7);
    set_eight(p, run, ranks ^ kFlips<4, 8>[from[74 + run]]);
  }
}

// A word has seven signs for each of four runs, and then their scale.
inline void read_iq3_xxs(const uint8_t* from, int, Unpacked& p) {
  p.scale = half_at(from);
  EACH_RUN {
    auto word = number_at<uint32_t>(from + 66 + run / 4 * 4);
    p.small_scales[run / 4] = 1 + 2 * (word >> 28);
    uint64_t ranks = eight_ranks(iq3_xxs, from[2 + 2 * run], from[3 + 2 * run]);
    set_eight(p, run, ranks ^ kFlips<4, 7>[word >> run % 4 * 7 & 127]);
  }
}

inline void read_iq2_s(const uint8_t* from, int, Unpacked& p) {
  p.scale = half_at(from);
  read_odd_scales<16>(from + 74, p);
  EACH_RUN {
    int entry = from[2 + run] | (from[66 + run / 4] >> run % 4 * 2 & 3) << 8;
    set_eight(p, run, eight_ranks(iq2_s, entry) ^ kFlips<3, 8>[from[34 + run]]);
  }
}

inline void read_iq2_xs(const uint8_t* from, int, Unpacked& p) {
  p.scale = half_at(from);
  read_odd_scales<16>(from + 66, p);
  EACH_RUN {
    int both = half_at(from + 2 + 2 * run);
    set_eight(p, run, eight_ranks(iq2_xs, both & 511) ^ kFlips<3, 7>[both >> 9]);
  }
}

// Four entries are followed by a word like IQ3_XXS's.
inline void read_iq2_xxs(const uint8_t* from, int, Unpacked& p) {
  p.scale = half_at(from);
  EACH_RUN {
    const uint8_t* group = from + 2 + run / 4 * 8;
    auto word = number_at<uint32_t>(group + 4);
    p.small_scales[run / 4] = 1 + 2 * (word >> 28);
    set_eight(p, run,
              eight_ranks(iq2_xxs, group[run % 4]) ^ kFlips<3, 7>[word >> run % 4 * 7 & 127]);
  }
}

// In IQ1, weights are −1, 0 or 1, moved by an eighth. A level's third bit says that it is
// downwards.
inline void read_iq1_s(const uint8_t* from, int, Unpacked& p) {
  p.scale = half_at(from);
  EACH_RUN {
    int group = half_at(from + 34 + run / 4 * 2);
    p.small_scales[run / 4] = 1 + 2 * (group >> 12 & 7);
    int entry = from[2 + run] | (group >> run % 4 * 3 & 7) << 8;
    set_eight(p, run, eight_ranks(iq1_s, entry) | (group >> 15) * 4 * kEachByte);
  }
}

// Each of its last four pairs of bytes has four small scales, and a quarter of the scale's bits.
inline void read_iq1_m(const uint8_t* from, int, Unpacked& p) {
  EACH_RUN {
    int scales = half_at(from + 48 + run / 8 * 2), high = from[32 + run / 2] >> run % 2 * 4;
    p.scale |= scales >> 12 << run / 8 * 4;
    p.small_scales[run / 2] = 1 + 2 * (scales >> run / 2 % 4 * 3 & 7);
    int entry = from[run] | (high & 7) << 8;
    set_eight(p, run, eight_ranks(iq1_m, entry) | (high >> 3 & 1) * 4 * kEachByte);
  }
}

}  // namespace
}  // namespace specrouter
