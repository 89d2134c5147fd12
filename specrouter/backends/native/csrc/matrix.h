// A weight matrix, packed for one instruction set.
#pragma once

#include <memory>
#include <vector>

#include "cpu.h"
#include "memory.h"

namespace specrouter {

class Matrix {
 public:
  // One pointer per output, each to `inputs` numbers in the floating-point `format`. The bias is
  // empty, or has a number for each output.
  Matrix(std::shared_ptr<Cpu> cpu, const std::vector<const std::byte*>& rows, int inputs,
         Format format, std::vector<float> bias);
  // A copy of a floating-point matrix in an integer format.
  Matrix(const Matrix& source, Format format);

  const Cpu* cpu() const { return cpu_.get(); }
  int inputs() const { return blocks_ * kBlock; }
  int outputs() const { return outputs_; }
  int padded_outputs() const { return panels() * layout_.panel; }
  size_t bytes() const { return panels() * panel_bytes(); }
  bool quantised() const { return format_ >= Format::int8; }

  // One output's weights, from a floating-point matrix.
  void unpack(int output, float* out) const;

  // A product has two phases: each of its `rows` rows is encoded, and then all are multiplied.
  // Rows of `out` are padded_outputs() apart. The caller holds the CPU.
  size_t encoded_bytes(int rows) const { return size_t(rows) * blocks_ * layout_.input_bytes; }
  void encode(const float* values, int row, int rows, std::byte* encoded) const;
  void multiply(const std::byte* encoded, int rows, float* out, bool accumulate) const;

  // Reads every weight once, and returns a checksum.
  uint32_t stream() const;

 private:
  Matrix(std::shared_ptr<Cpu> cpu, int outputs, int inputs, Format format);

  int panels() const { return (outputs_ + layout_.panel - 1) / layout_.panel; }
  size_t panel_bytes() const { return size_t(blocks_) * layout_.block_bytes; }
  std::byte* panel(int index) const { return memory_.data() + index * panel_bytes(); }
  int tiles(int rows) const { return (rows + layout_.tile - 1) / layout_.tile; }
  int first_row(int tile, int rows) const { return int(int64_t(tile) * rows / tiles(rows)); }

  std::shared_ptr<Cpu> cpu_;
  Format format_;
  Layout layout_;
  int outputs_, blocks_;
  Memory memory_;
  std::vector<float> bias_;
};

}  // namespace specrouter
