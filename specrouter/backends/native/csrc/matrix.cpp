#include "matrix.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "require.h"

namespace specrouter {
namespace {

// Interleaves up to `width` rows unit by unit, a cache line of each at a time.
template <class Unit>
void interleave(const std::byte* const* rows, int count, int width, size_t bytes, std::byte* out) {
  constexpr size_t kRun = 64 / sizeof(Unit);
  for (size_t first = 0; first < bytes / sizeof(Unit); first += kRun) {
    for (int r = 0; r < count; ++r) {
      for (size_t i = first; i < first + kRun; ++i) {
        std::memcpy(out + (i * width + r) * sizeof(Unit), rows[r] + i * sizeof(Unit), sizeof(Unit));
      }
    }
  }
}

float from_half(uint32_t bits) {
  return std::bit_cast<float>((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

}  // namespace

Matrix::Matrix(std::shared_ptr<Cpu> cpu, int outputs, int inputs, Format format)
    : cpu_(std::move(cpu)),
      format_(format),
      layout_(cpu_->kernels.layout(format)),
      outputs_(outputs),
      blocks_(inputs / kBlock) {
  require(outputs > 0 && inputs > 0 && inputs % kBlock == 0,
          "a matrix needs outputs, and a multiple of 32 inputs");
  memory_ = Memory(bytes());
}

Matrix::Matrix(std::shared_ptr<Cpu> cpu, const std::vector<const std::byte*>& rows, int inputs,
               Format format, std::vector<float> bias)
    : Matrix(std::move(cpu), int(rows.size()), inputs, format) {
  require(bias.empty() || bias.size() == rows.size(), "a bias needs a number for each output");
  bias_ = std::move(bias);
  require(!quantised(), "a matrix is packed from floating-point weights");
  auto* pack = format == Format::float16 ? interleave<uint16_t> : interleave<uint32_t>;
  std::lock_guard lock(cpu_->busy);
  cpu_->threads.for_each(panels(), [&](int p, int) {
    int width = layout_.panel, first = p * width;
    pack(&rows[first], std::min(width, outputs_ - first), width, panel_bytes() / width, panel(p));
  });
}

Matrix::Matrix(const Matrix& source, Format format)
    : Matrix(source.cpu_, source.outputs_, source.inputs(), format) {
  require(quantised() && !source.quantised(), "quantising goes from floating point to integers");
  bias_ = source.bias_;
  std::lock_guard lock(cpu_->busy);
  cpu_->threads.for_each(panels(), [&](int p, int) {
    cpu_->kernels.quantise(source.format_, source.panel(p), format, panel(p), blocks_);
  });
}

void Matrix::unpack(int output, float* out) const {
  size_t width = layout_.panel, lane = output % width;
  const std::byte* weights = panel(output / layout_.panel);
  auto* halves = reinterpret_cast<const uint16_t*>(weights);
  for (int k = 0; k < inputs(); ++k) {
    if (format_ == Format::float32) {
      out[k] = reinterpret_cast<const float*>(weights)[k * width + lane];
    } else if (format_ == Format::float16) {
      out[k] = from_half(halves[k * width + lane]);
    } else {
      out[k] = std::bit_cast<float>(uint32_t(halves[(k / 2 * width + lane) * 2 + k % 2]) << 16);
    }
  }
}

void Matrix::encode(const float* values, int row, int rows, std::byte* encoded) const {
  int tile = int((int64_t(row + 1) * tiles(rows) - 1) / rows);
  int first = first_row(tile, rows), height = first_row(tile + 1, rows) - first;
  std::byte* out = encoded + encoded_bytes(first) + (row - first) * layout_.input_bytes;
  cpu_->kernels.encode(format_, values, blocks_, out, height * layout_.input_bytes);
}

void Matrix::multiply(const std::byte* encoded, int rows, float* out, bool accumulate) const {
  int count = tiles(rows);
  size_t stride = padded_outputs();
  cpu_->threads.for_each(panels(), [&](int p, int) {
    for (int tile = 0; tile < count; ++tile) {
      int first = first_row(tile, rows);
      // One tile is bound by memory and fetches just ahead of itself. Several share out the
      // fetching of the next panel, so that memory stays busy while they compute.
      size_t ahead = count == 1 ? kPrefetchBytes : panel_bytes() + panel_bytes() * tile / count;
      cpu_->kernels.multiply(format_, {.weights = panel(p),
                                       .inputs = encoded + encoded_bytes(first),
                                       .rows = first_row(tile + 1, rows) - first,
                                       .blocks = blocks_,
                                       .out = out + first * stride + p * layout_.panel,
                                       .out_stride = stride,
                                       .accumulate = accumulate,
                                       .prefetch = panel(p) + ahead,
                                       .prefetch_step = size_t(layout_.block_bytes / count)});
    }
    int begin = p * layout_.panel, end = std::min(begin + layout_.panel, int(bias_.size()));
    for (int row = 0; row < rows && begin < end; ++row) {
      for (int i = begin; i < end; ++i) out[row * stride + i] += bias_[i];
    }
  });
}

uint32_t Matrix::stream() const {
  std::atomic<uint32_t> checksum = 0;
  std::lock_guard lock(cpu_->busy);
  cpu_->threads.for_each(
      panels(), [&](int p, int) { checksum += cpu_->kernels.read(panel(p), panel_bytes()); });
  return checksum;
}

}  // namespace specrouter
