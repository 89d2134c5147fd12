// A tile of rows times a panel of weights.
#pragma once

#include "formats.h"
#include "quantised_product.h"

namespace specrouter {
namespace {

template <class Vector, int Rows>
using Tile = Vector[Rows][kPanelVectors];

template <Format F, int Rows>
INLINE void add_float_block(const std::byte* w, const std::byte* x, const std::byte* ahead,
                            size_t step, Tile<Floats, Rows>& sums) {
  constexpr Layout kLayout = layout(F);
  constexpr int kPairBytes = kLayout.segment_bytes / (kBlock / 2);
  _Pragma("GCC unroll 2") for (int pair = 0; pair < kBlock / 2; ++pair) {
    const std::byte* words = w + pair * kPairBytes;
    prefetch(words, ahead + pair * (step / (kBlock / 2)), kPairBytes);
#if defined(__AVX512BF16__)
    if constexpr (F == Format::bfloat16) {
      UNROLL for (int r = 0; r < Rows; ++r) {
        auto input = (__m512bh)splat(load<int32_t>(x + r * kLayout.input_bytes + 4 * pair));
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          auto weights = load<__m512bh>(words + v * kVectorBytes);
          sums[r][v] = _mm512_dpbf16_ps(sums[r][v], weights, input);
        }
      }
      continue;
    }
#endif
    UNROLL for (int k = 0; k < 2; ++k) {
      Floats weights[kPanelVectors];
      UNROLL for (int v = 0; v < kPanelVectors; ++v) weights[v] = weight<F>(words, k, v);
      UNROLL for (int r = 0; r < Rows; ++r) {
        Floats input = splat(load<float>(x + r * kLayout.input_bytes + 8 * pair + 4 * k));
        UNROLL for (int v = 0; v < kPanelVectors; ++v) {
          sums[r][v] = fma(weights[v], input, sums[r][v]);
        }
      }
    }
  }
}

template <Format F, int Rows>
__attribute__((noinline)) void multiply_tile(const Product& p) {
  Tile<Floats, Rows> sums;
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = Floats{};
  }
  const std::byte *w = p.weights, *x = p.inputs, *ahead = p.prefetch;
  for (int b = 0; b < p.segments; ++b) {
    add_float_block<F, Rows>(w, x, ahead, p.prefetch_step, sums);
    w += layout(F).segment_bytes;
    x += Rows * layout(F).input_bytes;
    ahead += p.prefetch_step;
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) write_out(p, r, v, sums[r][v]);
  }
}

void multiply(Format format, const Product& p) {
  with_format<Format::float32>(format, [&]<Format F>() {
    if constexpr (F >= Format::int8) {
      multiply_quantised<F>(p);
    } else {
      with_constant<kFloatTile>(p.rows, [&]<int Rows>() { multiply_tile<F, Rows>(p); });
    }
  });
}

// Reads memory and computes next to nothing: the floor under a product's time.
uint32_t read(const std::byte* data, size_t bytes) {
  Words seen{};
  for (size_t i = 0; i + kLine <= bytes; i += kLine) {
    prefetch(data + i, data + i + kPrefetchBytes, kLine);
    UNROLL for (int v = 0; v < kLine; v += kVectorBytes) seen += load<Words>(data + i + v);
  }
  return total(seen);
}

}  // namespace
}  // namespace specrouter
