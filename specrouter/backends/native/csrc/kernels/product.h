// A tile of rows times a panel of weights.
#pragma once

#include "formats.h"

namespace specrouter {
namespace {

template <class Vector, int Rows>
using Tile = Vector[Rows][kPanelVectors];

// Weights come in two hops: from memory to L2 far ahead, which rides out memory's uneven pace,
// and from there to L1 just in time.
INLINE void prefetch(const std::byte* current, const std::byte* far, int bytes) {
  UNROLL for (int i = 0; i < bytes; i += kLine) {
    __builtin_prefetch(far + i, 0, 2);
    __builtin_prefetch(current + 1024 + i, 0, 3);
  }
}

template <Format F, int Rows>
INLINE void add_float_block(const std::byte* w, const std::byte* x, const std::byte* ahead,
                            size_t step, Tile<Floats, Rows>& sums) {
  constexpr Layout kLayout = layout(F);
  constexpr int kPairBytes = kLayout.block_bytes / (kBlock / 2);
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
INLINE void add_quantised_block(const std::byte* w, const std::byte* x, const std::byte* ahead,
                                Tile<Floats, Rows>& sums) {
  auto* inputs = reinterpret_cast<const QuantisedInputs*>(x);
  prefetch(w, ahead, layout(F).block_bytes);
  Tile<Ints, Rows> dots;
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) dots[r][v] = splat(inputs[r].correction);
  }
  UNROLL for (int quad = 0; quad < kBlock / 4; ++quad) {
    Ints weights[kPanelVectors];
    UNROLL for (int v = 0; v < kPanelVectors; ++v) weights[v] = quad_weights<F>(w, quad, v);
    UNROLL for (int r = 0; r < Rows; ++r) {
      Ints input = splat(load<int32_t>(inputs[r].values + 4 * quad));
      UNROLL for (int v = 0; v < kPanelVectors; ++v) {
        dots[r][v] = F == Format::int8 ? dot_int8(dots[r][v], weights[v], input)
                                       : dot_small(dots[r][v], weights[v], input);
      }
    }
  }
  UNROLL for (int v = 0; v < kPanelVectors; ++v) {
    Floats scales = widen(load<Halves>(w + v * sizeof(Halves)));
    UNROLL for (int r = 0; r < Rows; ++r) {
      sums[r][v] = fma(to_floats(dots[r][v]), scales * inputs[r].scale, sums[r][v]);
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
  for (int b = 0; b < p.blocks; ++b) {
    if constexpr (F >= Format::int8) {
      add_quantised_block<F, Rows>(w, x, ahead, sums);
    } else {
      add_float_block<F, Rows>(w, x, ahead, p.prefetch_step, sums);
    }
    w += layout(F).block_bytes;
    x += Rows * layout(F).input_bytes;
    ahead += p.prefetch_step;
  }
  UNROLL for (int r = 0; r < Rows; ++r) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) {
      float* out = p.out + r * p.out_stride + v * kLanes;
      save(out, p.accumulate ? load<Floats>(out) + sums[r][v] : sums[r][v]);
    }
  }
}

template <Format F>
void multiply_as(const Product& p) {
  with_constant<layout(F).tile>(p.rows, [&]<int Rows>() { multiply_tile<F, Rows>(p); });
}

void multiply(Format format, const Product& p) {
  switch (format) {
    case Format::float32: return multiply_as<Format::float32>(p);
    case Format::bfloat16: return multiply_as<Format::bfloat16>(p);
    case Format::float16: return multiply_as<Format::float16>(p);
    case Format::int8: return multiply_as<Format::int8>(p);
    case Format::int6: return multiply_as<Format::int6>(p);
    case Format::int4: return multiply_as<Format::int4>(p);
  }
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
