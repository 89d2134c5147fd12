// Moves quantised weights from GGUF's blocks into panels without loss, and reads them back.
#pragma once

#include <cstddef>

#include "packing.h"

namespace specrouter {

// The bytes of one span in a GGUF file, or 0 if files have no such format.
int stored_bytes(Format format);

// One output's weights, in a panel of `width` outputs.
struct Lane {
  std::byte* panel;
  int width, index, spans;
};

void repack(Format format, const std::byte* stored, Lane to);
void dequantise(Format format, Lane from, float* out);

}  // namespace specrouter
