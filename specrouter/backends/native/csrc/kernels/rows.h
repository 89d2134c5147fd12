// Operations on one row. Sizes are multiples of 16.
#pragma once

#include "simd.h"

namespace specrouter {
namespace {

// RMS normalisation.
void normalise(const float* row, const float* gain, int size, float epsilon, float* out) {
  Floats squares{};
  for (int i = 0; i < size; i += kLanes) {
    Floats x = load<Floats>(row + i);
    squares = fma(x, x, squares);
  }
  float scale = 1.0f / __builtin_sqrtf(total(squares) / size + epsilon);
  for (int i = 0; i < size; i += kLanes) {
    save(out + i, load<Floats>(row + i) * scale * load<Floats>(gain + i));
  }
}

// Rotary position embedding, pairing dimension i with i + dim / 2.
void rotate(float* head, const float* cosines, const float* sines, int dim) {
  for (int i = 0, half = dim / 2; i < half; ++i) {
    float a = head[i], b = head[half + i];
    head[i] = a * cosines[i] - b * sines[i];
    head[half + i] = b * cosines[i] + a * sines[i];
  }
}

// gate = silu(gate) * up
void gate(float* gate, const float* up, int size) {
  for (int i = 0; i < size; i += kLanes) {
    Floats g = load<Floats>(gate + i);
    save(gate + i, g / (1.0f + exponential(-g)) * load<Floats>(up + i));
  }
}

}  // namespace
}  // namespace specrouter
