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

std::shared_ptr<std::byte> allocate(Arena* arena, size_t bytes) {
  return arena ? arena->take(bytes) : Arena().take(bytes);
}

int inputs_in(size_t row_bytes, const FileType& type) {
  require(row_bytes % type.bytes == 0 && row_bytes < 1u << 26, "a matrix has an impossible width");
  require(!type.codebook || type.codebook->filled, "a type's codebook has not been filled");
  return int(row_bytes / type.bytes) * type.weights();
}

}  // namespace

Matrix::Matrix(std::shared_ptr<Cpu> cpu, int outputs, int inputs, Format format)
    : cpu_(std::move(cpu)),
      format_(format),
      layout_(cpu_->kernels.layout(format)),
      outputs_(outputs),
      segments_(inputs / layout_.segment),
      panel_bytes_(packed_bytes()) {
  require(outputs > 0 && inputs > 0 && inputs % kBlock == 0,
          "a matrix needs outputs, and a multiple of 32 inputs");
}

Matrix::Matrix(std::shared_ptr<Cpu> cpu, const std::vector<const std::byte*>& rows,
               size_t row_bytes, const FileType& type, Storage storage)
    : Matrix(std::move(cpu), int(rows.size()), inputs_in(row_bytes, type), type.format) {
  for (const auto* numbers : {&storage.bias, &storage.scales}) {
    require(numbers->empty() || numbers->size() == rows.size(),
            "a bias, or a list of scales, needs a number for each output");
  }
  bias_ = std::move(storage.bias);
  scales_ = std::move(storage.scales);
  if (!scales_.empty()) scales_.resize(padded_outputs());
  size_t stored_bytes = layout_.panel * row_bytes;
  if (storage.compact && quantised()) {
    compact_ = &type;
    panel_bytes_ = stored_bytes;
  }
  memory_ = allocate(storage.arena, bytes());
  auto* pack = format_ == Format::float16 ? interleave<uint16_t> : interleave<uint32_t>;
  load_each(*cpu_, {"pack", panels(), bytes()}, [&](int p, int) {
    int width = layout_.panel, first = p * width;
    int count = std::min(width, outputs_ - first);
    if (!quantised()) return pack(&rows[first], count, width, row_bytes, panel(p));
    std::vector<std::byte> scratch(compact_ ? 0 : stored_bytes);
    std::byte* stored = compact_ ? panel(p) : scratch.data();
    for (int i = 0; i < count; ++i)
      store_blocks(type, rows[first + i], {stored, width, i, segments_});
    if (!compact_) pack_panel(type, stored, panel(p));
  });
}

Matrix::Matrix(const Matrix& source, Format format, Arena* arena)
    : Matrix(source.cpu_, source.outputs_, source.inputs(), format) {
  require(format >= Format::int8 && format <= Format::int4, "weights round to int8, int6 or int4");
  bias_ = source.bias_;
  scales_ = source.scales_;
  memory_ = allocate(arena, bytes());
  size_t width = layout_.panel, size = width * inputs();
  Memory scratch;
  float* all = scratch.reserve<float>(source.quantised() ? 2 * size * cpu_->threads.count() : 0);
  load_each(*cpu_, {"quantise", panels(), source.bytes()}, [&](int p, int thread) {
    if (!source.quantised()) {
      return cpu_->kernels.quantise(source.format_, source.panel(p), format, panel(p), segments_);
    }
    float* weights = all + 2 * size * thread;
    std::byte* packed = source.packed(p);
    const std::byte* rows[kWidestPanel];
    for (size_t i = 0; i < width; ++i) {
      dequantise(source.format_, {packed, int(width), int(i), source.segments_},
                 weights + i * inputs());
      rows[i] = reinterpret_cast<std::byte*>(weights + i * inputs());
    }
    auto* widened = reinterpret_cast<std::byte*>(weights + size);
    interleave<uint32_t>(rows, int(width), int(width), inputs() * sizeof(float), widened);
    cpu_->kernels.quantise(Format::float32, widened, format, panel(p), segments_);
  });
}

void Matrix::pack_panel(const FileType& type, const std::byte* stored, std::byte* out) const {
  if (const Codebook* book = type.codebook) {
    return cpu_->kernels.expand({book->type, book->entries, stored, type.bytes, segments_, out});
  }
  size_t row_bytes = size_t(segments_) / type.segments * type.bytes;
  for (int i = 0; i < layout_.panel; ++i) {
    repack(type, stored + i * row_bytes, {out, layout_.panel, i, segments_});
  }
}

