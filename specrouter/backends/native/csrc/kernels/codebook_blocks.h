// Packs the types of GGUF whose blocks choose runs of weights from a codebook.
//
// A compact matrix does this at every pass, so a lane takes each output. The blocks are those of
// the file, side by side: each one's float16 scale, and then a word of each at a time.
#pragma once

#include "dots.h"

namespace specrouter {
namespace {

// A block of the file in each lane.
struct FileBlocks {
  const std::byte* words;

  // `Bits` bits of word `index` or a later one, counted on from its lowest.
  template <int Bits>
  INLINE Words field(int index, int place) const {
    return word(index + place * Bits / 32) >> place * Bits % 32 & ((1 << Bits) - 1);
  }
  INLINE Words word(int index) const { return load<Words>(words + 4 * index * kPanel); }
};

// What a block says of 32 weights.
struct Choices {
  Words entries[8];  // Eight runs of four weights in IQ3, and otherwise four of eight.
  Words signs;       // A bit for each weight. In IQ1 it moves the weight an eighth down, not up.
  Words scales[2];   // Each stands for an odd number.
};

// Seven signs in each byte get an eighth, which makes the negative ones even in number.
INLINE Words with_parity(Words signs) {
  Words parity = signs ^ signs >> 4;
  parity ^= parity >> 2;
  return signs | ((parity ^ parity >> 1) & 0x01010101) << 7;
}

// A word has seven signs for each of four runs, and then their scale.
INLINE void read_signs_and_scale(Words word, Choices& c) {
  UNROLL for (int i = 0; i < 4; ++i) c.signs |= word << i & 0x7f << 8 * i;
  c.signs = with_parity(c.signs);
  c.scales[0] = word >> 28;
}

template <CodebookType T>
INLINE Choices choices_of(FileBlocks f, int block) {
  using enum CodebookType;
  Choices c{};
  UNROLL for (int i = 0; i < (T == iq3_s || T == iq3_xxs ? 8 : 4); ++i) {
    int run = 4 * block + i, quad = 8 * block + i;
    Words& entry = c.entries[i];
    if (T == iq3_s) entry = f.field<8>(0, quad) | f.field<1>(16, quad) << 8;
    if (T == iq3_xxs) entry = f.field<8>(0, quad);
    if (T == iq2_s) entry = f.field<8>(0, run) | f.field<2>(16, run) << 8;
    if (T == iq2_xs)
      entry = f.field<16>(0, run) & 511, c.signs |= f.field<16>(0, run) >> 9 << 8 * i;
    if (T == iq2_xxs) entry = f.field<8>(2 * block, i);
    if (T == iq1_s) entry = f.field<8>(0, run) | (f.field<16>(8, block) >> 3 * i & 7) << 8;
    if (T == iq1_m) entry = f.field<8>(0, run) | (f.field<4>(8, run) & 7) << 8;
    if (T == iq1_m) c.signs |= -(f.field<4>(8, run) >> 3) & 0xffu << 8 * i;
  }
  if (T == iq3_s) c.signs = f.word(18 + block), c.scales[0] = f.field<4>(26, block);
  if (T == iq3_xxs) read_signs_and_scale(f.word(16 + block), c);
  if (T == iq2_s) c.signs = f.word(8 + block);
  if (T == iq2_xs) c.signs = with_parity(c.signs);
  if (T == iq2_xxs) read_signs_and_scale(f.word(2 * block + 1), c);
  if (T == iq1_s) c.signs = -(f.field<16>(8, block) >> 15);
  if (T == iq1_s) c.scales[0] = f.field<16>(8, block) >> 12 & 7;
  UNROLL for (int g = 0; g < 2; ++g) {
    if (T == iq2_s || T == iq2_xs) c.scales[g] = f.field<4>(T == iq2_s ? 18 : 16, 2 * block + g);
    if (T == iq1_m) c.scales[g] = f.field<16>(12, block / 2) >> 3 * (block % 2 * 2 + g) & 7;
  }
  return c;
}

// Exchanges the bits of `mask` with those that lie `distance` above them.
INLINE Words exchanged(Words bits, uint32_t mask, int distance) {
  Words differing = (bits ^ bits >> distance) & mask;
  return bits ^ differing ^ differing << distance;
}

// A bit for each weight, in order, becomes a plane of one bit.
INLINE Words as_plane(Words bits) {
  bits = exchanged(exchanged(bits, 0x0a0a0a0a, 3), 0x00cc00cc, 6);
  return exchanged(exchanged(bits, 0x0000f0f0, 12), 0x0000ff00, 8);
}

INLINE Words gather(const uint32_t* table, Words indices) {
#if defined(__AVX512F__)
  return (Words)_mm512_mask_i32gather_epi32(Native{}, 0xffff, (Native)indices, table, 4);
#elif defined(__AVX2__)
  return (Words)_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), (Native)indices, 4);
#else
  Words found{};
  UNROLL for (int i = 0; i < kLanes; ++i) found[i] = table[indices[i]];
  return found;
#endif
}

