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

constexpr Layout layout(Format format) {
  constexpr int kQuantised = sizeof(QuantisedInputs);
  switch (format) {
    case Format::float32: return {kPanel, 32 * kWordBytes, 4 * kBlock, kFloatTile};
    case Format::float16: return {kPanel, 16 * kWordBytes, 4 * kBlock, kFloatTile};
    case Format::bfloat16:
      return {kPanel, 16 * kWordBytes, (kBfloatDot ? 2 : 4) * kBlock, kFloatTile};
    case Format::int8: return {kPanel, kScaleBytes + 8 * kWordBytes, kQuantised, kIntTile};
    default: return {kPanel, kScaleBytes + 4 * kWordBytes, kQuantised, kIntTile};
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

// The int4 scale with the least squared error, among a few that put `extreme` near -8.
INLINE Floats best_int4_scale(const Floats* w, Floats extreme) {
  Floats best{}, best_gain{};
  constexpr float kLevels[] = {-7.0f, -7.5f, -8.0f, -8.5f};
  for (float level : kLevels) {
    Floats inverse = level * reciprocal(extreme), wq{}, qq{};
    for (int k = 0; k < kBlock; ++k) {
      Floats q = clamp(nearest(w[k] * inverse), -8, 7);
      wq = fma(w[k], q, wq);
      qq = fma(q, q, qq);
    }
    Floats scale = wq * reciprocal(qq), gain = scale * wq;
    best = gain > best_gain ? scale : best;
    best_gain = greater(gain, best_gain);
  }
  return best;
}

// An int8 word holds 4 inputs. An int4 word holds 8, each plus 8: inputs [0, 4) in the low
// nibbles and [4, 8) in the high ones.
template <Format From>
void quantise_block(const std::byte* block, Format to, std::byte* out) {
  for (int v = 0; v < kPanelVectors; ++v) {
    Floats w[kBlock], extreme{};
    UNROLL for (int k = 0; k < kBlock; ++k) {
      w[k] = weight<From>(block, k, v);
      extreme = magnitude(w[k]) > magnitude(extreme) ? w[k] : extreme;
    }
    Halves scale = saturate(to == Format::int8 ? extreme / 127 : best_int4_scale(w, extreme));
    save(out + v * sizeof scale, scale);
    Floats inverse = reciprocal(widen(scale));
    auto level = [&](int k, float low, float high) {
      return (Words)to_ints(nearest(clamp(w[k] * inverse, low, high)));
    };
    for (int word = 0; word < (to == Format::int8 ? 8 : 4); ++word) {
      Words packed{};
      UNROLL for (int i = 0; i < 4; ++i) {
        Words byte = to == Format::int8 ? level(4 * word + i, -127, 127) & 0xff
                                        : (level(8 * word + i, -8, 7) + 8) |
                                              (level(8 * word + 4 + i, -8, 7) + 8) << 4;
        packed |= byte << 8 * i;
      }
      save(out + kScaleBytes + word * kWordBytes + v * kVectorBytes, packed);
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

INLINE void quantise_inputs(const float* x, int offset, std::byte* out) {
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
  save(out + offsetof(QuantisedInputs, correction), -offset * total(sum));
}

void encode(Format format, const float* row, int blocks, std::byte* out, size_t block_stride) {
  for (int b = 0; b < blocks; ++b, row += kBlock, out += block_stride) {
    if (format == Format::int8 || format == Format::int4) {
      quantise_inputs(row, format == Format::int8 ? kInt8Offset : 8, out);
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
