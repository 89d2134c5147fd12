// Holds the kernels to plain double arithmetic, with no Python, so that an emulator can run it.
// Prints each instruction set that it has checked, and exits with 1 after any fault.
#include <cmath>
#include <cstdio>
#include <cstring>
#include <random>

#include "kv_store.h"
#include "matrix.h"
#include "repack.h"

using namespace specrouter;

namespace {

std::mt19937 generator(0);
int faults = 0;

void expect(bool holds, const char* what, int detail = 0) {
  if (!holds && faults++ < 20) std::printf("wrong: %s %d\n", what, detail);
}

std::vector<float> normals(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

// Random bytes, a span at a time, until they stand for numbers that no product can overflow.
std::shared_ptr<Matrix> random_matrix(std::shared_ptr<Cpu> cpu, Format format, int outputs,
                                      int inputs) {
  if (format == Format::int6) {
    return std::make_shared<Matrix>(*random_matrix(cpu, Format::float16, outputs, inputs), format);
  }
  bool quantised = format >= Format::int8;
  size_t unit = quantised ? stored_bytes(format) : format == Format::float32 ? 4 : 2;
  size_t row_bytes = unit * inputs / (quantised ? packing(format).span : 1);
  std::vector<std::byte> bytes(outputs * row_bytes);
  for (size_t at = 0; at < bytes.size();) {
    for (size_t i = 0; i < unit; ++i) bytes[at + i] = std::byte(generator());
    std::byte panel[512];
    float weights[kLongSpan] = {};
    if (quantised) {
      repack(format, &bytes[at], {panel, 1, 0, 1});
      dequantise(format, {panel, 1, 0, 1}, weights);
    } else {
      bytes[at + unit - 1] = (bytes[at + unit - 1] & std::byte(0x87)) | std::byte(0x38);
    }
    bool finite = true;
    for (float weight : weights) finite &= std::isfinite(weight);
    at += finite * unit;
  }
  std::vector<const std::byte*> rows;
  for (int i = 0; i < outputs; ++i) rows.push_back(&bytes[i * row_bytes]);
  return std::make_shared<Matrix>(cpu, rows, row_bytes, format, std::vector<float>());
}

// The inputs are whole numbers that reach 127 in every block, so that rounding leaves them alone.
void check_product(std::shared_ptr<Cpu> cpu, Format format) {
  constexpr int kOutputs = 37, kInputs = 512, kRows = 35;
  auto matrix = random_matrix(cpu, format, kOutputs, kInputs);
  std::vector<float> x(kRows * kInputs), weights(kInputs);
  for (size_t i = 0; i < x.size(); ++i) x[i] = i % kBlock ? int(generator() % 255) - 127 : 127;
  std::vector<float> all = matrix->product(x);
  for (int output = 0; output < kOutputs; ++output) {
    matrix->unpack(output, weights.data());
    for (int row = 0; row < kRows; ++row) {
      double sum = 0, size = 0;
      for (int k = 0; k < kInputs; ++k) {
        sum += double(weights[k]) * x[row * kInputs + k];
        size += std::abs(double(weights[k]) * x[row * kInputs + k]);
      }
      expect(std::abs(all[row * kOutputs + output] - sum) <= 2e-6 * size, "product", int(format));
    }
  }
  x = normals(x.size());
  all = matrix->product(x);
  for (int rows = 1; rows <= 7; ++rows) {
    auto some = matrix->product({x.end() - rows * kInputs, x.end()});
    const float* same = &all[all.size() - some.size()];
    expect(!std::memcmp(some.data(), same, 4 * some.size()), "a row's bits", int(format));
  }
}

void check_attention(const Kernels& kernels) {
  constexpr int kDim = 80, kLength = 41, kPages[] = {2, 0, 1};
  KvStore store(3, {2 * kPageSize * kDim});
  auto keys = normals(kLength * kDim), values = normals(kLength * kDim);
  for (int p = 0; p < kLength; ++p) {
    uint16_t* page = store.at(kPages[p / kPageSize], 0);
    kernels.store(&keys[p * kDim], &values[p * kDim], kDim, page, p % kPageSize);
  }
  std::vector<float> queries = normals(kQueryTile * kDim), out(queries.size()), scores(4096);
  Attention a{};
  a.head = store.at(0, 0);
  a.page_stride = store.page_stride();
  a.shared = 3, a.dim = kDim, a.count = kQueryTile, a.scale = 0.1f, a.scores = scores.data();
  for (int q = 0; q < kQueryTile; ++q) {
    a.pages[q] = kPages, a.queries[q] = &queries[q * kDim], a.out[q] = &out[q * kDim];
    a.starts[q] = q, a.lengths[q] = kLength - 3 * q;
  }
  kernels.attend(a);
  for (int q = 0; q < kQueryTile; ++q) {
    double mixed[kDim] = {}, total = 0;
    for (int p = a.starts[q]; p < a.lengths[q]; ++p) {
      double score = 0;
      for (int d = 0; d < kDim; ++d) score += a.scale * a.queries[q][d] * keys[p * kDim + d];
      total += std::exp(score);
      for (int d = 0; d < kDim; ++d) mixed[d] += std::exp(score) * values[p * kDim + d];
    }
    for (int d = 0; d < kDim; ++d) {
      expect(std::abs(a.out[q][d] - mixed[d] / total) < 2e-3, "attention", q);  // KV is float16.
    }
  }
}

void check_rows(const Kernels& kernels) {
  constexpr int kSize = 96;
  std::vector<float> x = normals(kSize), y = normals(kSize), normalised(kSize), gated = x,
                     smooth = x, capped = x;
  kernels.normalise(x.data(), y.data(), kSize, 0.1f, normalised.data());
  kernels.gate(Activation::silu, x.data(), y.data(), kSize, gated.data());
  kernels.gate(Activation::gelu, x.data(), y.data(), kSize, smooth.data());
  kernels.soft_cap(capped.data(), kSize, 2);
  double squares = 0;
  for (float value : x) squares += value * value;
  for (int i = 0; i < kSize; ++i) {
    expect(std::abs(normalised[i] - x[i] * y[i] / std::sqrt(squares / kSize + 0.1)) < 1e-5, "norm");
    expect(std::abs(gated[i] - x[i] * y[i] / (1 + std::exp(-x[i]))) < 1e-5, "gate");
    double bent = std::tanh(std::sqrt(2 / M_PI) * (x[i] + 0.044715 * std::pow(x[i], 3)));
    expect(std::abs(smooth[i] - x[i] * y[i] * (1 + bent) / 2) < 1e-5, "gelu");
    expect(std::abs(capped[i] - 2 * std::tanh(x[i] / 2)) < 1e-5, "cap");
  }
}

void check_recurrence(const Kernels& kernels) {
  constexpr int kKeys = 32, kValues = 80, kRows = 5;
  auto queries = normals(kRows * kKeys), keys = normals(kRows * kKeys);
  auto values = normals(kRows * kValues), out = values, scratch = normals(kKeys * kValues);
  std::vector<DeltaRow> rows;
  for (int r = 0; r < kRows; ++r) {
    rows.push_back({&queries[r * kKeys], &keys[r * kKeys], &values[r * kValues], 0.9f, 0.03f,
                    &out[r * kValues], r != 2, nullptr});
  }
  kernels.recur({nullptr, rows.data(), kRows, kKeys, kValues, scratch.data()});
  for (int d = 0; d < kValues; ++d) {
    std::vector<double> column(kKeys);
    for (const DeltaRow& row : rows) {
      std::vector<double> next = column;
      double recalled = 0, seen = 0;
      for (int i = 0; i < kKeys; ++i) recalled += (next[i] *= row.decay) * row.key[i];
      for (int i = 0; i < kKeys; ++i) {
        seen += (next[i] += row.key[i] * row.rate * (row.value[d] - recalled)) * row.query[i];
      }
      expect(std::abs(row.out[d] - seen) < 1e-4, "recurrence", d);
      if (row.kept) column = next;
    }
  }
}

}  // namespace

int main() {
  for (const std::string& name : instruction_sets()) {
    auto cpu = std::make_shared<Cpu>(2, name);
    for (int format = 0; format <= int(kLastFormat); ++format) check_product(cpu, Format(format));
    check_attention(cpu->kernels);
    check_rows(cpu->kernels);
    check_recurrence(cpu->kernels);
    std::printf("%s\n", name.c_str());
  }
  return faults > 0;
}
