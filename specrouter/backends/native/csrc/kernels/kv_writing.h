// Rounds one position's key and value into a page.
#pragma once

#include "kv_products.h"

namespace specrouter {
namespace {

// Within these, no square in attention overflows or becomes a slow denormal.
constexpr float kLeastMagnitude = 0x1p-20f, kGreatestMagnitude = 0x1p30f;

// A chunk's values for one dimension must keep within kLevelsNorm too.
constexpr int kLargestValue = 4095;
static_assert(double(kLargestValue) * kLargestValue * kChunk <= double(kLevelsNorm) * kLevelsNorm);

INLINE Floats load_finite(const float* numbers) {
  return clamp(load<Floats>(numbers), -kGreatestMagnitude, kGreatestMagnitude);
}

// Calls put(d, level) for each number, and returns the step.
template <class Put>
INLINE float round_levels(const float* numbers, int dim, float largest_level, Put put) {
  Floats top = splat(kLeastMagnitude), squares{};
  for (int d = 0; d < dim; d += kLanes) {
    Floats x = load_finite(numbers + d);
    top = greater(top, magnitude(x));
    squares = fma(x, x, squares);
  }
  float norm = __builtin_sqrtf(total(squares));
  float step = greater(maximum(top) / largest_level, norm / (kLevelsNorm - dim));
  for (int d = 0; d < dim; d += kLanes) {
    Ints levels = to_ints(nearest(load_finite(numbers + d) * (1 / step)));
    UNROLL for (int i = 0; i < kLanes; ++i) put(d + i, levels[i]);
  }
  return step;
}

// An orthogonal transform, in blocks of the largest power of two that divides `dim`. Applied to
// keys and queries alike it changes no score, and spreads a key's few huge dimensions over all.
void hadamard(float* head, int dim) {
  int size = dim & -dim;
  float scale = 1 / __builtin_sqrtf(size);
  for (int d = 0; d < dim; d += kLanes) {
    Floats v = load<Floats>(head + d) * scale;
    UNROLL for (int distance = 1; distance < kLanes; distance *= 2) {
      Floats signs;
      UNROLL for (int i = 0; i < kLanes; ++i) signs[i] = i & distance ? -1 : 1;
      v = fma(v, signs, swapped(v, distance));
    }
    save(head + d, v);
  }
  for (int distance = kLanes; distance < size; distance *= 2) {
    for (int d = 0; d < dim; d += kLanes) {
      if (d & distance) continue;
      Floats a = load<Floats>(head + d), b = load<Floats>(head + d + distance);
      save(head + d, a + b);
      save(head + d + distance, a - b);
    }
  }
}

template <class Level, KvType Type>
void store_as(const float* key, const float* value, int dim, std::byte* head, int position) {
  constexpr int kLargest = (1 << (8 * sizeof(Level) - 1)) - 1;
  KvPage page{Type, dim};
  float key_step = round_levels(key, dim, kLargest, [&](unsigned d, int level) {
    save(head + page.key(position, d), Level(Type == KvType::int8 ? level + kKeyOffset : level));
  });
  float value_step = round_levels(
      value, dim, lesser(kLargest, kLargestValue),
      [&](unsigned d, int level) { save(head + page.value(position, d), Level(level)); });
  save(head + page.key_steps() + position * sizeof(float), key_step);
  save(head + page.value_steps() + position * sizeof(float), value_step);
}

void store(KvType type, const float* key, const float* value, int dim, std::byte* head,
           int position) {
  if (type == KvType::int8) return store_as<int8_t, KvType::int8>(key, value, dim, head, position);
  store_as<int16_t, KvType::int16>(key, value, dim, head, position);
}

}  // namespace
}  // namespace specrouter
