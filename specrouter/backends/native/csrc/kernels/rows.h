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

// out = activation(gate) × up. GELU is in its tanh form, which is also x times a sigmoid.
void gate(Activation activation, const float* gate, const float* up, int size, float* out) {
  for (int i = 0; i < size; i += kLanes) {
    Floats g = load<Floats>(gate + i);
    if (activation == Activation::squared) {
      save(out + i, g < 0 ? Floats{} : g * g);
      continue;
    }
    Floats odds = activation == Activation::gelu ? g * (1.59576912f + 0.0713548163f * g * g) : g;
    Floats factor = load<Floats>(up + i);
    if (activation == Activation::clamped) {  // NaN stays NaN.
      g = g > 7 ? splat(7.0f) : g;
      odds = 1.702f * g;
      factor = 1 + (factor > 7 ? splat(7.0f) : factor < -7 ? splat(-7.0f) : factor);
    }
    Floats above = activation == Activation::sigmoid ? splat(1.0f) : g;
    save(out + i, above / (1.0f + exponential(-odds)) * factor);
  }
}

// row = cap × tanh(row / cap). NaN stays NaN.
void soft_cap(float* row, int size, float cap) {
  for (int i = 0; i < size; i += kLanes) {
    Floats x = load<Floats>(row + i);
    save(row + i, x == x ? cap - 2 * cap / (1.0f + exponential(x * (2 / cap))) : x);
  }
}

void halve(const float* row, int size, uint16_t* out) {
  for (int i = 0; i < size; i += kLanes) save(out + i, saturate(load<Floats>(row + i)));
}

}  // namespace
}  // namespace specrouter
