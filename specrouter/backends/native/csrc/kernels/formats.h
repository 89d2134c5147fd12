// How weights and inputs are stored in each format, and the encoding of inputs.
#pragma once

#include "dots.h"

namespace specrouter {
namespace {

#if defined(__AVX512BF16__)
constexpr bool kBfloatDot = true;
#else
constexpr bool kBfloatDot = false;
#endif

constexpr int kWordBytes = 4 * kPanel;  // One 32-bit word for each output of a panel.
constexpr int kScaleBytes = 2 * kPanel;

// Rows that share one unpacking of the weights. Their inputs and sums stay in the L1 cache.
constexpr int kQuantisedTile = 32;

struct ShortInputs {
  int8_t values[kBlock];
  float scale;
  union {
    int32_t correction;      // Cancels the weights' offset,
    int16_t corrections[2];  // or does so for each half,
    float sum;               // or, of the inputs as they were rounded, meets their minimum.
  };
};

struct LongInputs {
  int8_t values[kLongSegment];
  float scale;
  int16_t sums[16];  // Of each group's values.
};

// What the dot products' weights exceed the true ones by.
constexpr int offset(Packing k) { return k.is_signed() ? kSignedOffset : k.offset; }

constexpr Layout layout(Format format) {
  switch (format) {
    case Format::float32: return {kPanel, kBlock, 32 * kWordBytes, 4 * kBlock, kFloatTile};
    case Format::float16: return {kPanel, kBlock, 16 * kWordBytes, 4 * kBlock, kFloatTile};
    case Format::bfloat16:
      return {kPanel, kBlock, 16 * kWordBytes, (kBfloatDot ? 2 : 4) * kBlock, kFloatTile};
    default:
      Packing k = packing(format);
      int inputs = k.segment == kBlock ? sizeof(ShortInputs) : sizeof(LongInputs);
      // With 16 registers and levels in one plane, unpacking twice costs less than sums in memory.
      bool splits = kLanes == 8 && !kWidePartials && !(k.bits & (k.bits - 1));
      return {kPanel, k.segment, kPanel * k.bytes(), inputs, kQuantisedTile, splits * kFewRows};
  }
}

// Floating-point weights come in two hops: from memory to L2 far ahead, which rides out memory's
// uneven pace, and from there to L1 just in time.
INLINE void prefetch(const std::byte* current, const std::byte* far, int bytes) {
  UNROLL for (int i = 0; i < bytes; i += kLine) {
    __builtin_prefetch(far + i, 0, 2);
    __builtin_prefetch(current + 1024 + i, 0, 3);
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

// Vector `v` of a row of the product.
INLINE void write_out(const Product& p, int row, int v, Floats sums) {
  float* out = p.out + row * p.out_stride + v * kLanes;
  if (p.scales) sums *= load<Floats>(p.scales + v * kLanes);
  save(out, p.accumulate ? load<Floats>(out) + sums : sums);
}

INLINE Floats reciprocal(Floats v) { return v != 0 ? 1.0f / v : Floats{}; }

// Rounds `Segment` inputs to bytes, and returns their scale.
template <int Segment, int Group>
INLINE float round_inputs(const float* x, int8_t* values, int16_t* sums) {
  Floats largest{};
  for (int k = 0; k < Segment; k += kLanes)
    largest = greater(largest, magnitude(load<Floats>(x + k)));
  float scale = maximum(largest) / 127;
  Floats inverse = reciprocal(splat(scale));
  for (int g = 0; g < Segment / Group; ++g) {
    Ints sum{};
    UNROLL for (int k = g * Group; k < (g + 1) * Group; k += kLanes) {
      Ints q = to_ints(nearest(clamp(load<Floats>(x + k) * inverse, -127, 127)));
      save(values + k, __builtin_convertvector(q, Bytes));
      sum += q;
    }
    sums[g] = total(sum);
  }
  return scale;
}

INLINE void quantise_inputs(const float* x, Packing k, std::byte* out) {
  if (k.segment == kLongSegment) {
    auto& to = *reinterpret_cast<LongInputs*>(out);
    to.scale = k.group == kBlock ? round_inputs<kLongSegment, kBlock>(x, to.values, to.sums)
                                 : round_inputs<kLongSegment, 16>(x, to.values, to.sums);
    return;
  }
  auto& to = *reinterpret_cast<ShortInputs*>(out);
  if (k.has_two_scales()) {
    to.scale = round_inputs<kBlock, 16>(x, to.values, to.corrections);
    for (int16_t& sum : to.corrections) sum *= -offset(k);
    return;
  }
  int16_t sum;
  to.scale = round_inputs<kBlock, kBlock>(x, to.values, &sum);
  if (k.minimum) {
    to.sum = to.scale * sum;
  } else {
    to.correction = -offset(k) * sum;
  }
}

void encode(Format format, const float* row, int segments, std::byte* out, size_t segment_stride) {
  Packing k = packing(format);
  for (int s = 0; s < segments; ++s, row += k.segment, out += segment_stride) {
    if (format >= Format::int8) {
      quantise_inputs(row, k, out);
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
