// A tile of rows times a panel of quantised weights.
//
// A block of weights is unpacked into registers once, and serves all the rows. So a further
// row costs only its own products, and memory is read at an even pace while they are computed.
#pragma once

#include "formats.h"

namespace specrouter {
namespace {

template <class Vector>
using ByRow = Vector[kQuantisedTile][kPanelVectors];

// Vector `v` of what lies at `place` in a segment. Places are those of `Packing`.
INLINE Words word_at(const std::byte* segment, int place, int v) {
  return load<Words>(segment + place * kPanel + v * kVectorBytes);
}

INLINE Floats half_at(const std::byte* segment, int place, int v) {
  return widen(load<Halves>(segment + place * kPanel + v * sizeof(Halves)));
}

template <Format F>
INLINE Floats scale_at(const std::byte* segment, int place, int v) {
  if constexpr (packing(F).bfloat) {
    auto bits = load<Halves>(segment + place * kPanel + v * sizeof(Halves));
    return (Floats)(__builtin_convertvector(bits, Words) << 16);
  }
  return half_at(segment, place, v) * packing(F).factor;
}

// A group's small scale, as `add_scaled` takes it.
template <Format F>
INLINE Ints factor_at(const std::byte* segment, int group, int v) {
  Words word = word_at(segment, packing(F).small_scales() + group / 4 * 4, v);
  // With minimums, none is negative.
  return byte_as_factor<!packing(F).minimum>(word, byte_of(group));
}

INLINE Ints small_pair_at(const std::byte* segment, int place, int pair, int v) {
  Words word = word_at(segment, place + pair / 2 * 4, v);
  return (Ints)((Shorts)(pair % 2 ? word : word << 8) >> 8);
}

INLINE void fetch(const std::byte* far, int bytes) {
  UNROLL for (int i = 0; i < bytes; i += kLine) __builtin_prefetch(far + i, 0, 2);
}

template <Format F>
constexpr int kRun = lesser(packing(F).group / 4, run(packing(F).largest()));

template <Format F>
INLINE Ints quad_at(const std::byte* segment, int block, int quad, int v) {
  static constexpr Packing K = packing(F);
  Words levels{};
  int below = 0;
  UNROLL for (int plane = 8; plane > 0; plane /= 2) {
    if (!(K.bits & plane)) continue;
    Words word = word_at(segment, K.levels(block) + 4 * (below + quad * plane / 8), v);
    int up = below - quad * plane % 8;
    levels |= (up < 0 ? word >> -up : word << up) & 0x01010101u * ((1 << plane) - 1) << below;
    below += plane;
  }
  Ints weights = K.table != kNoTable ? look_up(kTables[K.table], (Ints)levels) : (Ints)levels;
  return K.is_signed() && kSignedOffset ? weights ^ ~0x7f7f7f7f : weights;
}

// The vectors of a panel that are worked on together. `Few` is the number of rows if it is small
// enough for all their sums to stay in registers, and otherwise 0.
template <int Few>
constexpr int kWide = Few ? 2 : kHeld;

// A block's weights for some vectors, from `first` on. With few rows, each is used only once.
template <Format F, int Few>
struct BlockWeights {
  const std::byte* segment;
  int block, first;
  Ints held[kQuads][kWide<Few>];

  INLINE BlockWeights(const std::byte* w, int index, int vector)
      : segment(w), block(index), first(vector) {
    if (Few) return;
    UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      UNROLL for (int v = 0; v < kHeld; ++v) held[quad][v] = quad_at<F>(w, block, quad, first + v);
    }
  }

