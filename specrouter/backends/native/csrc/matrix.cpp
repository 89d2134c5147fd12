#include "matrix.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "half.h"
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

int inputs_in(size_t row_bytes, const FileType& type) {
  require(row_bytes % type.bytes == 0 && row_bytes < 1u << 26, "a matrix has an impossible width");
  return int(row_bytes / type.bytes) * packing(type.format).segment;
}

}  // namespace

Matrix::Matrix(std::shared_ptr<Cpu> cpu, int outputs, int inputs, Format format)
    : cpu_(std::move(cpu)),
      format_(format),
      layout_(cpu_->kernels.layout(format)),
      outputs_(outputs),
      segments_(inputs / layout_.segment) {
  require(outputs > 0 && inputs > 0 && inputs % kBlock == 0,
          "a matrix needs outputs, and a multiple of 32 inputs");
  memory_ = Memory(bytes());
}

Matrix::Matrix(std::shared_ptr<Cpu> cpu, const std::vector<const std::byte*>& rows,
               size_t row_bytes, const FileType& type, std::vector<float> bias)
    : Matrix(std::move(cpu), int(rows.size()), inputs_in(row_bytes, type), type.format) {
  require(bias.empty() || bias.size() == rows.size(), "a bias needs a number for each output");
  bias_ = std::move(bias);
  auto* pack = format_ == Format::float16 ? interleave<uint16_t> : interleave<uint32_t>;
  CpuLock lock(*cpu_);
  cpu_->threads.for_each(panels(), [&](int p, int) {
    int width = layout_.panel, first = p * width;
    int count = std::min(width, outputs_ - first);
    if (!quantised()) return pack(&rows[first], count, width, row_bytes, panel(p));
    for (int i = 0; i < count; ++i) repack(type, rows[first + i], {panel(p), width, i, segments_});
  });
}

Matrix::Matrix(const Matrix& source, Format format)
    : Matrix(source.cpu_, source.outputs_, source.inputs(), format) {
  require(format >= Format::int8 && format <= Format::int4, "weights round to int8, int6 or int4");
  bias_ = source.bias_;
  size_t width = layout_.panel, size = width * inputs();
  Memory scratch;
  float* all = scratch.reserve<float>(source.quantised() ? 2 * size * cpu_->threads.count() : 0);
  CpuLock lock(*cpu_);
  cpu_->threads.for_each(panels(), [&](int p, int thread) {
    if (!source.quantised()) {
      return cpu_->kernels.quantise(source.format_, source.panel(p), format, panel(p), segments_);
    }
    float* weights = all + 2 * size * thread;
    const std::byte* rows[kWidestPanel];
    for (size_t i = 0; i < width; ++i) {
      source.unpack(int(p * width + i), weights + i * inputs());
      rows[i] = reinterpret_cast<std::byte*>(weights + i * inputs());
    }
    auto* widened = reinterpret_cast<std::byte*>(weights + size);
    interleave<uint32_t>(rows, int(width), int(width), inputs() * sizeof(float), widened);
    cpu_->kernels.quantise(Format::float32, widened, format, panel(p), segments_);
  });
}

void Matrix::unpack(int output, float* out) const {
  size_t width = layout_.panel, lane = output % width;
  std::byte* weights = panel(output / layout_.panel);
  if (quantised()) return dequantise(format_, {weights, layout_.panel, int(lane), segments_}, out);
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
  cpu_->kernels.encode(format_, values, segments_, out, height * layout_.input_bytes);
}

void Matrix::multiply(const std::byte* encoded, int rows, float* out, size_t stride,
                      bool accumulate) const {
  cpu_->threads.for_each(
      panels(), [&](int p, int) { multiply_panel(p, encoded, rows, out, stride, accumulate); });
}

void Matrix::multiply_panel(int p, const std::byte* encoded, int rows, float* out, size_t stride,
                            bool accumulate) const {
  int count = tiles(rows);
  for (int tile = 0; tile < count; ++tile) {
    int first = first_row(tile, rows);
    // One tile is bound by memory and fetches just ahead of itself. Several share out the
    // fetching of the next panel, so that memory stays busy while they compute.
    size_t ahead = count == 1 ? kPrefetchBytes : panel_bytes() + panel_bytes() * tile / count;
    cpu_->kernels.multiply(format_, {.weights = panel(p),
                                     .inputs = encoded + encoded_bytes(first),
                                     .rows = first_row(tile + 1, rows) - first,
                                     .segments = segments_,
                                     .out = out + first * stride + p * layout_.panel,
                                     .out_stride = stride,
                                     .accumulate = accumulate,
                                     .prefetch = panel(p) + ahead,
                                     .prefetch_step = size_t(layout_.segment_bytes / count)});
  }
  int begin = p * layout_.panel, end = std::min(begin + layout_.panel, int(bias_.size()));
  for (int row = 0; row < rows && begin < end; ++row) {
    for (int i = begin; i < end; ++i) out[row * stride + i] += bias_[i];
  }
}

std::vector<float> Matrix::product(const std::vector<float>& values) const {
  require(!values.empty() && values.size() % inputs() == 0, "a product needs whole rows");
  int rows = int(values.size() / inputs());
  Memory encoded(encoded_bytes(rows));
  std::vector<float> out(size_t(rows) * padded_outputs()), kept;
  CpuLock lock(*cpu_);
  for (int row = 0; row < rows; ++row)
    encode(&values[size_t(row) * inputs()], row, rows, encoded.data());
  multiply(encoded.data(), rows, out.data(), padded_outputs(), false);
  for (auto row = out.begin(); row != out.end(); row += padded_outputs()) {
    kept.insert(kept.end(), row, row + outputs_);
  }
  return kept;
}

uint32_t Matrix::stream() const {
  std::atomic<uint32_t> checksum = 0;
  CpuLock lock(*cpu_);
  cpu_->threads.for_each(
      panels(), [&](int p, int) { checksum += cpu_->kernels.read(panel(p), panel_bytes()); });
  return checksum;
}

}  // namespace specrouter
