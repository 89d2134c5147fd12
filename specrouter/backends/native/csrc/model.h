// The forward pass of a Llama-shaped model over a ragged batch.
#pragma once

#include <memory>
#include <vector>

#include "kv_store.h"
#include "matrix.h"

namespace specrouter {

// Matrices whose outputs lie side by side. A file may hold each in another format.
using Stack = std::vector<std::shared_ptr<Matrix>>;

struct Layer {
  std::vector<float> attention_norm, mlp_norm;
  Stack qkv, gate_up;
  std::shared_ptr<Matrix> output, down;
  std::vector<float> query_norm, key_norm;  // Over each head. Both are empty, or neither.
  int window;                               // The positions that a row sees, or 0 for all.
};

struct Weights {
  std::shared_ptr<Matrix> embedding, head;
  std::vector<Layer> layers;
  std::vector<float> final_norm;
  std::vector<float> frequencies;  // Of the rotary embedding, in radians per position.
  float amplitude;                 // Of its sines and cosines.
  float epsilon;
};

// The rows of one sequence. Row i writes its keys and values to slots[i] and attends to positions
// [0, positions[i]] of `pages`. Logits come back for the last `wanted` rows. If `fork` is a page,
// the first row's page starts as a copy of it, with what earlier spans of the batch wrote there.
// Unless `reach` is 0, a row need see only the first page and the last `reach` positions.
struct Span {
  std::vector<int> tokens, positions, slots, pages;
  int wanted, fork, reach;
};

class Model {
 public:
  // Models may share matrices, and a store that has at least as many layers as they have.
  Model(std::shared_ptr<Cpu> cpu, Weights weights, std::shared_ptr<KvStore> store);

  int logits_stride() const { return weights_.head->padded_outputs(); }

  // Returns [the spans' wanted rows][logits_stride()].
  std::unique_ptr<float[]> forward(const std::vector<Span>& spans);

 private:
  struct Row {
    const Span* span;
    int token, position, slot;
    bool wanted;
    int fork;
  };

  void check(const Span& span) const;
  void begin(const std::vector<Span>& spans);
  void rotate_and_store(int layer);
  void keep_wanted_rows();
  void attend(int layer);
  template <class Source>
  void project(const Matrix& matrix, float* out, size_t stride, bool accumulate,
               const Source& source);
  void project_normalised(const Stack& stack, const std::vector<float>& gain, float* out,
                          size_t stride);

  size_t width() const { return weights_.embedding->inputs(); }
  size_t query_width() const { return size_t(heads_) * store_->dim; }
  size_t qkv_width() const { return query_width() + size_t(2) * store_->heads * store_->dim; }
  size_t qkv_stride() const { return qkv_width() + kWidestPanel; }

  std::shared_ptr<Cpu> cpu_;
  Weights weights_;
  std::shared_ptr<KvStore> store_;
  int heads_;

  // The pass under way.
  std::vector<Row> rows_;
  Memory hidden_, qkv_, mixed_, gate_up_, angles_, encoded_, per_thread_;
};

}  // namespace specrouter