// Vector `v` of one segment.
template <CodebookType T, Format F>
INLINE void expand_segment(const uint32_t* codebook, const std::byte* in, int v, std::byte* out) {
  static constexpr Packing K = packing(F);
  auto put = [&](int place, Words word)
                 INLINED { save(out + place * kPanel + v * kVectorBytes, word); };
  FileBlocks blocks{in + scale_bytes(T) * kPanel + v * kVectorBytes};
  if (scale_bytes(T)) {
    save(out + v * sizeof(Halves), load<Halves>(in + v * sizeof(Halves)));
  } else {  // A quarter of its bits lie above each four small scales.
    Words scale{};
    UNROLL for (int i = 0; i < 4; ++i) scale |= blocks.field<4>(12, 4 * i + 3) << 4 * i;
    save(out + v * sizeof(Halves), __builtin_convertvector(scale, Halves));
  }
  constexpr int kScaleWords = K.groups() / 4;
  Words scales[kScaleWords] = {};
  UNROLL for (int block = 0; block < K.segment / kBlock; ++block) {
    Choices c = choices_of<T>(blocks, block);
    UNROLL for (int i = 0; i < kBlock / K.group; ++i) {
      int group = block * kBlock / K.group + i;
      scales[group / 4] |= c.scales[i] << 8 * byte_of(group);
    }
    Words signs = as_plane(c.signs);
    UNROLL for (int i = 0; i < (K.bits == 4 ? 4 : 2); ++i) {
      Words levels = gather(codebook, c.entries[2 * i]) | gather(codebook, c.entries[2 * i + 1])
                                                              << 4;
      if (K.bits == 4) {
        Words negative = (signs >> 2 * i & 0x01010101) | (signs >> (2 * i + 1) & 0x01010101) << 4;
        // With no table, levels count up from the most negative value.
        levels ^= K.table == kNoTable ? 0x88888888 ^ ((negative << 4) - negative) : negative << 3;
      }
      put(K.levels(block) + 4 * i, levels);
    }
    if (K.bits == 3) put(K.levels(block) + 8, signs);
  }
  UNROLL for (int i = 0; i < kScaleWords; ++i)
      put(K.small_scales() + 4 * i, scales[i] << 1 | 0x01010101);
}

void expand(const Expansion& e) {
  with_constant<int(CodebookType::count)>(int(e.type) + 1, [&]<int Number>() {
    constexpr auto kType = CodebookType(Number - 1);
    constexpr Format kFormat = format_of(kType);
    for (size_t s = 0; s < size_t(e.segments); ++s) {
      _Pragma("GCC unroll 1") for (int v = 0; v < kPanelVectors; ++v) {
        expand_segment<kType, kFormat>(e.codebook, e.blocks + s * kPanel * e.block_bytes, v,
                                       e.out + s * kPanel * packing(kFormat).bytes());
      }
    }
  });
}

}  // namespace
}  // namespace specrouter
