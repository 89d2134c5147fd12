// A weight matrix, packed for one instruction set.
#pragma once

#include <memory>
#include <vector>

#include "cpu.h"
#include "memory.h"
#include "repack.h"

namespace specrouter {

class Matrix {
 public:
  // One pointer per output, each to `row_bytes` of a file. The bias is empty, or has
  // a number for each output.
  Matrix(std::shared_ptr<Cpu> cpu, const std::vector<const std::byte*>& rows, size_t row_bytes,
         const FileType& type, std::vector<float> bias);
  // A copy that is rounded to int8, int6 or int4.
  Matrix(const Matrix& source, Format format);

  const Cpu* cpu() const { return cpu_.get(); }
  Format format() const { return format_; }
  int inputs() const { return segments_ * layout_.segment; }
  int outputs() const { return outputs_; }
  int padded_outputs() const { return panels() * layout_.panel; }
  size_t bytes() const { return panels() * panel_bytes(); }
  bool quantised() const { return format_ >= Format::int8; }

  // One output's weights, exactly.
  void unpack(int output, float* out) const;

  // A product has two phases: each of its `rows` rows is encoded, and then all are multiplied.
  // Each row of `out` gets padded_outputs(). The caller holds the CPU.
  size_t encoded_bytes(int rows) const { return size_t(rows) * segments_ * layout_.input_bytes; }
  void encode(const float* values, int row, int rows, std::byte* encoded) const;
  void multiply(const std::byte* encoded, int rows, float* out, size_t stride,
                bool accumulate) const;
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

  size_t panel_bytes() const { return size_t(segments_) * layout_.segment_bytes; }
  std::byte* panel(int index) const { return memory_.data() + index * panel_bytes(); }
  int tiles(int rows) const { return (rows + layout_.tile - 1) / layout_.tile; }
  int first_row(int tile, int rows) const { return int(int64_t(tile) * rows / tiles(rows)); }

  std::shared_ptr<Cpu> cpu_;
  Format format_;
  Layout layout_;
  int outputs_, segments_;
  Memory memory_;
  std::vector<float> bias_;
};

}  // namespace specrouter
