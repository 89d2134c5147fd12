// Moves quantised weights from GGUF's blocks into panels without loss, and reads them back.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

#include "packing.h"

namespace specrouter {

// A segment's numbers, as packing.h names them, with a byte for each level.
struct Unpacked {
  uint16_t scale, minimum;
  int8_t small_scales[16], small_minimums[16];
  uint8_t levels[kLongSegment];
};

// A type in which files hold weights.
struct FileType {
  const char* name;
  Format format;  // Which holds the same weights exactly.
  int bytes;      // In the file, for one of that format's segments.
  void (*read)(const uint8_t* segment, Unpacked& zeroed);  // Null for floating-point types.
};

std::span<const FileType> file_types();
const FileType& file_type(std::string_view name);

// One output's weights, in a panel of `width` outputs.
struct Lane {
  std::byte* panel;
  int width, index, segments;
};

void repack(const FileType& type, const std::byte* stored, Lane to);
void dequantise(Format format, Lane from, float* out);

}  // namespace specrouter