  // Adds the products of one run of quads to the partial sums of `Rows` rows.
  template <int Rows, class Inputs>
  INLINE void add_run(int from, const Inputs* x, Ints (&partials)[Rows][kWide<Few>]) const {
    const int8_t* values = reinterpret_cast<const int8_t*>(x) + size_t(block) * kBlock;
    UNROLL for (int quad = from; quad < from + kRun<F>; ++quad) {
      Ints weights[kWide<Few>];
      UNROLL for (int v = 0; v < kWide<Few>; ++v) {
        weights[v] = Few ? quad_at<F>(segment, block, quad, first + v) : held[quad][v];
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        Ints input = spread(values + r * sizeof *x + 4 * quad);
        UNROLL for (int v = 0; v < kWide<Few>; ++v) {
          partials[r][v] =
              pinned(extend<packing(F).is_signed()>(partials[r][v], weights[v], input));
        }
      }
    }
  }
};

// Calls body.operator()<Rows>(first row) until the rows are covered.
template <int Few, class Body>
INLINE void abreast(int rows, Body body) {
  if constexpr (Few > 0) {
    body.template operator()<Few>(0);
  } else {
    int row = 0;
    for (; row + kAbreast <= rows; row += kAbreast) body.template operator()<kAbreast>(row);
    for (; row < rows; ++row) body.template operator()<1>(row);
  }
}

// Formats with a 16-bit scale for each block, or for each half of one.
template <Format F, int Few>
INLINE void add_short_segment(const std::byte* w, const ShortInputs* x, int rows, int first,
                              ByRow<Floats>& sums) {
  static constexpr Packing K = packing(F);
  BlockWeights<F, Few> weights(w, 0, first);
  UNROLL for (int g = 0; g < kBlock / K.group; ++g) {
    Floats scales[kWide<Few>], minimums[kWide<Few>];
    UNROLL for (int v = 0; v < kWide<Few>; ++v) {
      scales[v] = scale_at<F>(w, 2 * g, first + v);
      minimums[v] = K.minimum ? -half_at(w, 2, first + v) : Floats{};
    }
    abreast<Few>(rows, [&]<int Rows>(int row) INLINED {
      Ints dots[Rows][kWide<Few>];
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (Ints& dot : dots[r]) {
          dot = K.minimum || !offset(K) ? Ints{}
                : K.has_two_scales()    ? splat(int(x[row + r].corrections[g]))
                                        : spread(&x[row + r].correction);
        }
      }
      UNROLL for (int quad = 0; quad < K.group / 4; quad += kRun<F>) {
        Ints partials[Rows][kWide<Few>] = {};
        weights.add_run(g * K.group / 4 + quad, x + row, kWidePartials ? dots : partials);
        UNROLL for (int r = 0; r < Rows * !kWidePartials; ++r) {
          UNROLL for (int v = 0; v < kWide<Few>; ++v) {
            dots[r][v] = add_scaled(dots[r][v], partials[r][v], as_factor(splat(1)));
          }
        }
      }
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int v = 0; v < kWide<Few>; ++v) {
          Floats& sum = sums[row + r][first + v];
          Floats next = fma(to_floats(dots[r][v]), scales[v] * x[row + r].scale, sum);
          sum = K.minimum ? fma(minimums[v], splat(x[row + r].sum), next) : next;
        }
      }
    });
  }
}

// In a long segment the inputs share one scale, so the small scales apply as integers.
template <Format F, int Few>
INLINE void add_long_block(const std::byte* w, int block, const LongInputs* x, int rows, int first,
                           ByRow<Ints>& totals) {
  static constexpr Packing K = packing(F);
  constexpr int kGroups = kBlock / K.group;
  BlockWeights<F, Few> weights(w, block, first);
  Ints factors[kGroups][kWide<Few>];
  UNROLL for (int g = 0; g < kGroups; ++g) {
    UNROLL for (int v = 0; v < kWide<Few>; ++v) {
      factors[g][v] = factor_at<F>(w, block * kGroups + g, first + v);
    }
  }
  abreast<Few>(rows, [&]<int Rows>(int row) INLINED {
    Ints dots[Rows][kWide<Few>];
    UNROLL for (int quad = 0; quad < kQuads; quad += kRun<F>) {
      Ints partials[Rows][kWide<Few>] = {};
      weights.add_run(quad, x + row, partials);
      UNROLL for (int r = 0; r < Rows; ++r) {
        UNROLL for (int v = 0; v < kWide<Few>; ++v) {
          Ints& total = totals[row + r][first + v];
          dots[r][v] =
              add_scaled(quad ? dots[r][v] : total, partials[r][v], factors[4 * quad / K.group][v]);
          if (quad + kRun<F> == kQuads) total = dots[r][v];
        }
      }
    }
  });
}

