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

// The runs of weights that a type's blocks choose from, each weight as its rank among the values
// that occur. They are llama.cpp's own data, so Python fills them in from the gguf package.
struct Codebook {
  CodebookType type;
  size_t size, run;  // Entries, and the weights in each.
  bool filled = false;
  uint32_t entries[2048] = {};  // A byte has a rank of the first quad, and above it any second's.

  void fill(std::span<const uint8_t> ranks);
};

// A type in which files hold weights.
struct FileType {
  const char* name;
  Format format;  // Which holds the same weights exactly.
  int bytes;      // Of a block of the file. For a floating-point type, that is kBlock numbers.
  // Reads one of a block's segments. Null for floating-point types, and those with codebooks.
  void (*read)(const uint8_t* block, int segment, Unpacked& zeroed);
  Codebook* codebook = nullptr;
  int segments = 1;  // Of the format's, in a block.

  constexpr int weights() const { return segments * packing(format).segment; }
};

std::span<const FileType> file_types();
const FileType& file_type(std::string_view name);

// One output's weights, in a panel of `width` outputs.
struct Lane {
  std::byte* panel;
  int width, index, segments;
};

// Copies an output's blocks as they are: after one another's or, with a codebook, side by side.
void store_blocks(const FileType& type, const std::byte* row, Lane to);
void repack(const FileType& type, const std::byte* stored, Lane to);
void dequantise(Format format, Lane from, float* out);

}  // namespace specrouter
