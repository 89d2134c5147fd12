// The arithmetic of recurrent layers.
#pragma once

#include "simd.h"

namespace specrouter {
namespace {

void convolve(const Convolution& c, int first, int size, float* out) {
  for (int i = first; i < first + size; i += kLanes) {
    Floats sum{};
    for (int tap = 0; tap < c.taps; ++tap) {
      Floats weights = load<Floats>(c.weights + size_t(tap) * c.channels + i);
      sum = fma(widen(load<Halves>(c.inputs[tap] + i)), weights, sum);
    }
    if (c.biases) sum += load<Floats>(c.biases + i);
    save(out + i - first, c.silu ? sum / (1.0f + exponential(-sum)) : sum);
  }
}

// The delta rule runs row by row: its usual chunks would round otherwise for each cut of a text.
// The state's columns do not mix, so a few of them, from `d`, go through all the rows while they
// are in the nearest cache. They are stored together, as [key dimension][column].
template <int Vectors>
INLINE void recur_from(const Recurrence& r, int d) {
  constexpr int kColumns = Vectors * kLanes;
  size_t place = size_t(d) * r.key_dim, bytes = sizeof(float) * kColumns * r.key_dim;
  const float* state = r.state ? r.state + place : r.scratch;
  if (!r.state) __builtin_memset(r.scratch, 0, bytes);
  for (const DeltaRow* row = r.rows; row < r.rows + r.count; ++row) {
    const float *key = row->key, *query = row->query;
    Floats recalled[Vectors] = {}, seen[Vectors] = {}, change[Vectors], overlaps{};
    for (int i = 0; i < r.key_dim; ++i) {
      UNROLL for (int v = 0; v < Vectors; ++v) {
        Floats held = load<Floats>(state + i * kColumns + v * kLanes);
        recalled[v] = fma(held, splat(key[i]), recalled[v]);
        seen[v] = fma(held, splat(query[i]), seen[v]);
      }
    }
    for (int i = 0; i < r.key_dim; i += kLanes) {
      overlaps = fma(load<Floats>(key + i), load<Floats>(query + i), overlaps);
    }
    float overlap = total(overlaps), decay = row->decay;
    UNROLL for (int v = 0; v < Vectors; ++v) {
      change[v] = row->rate * (load<Floats>(row->value + d + v * kLanes) - decay * recalled[v]);
      if (row->out) save(row->out + d + v * kLanes, decay * seen[v] + overlap * change[v]);
    }
    if (!row->kept) continue;
    float* next = r.scratch;
    for (int i = 0; i < r.key_dim; ++i) {
      Floats share = splat(key[i]);
      UNROLL for (int v = 0; v < Vectors; ++v) {
        int at = i * kColumns + v * kLanes;
        save(next + at, fma(change[v], share, decay * load<Floats>(state + at)));
      }
    }
    state = next;
    if (row->saved) __builtin_memcpy(row->saved + place, state, bytes);
  }
}

void recur(const Recurrence& r) {
  int d = 0;
  for (; d + 4 * kLanes <= r.value_dim; d += 4 * kLanes) recur_from<4>(r, d);
  for (; d < r.value_dim; d += kLanes) recur_from<1>(r, d);
}

template <int Vectors>
INLINE void combine_from(const Combination& c, int d, float* out) {
  Floats sums[Vectors];
  UNROLL for (int v = 0; v < Vectors; ++v) {
    sums[v] = c.start ? c.scale * load<Floats>(c.start + d + v * kLanes) : Floats{};
  }
  const float* row = c.rows + d;
  for (int i = 0; i < c.count; ++i, row += c.size) {
    Floats factor = splat(c.factors[i]);
    UNROLL for (int v = 0; v < Vectors; ++v) {
      sums[v] = fma(load<Floats>(row + v * kLanes), factor, sums[v]);
    }
  }
  UNROLL for (int v = 0; v < Vectors; ++v) save(out + d + v * kLanes, sums[v]);
}

void combine(const Combination& c, float* out) {
  int d = 0;
  for (; d + 64 <= c.size; d += 64) combine_from<64 / kLanes>(c, d, out);
  for (; d < c.size; d += 16) combine_from<16 / kLanes>(c, d, out);
}

float dot_product(const float* a, const float* b, int size) {
  Floats sum{};
  for (int i = 0; i < size; i += kLanes) sum = fma(load<Floats>(a + i), load<Floats>(b + i), sum);
  return total(sum);
}

}  // namespace
}  // namespace specrouter
