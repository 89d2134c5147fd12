// Rounds floating-point weights to int8, int6 or int4.
#pragma once

#include "formats.h"

namespace specrouter {
namespace {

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

template <Format From>
void quantise_block(const std::byte* block, Format to, std::byte* out) {
  for (int v = 0; v < kPanelVectors; ++v) {
    Floats w[kBlock], extreme{};
    UNROLL for (int k = 0; k < kBlock; ++k) {
      w[k] = weight<From>(block, k, v);
      extreme = magnitude(w[k]) > magnitude(extreme) ? w[k] : extreme;
    }
    bool whole = to == Format::int8;
    float lowest = whole ? -127 : -packing(to).offset,
          highest = whole ? 127 : packing(to).offset - 1;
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
        level += packing(to).offset;
        words[quad / 2] |= (level & 0xf) << (byte + quad % 2 * 4);
        words[4 + quad / 4] |= level >> 4 << (byte + quad % 4 * 2);
      }
    }
    for (int i = 0; i < packing(to).bits; ++i) {
      save(out + kScaleBytes + i * kWordBytes + v * kVectorBytes, words[i]);
    }
  }
}

void quantise(Format from, const std::byte* panel, Format to, std::byte* out, int blocks) {
  auto* convert = from == Format::float32   ? quantise_block<Format::float32>
                  : from == Format::float16 ? quantise_block<Format::float16>
                                            : quantise_block<Format::bfloat16>;
  for (size_t b = 0; b < size_t(blocks); ++b) {
    convert(panel + b * layout(from).segment_bytes, to, out + b * layout(to).segment_bytes);
  }
}

}  // namespace
}  // namespace specrouter