std::byte* Matrix::packed(int index) const {
  if (!compact_) return panel(index);
  thread_local Memory scratch;
  pack_panel(*compact_, panel(index), scratch.reserve<std::byte>(packed_bytes()));
  return scratch.data();
}

void Matrix::unpack(int output, float* out) const {
  unpack_unscaled(output, out);
  for (int k = 0; k < inputs() && !scales_.empty(); ++k) out[k] *= scales_[output];
}

void Matrix::unpack_unscaled(int output, float* out) const {
  size_t width = layout_.panel, lane = output % width;
  std::byte* weights = packed(output / layout_.panel);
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

std::pair<size_t, size_t> Matrix::encoded_place(int row, int rows) const {
  int tile = int((int64_t(row + 1) * tiles(rows) - 1) / rows);
  int first = first_row(tile, rows), height = first_row(tile + 1, rows) - first;
  return {encoded_bytes(first) + (row - first) * layout_.input_bytes, height * layout_.input_bytes};
}

// Whole segments of any format, and few enough to give each thread two tasks.
int Matrix::piece_size(int rows) const {
  int64_t even = int64_t(inputs()) * tiles(rows) / (2 * cpu_->threads.count() * kLongSegment);
  return kLongSegment * int(std::clamp<int64_t>(even, 1, inputs()));
}

void Matrix::encode_row(const float* values, int row, int rows, std::byte* encoded, int first,
                        int count) const {
  auto [start, step] = encoded_place(row, rows);
  cpu_->kernels.encode(format_, values + first, count / layout_.segment,
                       encoded + start + first / layout_.segment * step, step);
}

void Matrix::copy_row(const std::byte* alone, int row, int rows, std::byte* encoded) const {
  auto [start, step] = encoded_place(row, rows);
  for (int s = 0; s < segments_; ++s) {
    std::copy_n(alone + s * layout_.input_bytes, layout_.input_bytes, encoded + start + s * step);
  }
}

void Matrix::multiply(const std::byte* encoded, int rows, float* out, size_t stride,
                      bool accumulate) const {
  cpu_->threads.for_each({"multiply", panels(), cost(rows)}, [&](int p, int) {
    multiply_panel(p, encoded, rows, out, stride, accumulate);
  });
}

void Matrix::multiply_panel(int p, const std::byte* encoded, int rows, float* out, size_t stride,
                            bool accumulate) const {
  int count = tiles(rows);
  const std::byte* weights = packed(p);
  const float* scales = scales_.empty() ? nullptr : &scales_[p * layout_.panel];
  for (int tile = 0; tile < count; ++tile) {
    int first = first_row(tile, rows);
    // One tile is bound by memory and fetches just ahead of itself. Several share out the
    // fetching of the next panel, so that memory stays busy while they compute.
    size_t ahead =
        count == 1 && !compact_ ? kPrefetchBytes : panel_bytes_ + panel_bytes_ * tile / count;
    cpu_->kernels.multiply(format_, {.weights = weights,
                                     .inputs = encoded + encoded_bytes(first),
                                     .rows = first_row(tile + 1, rows) - first,
                                     .segments = segments_,
                                     .scales = scales,
                                     .out = out + first * stride + p * layout_.panel,
                                     .out_stride = stride,
                                     .accumulate = accumulate,
                                     .prefetch = panel(p) + ahead,
                                     .prefetch_step = panel_bytes_ / (segments_ * count)});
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
  encode(values.data(), inputs(), rows, encoded.data());
  multiply(encoded.data(), rows, out.data(), padded_outputs(), false);
  for (auto row = out.begin(); row != out.end(); row += padded_outputs()) {
    kept.insert(kept.end(), row, row + outputs_);
  }
  return kept;
}

uint32_t Matrix::stream() const {
  std::atomic<uint32_t> checksum = 0;
  CpuLock lock(*cpu_);
  cpu_->threads.for_each({"read", panels(), bytes()}, [&](int p, int) {
    checksum += cpu_->kernels.read(panel(p), panel_bytes_);
  });
  return checksum;
}

}  // namespace specrouter
