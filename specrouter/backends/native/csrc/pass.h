// A forward pass under way: its rows, its working memory, and the products that all parts use.
#pragma once

#include <memory>
#include <vector>

#include "kv_store.h"
#include "matrix.h"

namespace specrouter {

using Gains = std::vector<float>;  // Of an RMS norm. With none, there is no norm.
using Shared = std::shared_ptr<Matrix>;
// Matrices whose outputs lie side by side. A file may hold each in another format.
using Stack = std::vector<Shared>;

// These two are described in models/executor.py.
struct Local {
  std::vector<int> pages;
  int fork, state, base, into, until;
};

struct Span {
  std::vector<int> tokens, positions, slots, pages;
  int wanted, fork, reach;
  Local local;
  std::vector<int> text;
};

struct Stores {
  std::shared_ptr<KvStore> global, local, states;
  KvType type;
};

// The rotary embedding. It pairs dimension i with i + frequencies.size(), and leaves the rest.
struct Rope {
  std::vector<float> frequencies;  // In radians a position.
  float amplitude;
};

struct Row {
  const Span* span;
  int index;  // In the whole pass, before any rows were dropped.
  int token, position, slot;
  bool wanted, first;
};

// What a part reads, and where its result goes. Each is [row][width].
struct Flow {
  const Gains& norm;  // Of the stream, as the part reads it.
  float* out;
  bool accumulate;
  bool last_state;  // No later part keeps state, so this one drops the rows that are not wanted.
};

struct Pass {
  Cpu& cpu;
  Stores stores;
  size_t width;
  float epsilon;
  std::vector<Rope> ropes;
  size_t layer_inputs;  // The width of all layers' own inputs together.

  // These differ only for a draft head.
  size_t attended = width;  // The width of attention's result.
  int earliest = 0;         // No row attends to a position before this one.
  int lead = 0;             // A row is rotated as if it lay this much further on.
  bool sees_ahead = false;  // A row attends to the later rows of its span too.

  std::vector<Row> rows{};
  std::vector<Memory> angles{};  // For each of `ropes`: [row's index][cosines, then sines].
  Memory hidden{}, inputs{};     // The stream, and the layers' own inputs by the row's index.
  Memory normed{}, projected{}, mixed{}, spare{}, encoded{}, partials{}, per_thread{};

  int count() const { return int(rows.size()); }
  float* stream(int row) const { return hidden.data<float>() + row * width; }

  // Checks the spans, lists their rows, and works out each one's rotations.
  void begin(const std::vector<Span>& spans, bool windowed, bool recurrent);

  bool fits(const Shared& matrix, size_t outputs, size_t inputs) const;
  bool fits(const Stack& stack, size_t outputs, size_t inputs) const;
  static bool fits(const Gains& gains, size_t size) {
    return gains.empty() || gains.size() == size;
  }

  // Drops the other rows from the stream, and from one more buffer.
  void keep_wanted_rows(float* other, size_t stride);

  // The row's norm, in `out` unless there is no norm.
  const float* normalised(const float* row, const Gains& gains, float* out) const;

  // The stream under a norm, as [row][width]. It lasts until the next call.
  const float* normalised_stream(const Gains& norm);

  // Calls body(row) for each row. It is about as much work as copying `floats`.
  template <class Body>
  void for_each_row(const char* name, size_t floats, const Body& body) const {
    cpu.threads.for_each({name, count(), 2 * sizeof(float) * floats * count()},
                         [&](int row, int) { body(row); });
  }

  // Multiplies the rows of `values` by `matrix`. Any `prepare` is that of `Matrix::encode`.
  template <class... Prepare>
  void project(const Matrix& matrix, const float* values, size_t values_stride, float* out,
               size_t stride, bool accumulate, const Prepare&... prepare) {
    std::byte* all = encoded.reserve<std::byte>(matrix.encoded_bytes(count()));
    matrix.encode(values, values_stride, count(), all, prepare...);
    matrix.multiply(all, count(), out, stride, accumulate);
  }

  // Each row of `out` needs kWidestPanel of padding.
  void project_stream(const Stack& stack, const Gains& norm, float* out, size_t stride);
};

}  // namespace specrouter
