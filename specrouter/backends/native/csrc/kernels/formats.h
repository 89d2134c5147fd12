// How weights and inputs are stored in each format, and the conversions into them.
#pragma once

#include "simd.h"

namespace specrouter {
namespace {

#if defined(__AVX512BF16__)
constexpr bool kBfloatDot = true;
#else
constexpr bool kBfloatDot = false;
#endif

constexpr int kWordBytes = 4 * kPanel;  // One 32-bit word for each output of a panel.
constexpr int kScaleBytes = 2 * kPanel;

struct QuantisedInputs {
  int8_t values[kBlock];
  float scale;
  int32_t correction;  // Cancels the offset that makes the weights unsigned.
};

// The bits of a quantised weight, which is also the words that a block of them takes.
constexpr int bits(Format format) {
  return format == Format::int8 ? 8 : format == Format::int6 ? 6 : 4;
}

// What is added to each weight before the dot product.
constexpr int offset(Format format) {
  return format == Format::int8 ? kInt8Offset : 1 << (bits(format) - 1);
}

constexpr Layout layout(Format format) {
  constexpr int kQuantised = sizeof(QuantisedInputs);
  switch (format) {
    case Format::float32: return {kPanel, 32 * kWordBytes, 4 * kBlock, kFloatTile};
    case Format::float16: return {kPanel, 16 * kWordBytes, 4 * kBlock, kFloatTile};
    case Format::bfloat16:
      return {kPanel, 16 * kWordBytes, (kBfloatDot ? 2 : 4) * kBlock, kFloatTile};
    default: return {kPanel, kScaleBytes + bits(format) * kWordBytes, kQuantised, kIntTile};
  }
}

// Vector `v` of a block's weights for input `k`. A bfloat16 word holds inputs k and k + 1 of one
// output; float16 is stored input by input, as the conversion instruction wants it.
template <Format F>
INLINE Floats weight(const std::byte* block, int k, int v) {
  if constexpr (F == Format::float32) {
    return load<Floats>(block + k * kWordBytes + v * kVectorBytes);
  } else if constexpr (F == Format::float16) {
    return widen(load<Halves>(block + (k * kWordBytes + v * kVectorBytes) / 2));
  } else {
    Words pair = load<Words>(block + k / 2 * kWordBytes + v * kVectorBytes);
    return (Floats)(k % 2 ? pair & 0xffff0000 : pair << 16);
  }
}

INLINE Floats reciprocal(Floats v) { return v != 0 ? 1.0f / v : Floats{}; }

// The scale with the least squared error, among a few that put `extreme` near the lowest level.
INLINE Floats best_scale(const Floats* w, Floats extreme, float lowest) {
  Floats best{}, best_gain{};
  for (float level = lowest + 1; level > lowest - 1; level -= 0.5f) {
    Floats inverse = level * reciprocal(extreme), wq{}, qq{};
    for (int k = 0; k < kBlock; ++k) {
      Floats q = clamp(nearest(w[k] * inverse), lowest, -lowest - 1);
      wq = fma(w[k], q, wq);
      qq = fma(q, q, qq);
    }
    Floats scale = wq * reciprocal(qq), gain = scale * wq;
    best = gain > best_gain ? scale : best;
    best_gain = greater(gain, best_gain);
  }
  return best;
}

// A quad is four successive inputs, one in each byte of a word. int8 has a word for each quad. The
// others are stored with their offset: first the low nibbles, two quads to a word, and then, for
// int6, the two high bits, four quads to a word.
template <Format F>
INLINE Ints quad_weights(const std::byte* block, int quad, int v) {
  auto word = [&](int i) {
    return load<Ints>(block + kScaleBytes + i * kWordBytes + v * kVectorBytes);
  };
  if (F == Format::int8) return word(quad);
  Ints low = word(quad / 2) >> (quad % 2 * 4) & 0x0f0f0f0f;
  if (F == Format::int4) return low;
  Words high = (Words)word(4 + quad / 4);
  int shift = quad % 4 * 2 - 4;
  return low | ((Ints)(shift < 0 ? high << -shift : high >> shift) & 0x30303030);
}

template <Format From>
void quantise_block(const std::byte* block, Format to, std::byte* out) {
  for (int v = 0; v < kPanelVectors; ++v) {
    Floats w[kBlock], extreme{};
    UNROLL for (int k = 0; k < kBlock; ++k) {
      w[k] = weight<From>(block, k, v);
      extreme = magnitude(w[k]) > magnitude(extreme) ? w[k] : extreme;
    }
    bool whole = to == Format::int8;
    float lowest = whole ? -127 : -offset(to), highest = whole ? 127 : offset(to) - 1;
    Halves scale = saturate(whole ? extreme / 127 : best_scale(w, extreme, lowest));
    save(out + v * sizeof scale, scale);
    Floats inverse = reciprocal(widen(scale));
    Words words[8] = {};
    UNROLL for (int k = 0; k < kBlock; ++k) {
      Words level = (Words)to_ints(nearest(clamp(w[k] * inverse, lowest, highest)));
      int quad = k / 4, byte = k % 4 * 8;
      if (whole) {
        words[quad] |= (level & 0xff) << byte;
      } else {
        level += offset(to);
        words[quad / 2] |= (level & 0xf) << (byte + quad % 2 * 4);
        words[4 + quad / 4] |= level >> 4 << (byte + quad % 4 * 2);
      }
    }
    for (int i = 0; i < bits(to); ++i) {
      save(out + kScaleBytes + i * kWordBytes + v * kVectorBytes, words[i]);
    }
  }
}

void quantise(Format from, const std::byte* panel, Format to, std::byte* out, int blocks) {
  auto* convert = from == Format::float32   ? quantise_block<Format::float32>
                  : from == Format::float16 ? quantise_block<Format::float16>
                                            : quantise_block<Format::bfloat16>;
  for (size_t b = 0; b < size_t(blocks); ++b) {
    convert(panel + b * layout(from).block_bytes, to, out + b * layout(to).block_bytes);
  }
}

INLINE void quantise_inputs(const float* x, int weight_offset, std::byte* out) {
  Floats largest{};
  for (int k = 0; k < kBlock; k += kLanes) {
    largest = greater(largest, magnitude(load<Floats>(x + k)));
  }
  float scale = maximum(largest) / 127;
  Floats inverse = reciprocal(splat(scale));
  Ints sum{};
  for (int k = 0; k < kBlock; k += kLanes) {
    Ints q = to_ints(nearest(clamp(load<Floats>(x + k) * inverse, -127, 127)));
    save(out + k, __builtin_convertvector(q, Bytes));
    sum += q;
  }
  save(out + offsetof(QuantisedInputs, scale), scale);
  save(out + offsetof(QuantisedInputs, correction), -weight_offset * total(sum));
}

void encode(Format format, const float* row, int blocks, std::byte* out, size_t block_stride) {
  for (int b = 0; b < blocks; ++b, row += kBlock, out += block_stride) {
    if (format >= Format::int8) {
      quantise_inputs(row, offset(format), out);
#if defined(__AVX512BF16__)
    } else if (format == Format::bfloat16) {
      save(out, _mm512_cvtne2ps_pbh(load<Floats>(row + kLanes), load<Floats>(row)));
#endif
    } else {
      __builtin_memcpy(out, row, 4 * kBlock);
    }
  }
}

}  // namespace
}  // namespace specrouter
