#include "repack.h"

#include <stdexcept>

#include "gguf_blocks.h"
#include "half.h"
#include "require.h"

#define UNROLL _Pragma("GCC unroll 32")

namespace specrouter {
namespace {

// A lane's own bytes of one segment.
struct Cells {
  std::byte* segment;
  size_t width, index;

  template <class T>
  void put(int place, T value) const {
    std::memcpy(segment + place * width + index * sizeof value, &value, sizeof value);
  }

  template <class T>
  T get(int place) const {
    T value;
    std::memcpy(&value, segment + place * width + index * sizeof value, sizeof value);
    return value;
  }

  int8_t& small(int place, int group) const {
    return reinterpret_cast<int8_t&>(
        segment[(place + group / 4 * 4) * width + index * 4 + byte_of(group)]);
  }
};

// Calls body(quad, word, shift in the word, shift in the level, mask) for each plane of each quad.
template <int Bits, class Body>
inline void each_field(Body body) {
  int below = 0;
  UNROLL for (int plane = 8; plane > 0; plane /= 2) {
    if (!(Bits & plane)) continue;
    UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      body(quad, below + quad * plane / 8, quad * plane % 8, below,
           0x01010101u * ((1 << plane) - 1));
    }
    below += plane;
  }
}

template <Format F>
void write_segment(const Unpacked& p, Cells to) {
  constexpr Packing K = packing(F);
  to.put(0, p.scale);
  if (K.minimum || K.has_two_scales()) to.put(2, p.minimum);
  for (int g = 0; g < K.groups(); ++g) {
    to.small(K.small_scales(), g) = p.small_scales[g];
    if (K.minimum) to.small(K.small_minimums(), g) = p.small_minimums[g];
  }
  for (int block = 0; block < K.segment / kBlock; ++block) {
    uint32_t quads[kQuads], words[K.bits] = {};
    std::memcpy(quads, p.levels + block * kBlock, kBlock);
    each_field<K.bits>([&](int quad, int word, int in_word, int in_level, uint32_t mask) {
      words[word] |= (quads[quad] >> in_level & mask) << in_word;
    });
    UNROLL for (int i = 0; i < K.bits; ++i) to.put(K.levels(block) + 4 * i, words[i]);
  }
}

// Each product is exact in float32, so only the subtraction rounds.
template <Format F>
void widen_segment(Cells from, float* out) {
  constexpr Packing K = packing(F);
  auto scale_at = [&](int place) {
    uint32_t bits = from.get<uint16_t>(place);
    return K.bfloat ? std::bit_cast<float>(bits << 16) : from_half(bits) * K.factor;
  };
  float minimum = K.minimum ? from_half(from.get<uint16_t>(2)) : 0;
  for (int block = 0; block < K.segment / kBlock; ++block) {
    uint32_t quads[kQuads] = {};
    each_field<K.bits>([&](int quad, int word, int in_word, int in_level, uint32_t mask) {
      quads[quad] |= (from.get<uint32_t>(K.levels(block) + 4 * word) >> in_word & mask) << in_level;
    });
    int8_t levels[kBlock];
    std::memcpy(levels, quads, kBlock);
    for (int first = 0; first < kBlock; first += K.group, out += K.group) {
      int g = (block * kBlock + first) / K.group;
      float step = K.groups() ? scale_at(0) * from.small(K.small_scales(), g) : scale_at(2 * g);
      float floor = K.groups() && K.minimum ? minimum * from.small(K.small_minimums(), g) : minimum;
      for (int i = 0; i < K.group; ++i) {
        int value = K.table != kNoTable ? kTables[K.table][levels[first + i]] : levels[first + i];
        out[i] = step * (K.spacing * value - K.offset) - floor;
      }
    }
  }
}

template <Format F>
Cells cells(Lane lane, size_t segment) {
  return {lane.panel + segment * lane.width * packing(F).bytes(), size_t(lane.width),
          size_t(lane.index)};
}

constexpr bool has_reader(Format format) {
  for (int type = 0; type < int(CodebookType::count); ++type) {
    if (format == format_of(CodebookType(type))) return false;
  }
  return format >= Format::int8;
}

// As a constant, the type has its reader inlined.
template <size_t Index>
__attribute__((flatten)) void repack_as(const uint8_t* stored, Lane to) {
  constexpr FileType kType = kFileTypes[Index];
  for (int segment = 0; segment < to.segments; ++segment) {
    Unpacked unpacked{};
    kType.read(stored + segment / kType.segments * kType.bytes, segment % kType.segments, unpacked);
    write_segment<kType.format>(unpacked, cells<kType.format>(to, segment));
  }
}

// The type is entry `Index` of the table or a later one.
template <size_t Index>
void repack_from(const FileType& type, const uint8_t* stored, Lane to) {
  if constexpr (Index < std::size(kFileTypes)) {
    if (&type != &kFileTypes[Index]) return repack_from<Index + 1>(type, stored, to);
    if constexpr (has_reader(kFileTypes[Index].format)) repack_as<Index>(stored, to);
  }
}

}  // namespace

void Codebook::fill(std::span<const uint8_t> ranks) {
  require(ranks.size() == size * run, "a codebook has the wrong size");
  if (filled) return;  // Other threads may be reading it.
  for (size_t i = 0; i < ranks.size(); ++i)
    entries[i / run] |= uint32_t(ranks[i]) << (i % 4 * 8 + i % run / 4 * 2);
  filled = true;
}

std::span<const FileType> file_types() { return kFileTypes; }

const FileType& file_type(std::string_view name) {
  for (const FileType& type : kFileTypes) {
    if (name == type.name) return type;
  }
  throw std::invalid_argument("the native back end has no such type of weights");
}

void store_blocks(const FileType& type, const std::byte* row, Lane to) {
  size_t bytes = size_t(to.segments) / type.segments * type.bytes;
  if (!type.codebook) return void(std::memcpy(to.panel + to.index * bytes, row, bytes));
  int scale = scale_bytes(type.codebook->type);
  for (size_t start = 0; start < bytes; start += type.bytes) {
    std::byte* blocks = to.panel + start * to.width;
    if (scale) std::memcpy(blocks + 2 * to.index, row + start, 2);
    for (int place = scale; place < type.bytes; place += 4) {
      std::memcpy(blocks + place * to.width + 4 * to.index, row + start + place, 4);
    }
  }
}

void repack(const FileType& type, const std::byte* stored, Lane to) {
  repack_from<0>(type, reinterpret_cast<const uint8_t*>(stored), to);
}

void dequantise(Format format, Lane from, float* out) {
  with_format<Format::int8>(format, [&]<Format F>() {
    for (int segment = 0; segment < from.segments; ++segment) {
      widen_segment<F>(cells<F>(from, segment), out + size_t(segment) * packing(F).segment);
    }
  });
}

}  // namespace specrouter
