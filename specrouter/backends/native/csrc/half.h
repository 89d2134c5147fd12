#pragma once

#include <bit>
#include <cstdint>

namespace specrouter {

// Of a float16, subnormals, infinities and NaN included.
inline float from_half(uint32_t bits) {
  uint32_t moved = (bits & 0x8000) << 16 | (bits & 0x7fff) << 13;
  bool finite = (bits & 0x7c00) != 0x7c00;
  return finite ? std::bit_cast<float>(moved) * 0x1p112f : std::bit_cast<float>(moved | 0x7f800000);
}

}  // namespace specrouter
