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
constexpr int kOutputs = 37, kInputs = 512;

void expect(bool holds, const char* what, int detail = 0) {
  if (!holds && faults++ < 20) std::printf("wrong: %s %d\n", what, detail);
}

std::vector<float> normals(size_t count) {
  std::vector<float> values(count);
  for (float& value : values) value = std::normal_distribution<float>()(generator);
  return values;
}

// Random bytes, a segment at a time, until they stand for numbers that no product can overflow.
std::shared_ptr<Matrix> random_matrix(std::shared_ptr<Cpu> cpu, const FileType& type) {
  Format format = type.format;
  bool quantised = format >= Format::int8;
  size_t unit = quantised ? type.bytes : type.bytes / kBlock;
  size_t row_bytes = type.bytes * kInputs / type.weights();
  std::vector<std::byte> bytes(kOutputs * row_bytes);
  for (size_t at = 0; at < bytes.size();) {
    for (size_t i = 0; i < unit; ++i) bytes[at + i] = std::byte(generator());
    float weights[kLongSegment] = {};
    if (quantised) {
      Matrix(cpu, {&bytes[at]}, unit, type, {}).unpack(0, weights);
    } else {
      bytes[at + unit - 1] = (bytes[at + unit - 1] & std::byte(0x87)) | std::byte(0x38);
    }
    bool finite = true;
    for (float weight : weights) finite &= std::abs(weight) < 1e30f;
    at += finite * unit;
  }
  std::vector<const std::byte*> rows;
  for (int i = 0; i < kOutputs; ++i) rows.push_back(&bytes[i * row_bytes]);
  return std::make_shared<Matrix>(cpu, rows, row_bytes, type, Storage());
}

// The inputs are whole numbers that reach 127 in every block, so that rounding leaves them alone.
void check_product(std::shared_ptr<Matrix> matrix) {
  constexpr int kRows = 35;
  Format format = matrix->format();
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

// Two chunks and a part, through pages out of order. Each query must also keep its bits alone.
void check_attention(const Kernels& kernels, KvType type, double tolerance) {
  constexpr int kDim = 80, kLength = 2 * kChunk + 41, kPages = kLength / kPageSize + 1, kCount = 7;
  constexpr int kRoom = 3 * (kDim + kPartialExtra);
  KvStore store(kPages, {KvPage{type, kDim}.bytes()});
  std::vector<int> pages;
  for (int page = 0; page < kPages; ++page) pages.push_back(kPages - 1 - page);
  auto keys = normals(kLength * kDim), values = normals(kLength * kDim);
  for (int p = 0; p < kLength; ++p) {
    std::byte* page = store.at(pages[p / kPageSize], 0);
    kernels.store(type, &keys[p * kDim], &values[p * kDim], kDim, page, p % kPageSize);
  }
  std::vector<float> numbers = normals(kCount * kDim), scratch = numbers, partials(kCount * kRoom);
  std::vector<Query> queries;
  for (int q = 0; q < kCount; ++q) {
    queries.push_back({&numbers[q * kDim], pages.data(), 0, 45 * q, kLength - 31 * q,
                       kLength + kChunk, &partials[q * kRoom]});
  }
  Attention a{
      store.at(0, 0), ptrdiff_t(store.page_bytes()), type, kDim, 0.1f, queries.data(), kCount, 0, 3,
      scratch.data()};
  kernels.attend(a);
  for (const Query& query : queries) {
    float out[kDim], alone[kDim];
    int chunks = (query.end - 1) / kChunk - query.begin / kChunk + 1;
    kernels.merge(query.partials, chunks, kDim, -INFINITY, out);
    a.queries = &query, a.count = 1;
    kernels.attend(a);
    kernels.merge(query.partials, chunks, kDim, -INFINITY, alone);
    expect(!std::memcmp(out, alone, sizeof out), "a query's bits", query.begin);
    double mixed[kDim] = {}, total = 0;
    for (int p = query.begin; p < query.end; ++p) {
      double score = 0;
      for (int d = 0; d < kDim; ++d) score += a.scale * query.numbers[d] * keys[p * kDim + d];
      total += std::exp(score);
      for (int d = 0; d < kDim; ++d) mixed[d] += std::exp(score) * values[p * kDim + d];
    }
    for (int d = 0; d < kDim; ++d) {
      expect(std::abs(out[d] - mixed[d] / total) < tolerance, "attention", query.begin);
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
  for (const FileType& type : file_types()) {
    if (!type.codebook) continue;
    std::vector<uint8_t> ranks(type.codebook->size * type.codebook->run);
    for (uint8_t& rank : ranks) rank = generator() % (packing(type.format).bits == 4 ? 8 : 3);
    type.codebook->fill(ranks);
  }
  for (const std::string& name : instruction_sets()) {
    auto cpu = std::make_shared<Cpu>(2, name);
    for (const FileType& type : file_types()) check_product(random_matrix(cpu, type));
    check_product(std::make_shared<Matrix>(*random_matrix(cpu, file_type("F16")), Format::int6));
    check_attention(cpu->kernels, KvType::int16, 2e-4);
    check_attention(cpu->kernels, KvType::int8, 1e-2);
    check_rows(cpu->kernels);
    check_recurrence(cpu->kernels);
    std::printf("%s\n", name.c_str());
  }
  return faults > 0;
}
