// Attention over paged keys and values.
//
// A query's result depends on its own range alone. Positions outside it get a weight of exactly
// zero, and pages hold only finite numbers, so what a longer neighbour or a rollback left there
// adds nothing.
#pragma once

#include "simd.h"

namespace specrouter {
namespace {

void store(const float* key, const float* value, int dim, uint16_t* head, int offset) {
  for (int d = 0; d < dim; d += kLanes) {
    Halves keys = saturate(load<Floats>(key + d));
    for (int i = 0; i < kLanes; ++i) head[(d + i) * kPageSize + offset] = keys[i];
    save(head + (kPageSize + offset) * dim + d, saturate(load<Floats>(value + d)));
  }
}

// Some of a tile's queries, from `query` on, against positions [begin, end) of that one's pages.
struct Part {
  int query, begin, end;
};

// The page that holds `position`, or the part's last one when it lies past the end.
INLINE const uint16_t* page_at(const Attention& a, Part part, int position) {
  int index = lesser(position, part.end - 1) / kPageSize;
  return a.head + a.pages[part.query][index ? index + a.skipped : 0] * a.page_stride;
}

// Positions lie in the lanes, and each score is summed along the head's dimensions.
template <int Count>
INLINE void score(const Attention& a, Part part, size_t stride) {
  constexpr int kVectors = kAttentionVectors, kStep = kVectors * kLanes;
  for (int first = part.begin; first < part.end; first += kStep) {
    const uint16_t *keys[kVectors], *next[kVectors];
    Floats sums[Count][kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v) {
      int position = first + v * kLanes;
      keys[v] = page_at(a, part, position) + position % kPageSize;
      next[v] = page_at(a, part, position + greater(kStep, 2 * kPageSize));
      UNROLL for (int q = 0; q < Count; ++q) sums[q][v] = Floats{};
    }
    for (int d = 0; d < a.dim; ++d) {
      Floats key[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) {
        if (v * kLanes % kPageSize == 0) __builtin_prefetch(next[v] + d * kPageSize);
        key[v] = widen(load<Halves>(keys[v] + d * kPageSize));
      }
      UNROLL for (int q = 0; q < Count; ++q) {
        Floats query = splat(a.queries[part.query + q][d]);
        UNROLL for (int v = 0; v < kVectors; ++v) sums[q][v] = fma(key[v], query, sums[q][v]);
      }
    }
    UNROLL for (int q = 0; q < Count; ++q) {
      UNROLL for (int v = 0; v < kVectors; ++v) {
        save(a.scores + (part.query + q) * stride + first + v * kLanes, sums[q][v] * a.scale);
      }
    }
  }
}

// Turns scores [start, own) into unnormalised weights, and the rest of [begin, length) into zeros.
// Returns their sum. A position keeps its lane whatever `begin` is.
float soften(float* scores, int begin, int start, int own, int length) {
  constexpr float kHidden = -__builtin_inff();
  for (int i = begin; i < start; ++i) scores[i] = kHidden;
  save(scores + own, splat(kHidden));
  Floats top = splat(kHidden), sum{};
  for (int i = begin; i < own; i += kLanes) top = greater(top, load<Floats>(scores + i));
  float shift = maximum(top);
  for (int i = begin; i < own; i += kLanes) {
    Floats s = load<Floats>(scores + i);
    Floats weights = s == kHidden ? Floats{} : exponential(s - shift);
    save(scores + i, weights);
    sum += weights;
  }
  for (int i = own; i < length; ++i) scores[i] = 0;
  return total(sum);
}

// Adds to the outputs' dimensions from `d`, which lie in the lanes, in the order of the positions.
template <int Count, int Vectors>
INLINE void mix_from(const Attention& a, Part part, size_t stride, int d) {
  const float* shares = a.scores + part.query * stride;
  Floats sums[Count][Vectors];
  UNROLL for (int q = 0; q < Count; ++q) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      sums[q][v] = load<Floats>(a.out[part.query + q] + d + v * kLanes);
    }
  }
  for (int first = part.begin; first < part.end; first += kPageSize) {
    const uint16_t* values = page_at(a, part, first) + kPageSize * a.dim + d;
    const uint16_t* next = page_at(a, part, first + 3 * kPageSize) + kPageSize * a.dim + d;
    for (int i = 0, end = lesser(kPageSize, part.end - first); i < end; ++i) {
      Floats value[Vectors];
      UNROLL for (int v = 0; v < Vectors; ++v) {
        if (v * sizeof(Halves) % kLine == 0) __builtin_prefetch(next + i * a.dim + v * kLanes);
        value[v] = widen(load<Halves>(values + i * a.dim + v * kLanes));
      }
      UNROLL for (int q = 0; q < Count; ++q) {
        Floats share = splat(shares[q * stride + first + i]);
        UNROLL for (int v = 0; v < Vectors; ++v) sums[q][v] = fma(value[v], share, sums[q][v]);
      }
    }
  }
  UNROLL for (int q = 0; q < Count; ++q) {
    UNROLL for (int v = 0; v < Vectors; ++v) {
      save(a.out[part.query + q] + d + v * kLanes, sums[q][v]);
    }
  }
}

template <int Count>
INLINE void mix(const Attention& a, Part part, size_t stride) {
  int d = 0;
  for (; d + kAttentionVectors * kLanes <= a.dim; d += kAttentionVectors * kLanes) {
    mix_from<Count, kAttentionVectors>(a, part, stride, d);
  }
  for (; d < a.dim; d += kLanes) mix_from<Count, 1>(a, part, stride, d);
}

// The shared pages are read once for all queries, and then each goes on through its own.
template <int Count>
__attribute__((noinline)) void attend_tile(const Attention& a) {
  int begin = a.starts[0], length = 0;
  for (int q = 0; q < Count; ++q) {
    begin = lesser(begin, a.starts[q]);
    length = greater(length, a.lengths[q]);
  }
  begin -= begin % kPageSize;
  size_t stride = (length / kScorePadding + 2) * kScorePadding;
  Part shared{0, begin, greater(begin, lesser(length, (a.shared - a.skipped) * kPageSize))};
  score<Count>(a, shared, stride);
  float totals[Count];
  for (int q = 0; q < Count; ++q) {
    score<1>(a, {q, shared.end, a.lengths[q]}, stride);
    totals[q] = soften(a.scores + q * stride, begin, a.starts[q], a.lengths[q], length);
    for (int d = 0; d < a.dim; d += kLanes) save(a.out[q] + d, Floats{});
  }
  mix<Count>(a, shared, stride);
  for (int q = 0; q < Count; ++q) {
    if (shared.end < a.lengths[q]) mix<1>(a, {q, shared.end, a.lengths[q]}, stride);
    for (int d = 0; d < a.dim; d += kLanes)
      save(a.out[q] + d, load<Floats>(a.out[q] + d) / totals[q]);
  }
}

void attend(const Attention& a) {
  with_constant<kQueryTile>(a.count, [&]<int Count>() { attend_tile<Count>(a); });
}

}  // namespace
}  // namespace specrouter
