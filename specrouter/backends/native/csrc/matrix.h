// A weight matrix, packed for one instruction set.
#pragma once

#include <algorithm>
#include <memory>
#include <vector>

#include "arena.h"
#include "cpu.h"
#include "repack.h"

namespace specrouter {

constexpr size_t kEncodingCost = 8;  // Of one input, as a loop's bytes.

// What a matrix has beside its weights, and how it keeps them.
struct Storage {
  std::vector<float> bias{}, scales{};  // Each is empty, or has a number for each output.
  // Whether the file's own blocks are kept, and packed each time that they are read. That saves
  // memory, takes several times as long, and gives the same bits.
  bool compact = false;
  Arena* arena = nullptr;  // With none, its memory is freed as soon as it goes.
};

class Matrix {
 public:
  // One pointer per output, each to `row_bytes` of a file.
  Matrix(std::shared_ptr<Cpu> cpu, const std::vector<const std::byte*>& rows, size_t row_bytes,
         const FileType& type, Storage storage);
  // A copy that is rounded to int8, int6 or int4.
  Matrix(const Matrix& source, Format format, Arena* arena = nullptr);

  const Cpu* cpu() const { return cpu_.get(); }
  Format format() const { return format_; }
  int inputs() const { return segments_ * layout_.segment; }
  int outputs() const { return outputs_; }
  int padded_outputs() const { return panels() * layout_.panel; }
  size_t bytes() const { return panels() * panel_bytes_; }
  bool quantised() const { return format_ >= Format::int8; }

  // One output's weights, exactly.
  void unpack(int output, float* out) const;

  // A product has two phases: its `rows` rows are encoded, and then all are multiplied. Each row of
  // `out` gets padded_outputs(). The caller holds the CPU.
  size_t encoded_bytes(int rows) const { return size_t(rows) * segments_ * layout_.input_bytes; }
  // prepare(row, first, count) may change those inputs just before they are encoded.
  template <class Prepare>
  void encode(const float* values, size_t stride, int rows, std::byte* encoded,
              const Prepare& prepare) const {
    // Tasks divide the inputs, not a tile's rows, whose encoded segments share cache lines.
    int size = piece_size(rows), pieces = (inputs() + size - 1) / size;
    Loop loop{"encode", tiles(rows) * pieces, kEncodingCost * rows * inputs()};
    cpu_->threads.for_each(loop, [&](int task, int) {
      int tile = task / pieces, first = task % pieces * size;
      int count = std::min(size, inputs() - first);
      for (int row = first_row(tile, rows); row < first_row(tile + 1, rows); ++row) {
        prepare(row, first, count);
        encode_row(values + row * stride, row, rows, encoded, first, count);
      }
    });
  }
  void encode(const float* values, size_t stride, int rows, std::byte* encoded) const {
    encode(values, stride, rows, encoded, [](int, int, int) {});
  }
  void multiply(const std::byte* encoded, int rows, float* out, size_t stride,
                bool accumulate) const;

  // One thread's piece of `encode`: a row's inputs [first, first + count).
  void encode_row(const float* values, int row, int rows, std::byte* encoded, int first,
                  int count) const;
  // Takes a row that was encoded alone.
  void copy_row(const std::byte* alone, int row, int rows, std::byte* encoded) const;
  size_t cost(int rows) const { return bytes() * (2 + rows) / 3; }  // As a loop's bytes.
  // One thread's piece of `multiply`.
  int panel_outputs() const { return layout_.panel; }
  int panels() const { return (outputs_ + layout_.panel - 1) / layout_.panel; }
  void multiply_panel(int index, const std::byte* encoded, int rows, float* out, size_t stride,
                      bool accumulate) const;

  // Both phases, for [row][input]. Returns [row][output].
  std::vector<float> product(const std::vector<float>& values) const;

  // Reads every weight once, and returns a checksum.
  uint32_t stream() const;

 private:
  Matrix(std::shared_ptr<Cpu> cpu, int outputs, int inputs, Format format);

  size_t packed_bytes() const { return size_t(segments_) * layout_.segment_bytes; }  // Of a panel.
  std::byte* panel(int index) const { return memory_.get() + index * panel_bytes_; }
  // `stored` is as `store_blocks` leaves it.
  void pack_panel(const FileType& type, const std::byte* stored, std::byte* out) const;
  std::byte* packed(int index) const;  // A compact panel's lasts until this thread asks again.
  void unpack_unscaled(int output, float* out) const;
  // Where a row's first segment is encoded, and how far apart its segments lie.
  std::pair<size_t, size_t> encoded_place(int row, int rows) const;
  int piece_size(int rows) const;
  int tiles(int rows) const {
    // Two tiles that are both full spill registers, and are slower than one large tile.
    int tile = rows && rows <= 2 * layout_.small_tile - 2 ? layout_.small_tile : layout_.tile;
    return (rows + tile - 1) / tile;
  }
  int first_row(int tile, int rows) const { return int(int64_t(tile) * rows / tiles(rows)); }

  std::shared_ptr<Cpu> cpu_;
  Format format_;
  Layout layout_;
  int outputs_, segments_;
  size_t panel_bytes_;                 // As it is kept.
  const FileType* compact_ = nullptr;  // Unless this is null, a panel has blocks of this type.
  std::shared_ptr<std::byte> memory_;
  std::vector<float> bias_, scales_;
};

}  // namespace specrouter