// Minimums and offsets each meet the sums of the inputs' groups. The totals end as zeros.
template <Format F>
INLINE void end_long_segment(const std::byte* w, const LongInputs* x, int rows, int v,
                             ByRow<Ints>& totals, ByRow<Floats>& sums) {
  static constexpr Packing K = packing(F);
  constexpr int kPairs = K.minimum || offset(K) ? K.groups() / 2 : 0;
  Ints pairs[kPairs + 1];
  UNROLL for (int i = 0; i < kPairs; ++i) {
    pairs[i] = small_pair_at(w, K.minimum ? K.small_minimums() : K.small_scales(), i, v);
  }
  Floats scale = scale_at<F>(w, 0, v), minimum = K.minimum ? -half_at(w, 2, v) : Floats{};
  for (int r = 0; r < rows; ++r) {
    Ints lost{};
    UNROLL for (int i = 0; i < kPairs; ++i) {
      lost = dot_pairs(lost, pairs[i], spread(x[r].sums + 2 * i));
    }
    Floats whole = scale * to_floats(totals[r][v] * K.spacing - lost * offset(K));
    if (K.minimum) whole = fma(minimum, to_floats(lost), whole);
    sums[r][v] = fma(whole, splat(x[r].scale), sums[r][v]);
    totals[r][v] = Ints{};
  }
}

template <Format F, int Few>
__attribute__((noinline)) void multiply_rows(const Product& p) {
  constexpr Layout kLayout = layout(F);
  constexpr int kBlocks = kLayout.segment / kBlock, kShare = kLayout.segment_bytes / kBlocks;
  const int rows = Few ? Few : p.rows;
  ByRow<Floats> sums;
  ByRow<Ints> totals;
  for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) sums[r][v] = Floats{}, totals[r][v] = Ints{};
  }
  const std::byte *w = p.weights, *x = p.inputs, *ahead = p.prefetch;
  for (int s = 0; s < p.segments; ++s) {
    if constexpr (kBlocks == 1) {
      fetch(ahead, kShare);
      for (int v = 0; v < kPanelVectors; v += kWide<Few>) {
        add_short_segment<F, Few>(w, reinterpret_cast<const ShortInputs*>(x), rows, v, sums);
      }
    } else {
      auto* inputs = reinterpret_cast<const LongInputs*>(x);
      _Pragma("GCC unroll 1") for (int b = 0; b < kBlocks; ++b) {
        fetch(ahead + b * p.prefetch_step / kBlocks, kShare);
        for (int v = 0; v < kPanelVectors; v += kWide<Few>) {
          add_long_block<F, Few>(w, b, inputs, rows, v, totals);
        }
      }
      for (int v = 0; v < kPanelVectors; ++v) end_long_segment<F>(w, inputs, rows, v, totals, sums);
    }
    w += kLayout.segment_bytes;
    x += rows * kLayout.input_bytes;
    ahead += p.prefetch_step;
  }
  for (int r = 0; r < rows; ++r) {
    UNROLL for (int v = 0; v < kPanelVectors; ++v) write_out(p, r, v, sums[r][v]);
  }
}

template <Format F>
void multiply_quantised(const Product& p) {
  if (p.rows > kFewRows) return multiply_rows<F, 0>(p);
  with_constant<kFewRows>(p.rows, [&]<int Few>() { multiply_rows<F, Few>(p); });
}

}  // namespace
}  // namespace specrouter
