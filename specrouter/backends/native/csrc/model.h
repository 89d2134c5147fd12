// The forward pass of a model over a ragged batch.
#pragma once

#include <optional>

#include "parts/parts.h"

namespace specrouter {

struct ResidualBranch {
  Gains before;
  Part part;
  Gains after;
};

// stream ← carry × (stream + scale × norm(the sum of the branches))
struct ResidualBlock {
  std::vector<ResidualBranch> branches;
  Gains after;
  float scale, carry;
};

// An input for each layer: scale × a row of `table`, plus a norm of the embedding's projection.
struct LayerInputs {
  Shared table, projection;
  Gains norm;
  float scale, projection_scale;
};

struct Weights {
  Shared embedding;
  float embedding_scale;
  std::optional<LayerInputs> layer_inputs;
  std::vector<ResidualBlock> blocks;
  Gains final_norm;
  Shared lm_head;
  float logit_cap;  // Or 0.
};

// The stream as it enters a block, or as it leaves the last one, under any norm.
struct Tap {
  size_t block;
  Gains norm;
};

struct Taps {
  std::vector<Tap> each;
  bool
      whole;  // Otherwise rows that are not wanted may have been dropped, and are left as they are.
  float* out;  // [row][tap][width]
};

class Model {
 public:
  // Models may share matrices and stores.
  Model(std::shared_ptr<Cpu> cpu, Stores stores, Weights weights, std::vector<Rope> ropes,
        float epsilon);

  size_t width() const { return pass_.width; }
  int logits_stride() const { return weights_.lm_head->padded_outputs(); }

  // Returns [the spans' wanted rows][logits_stride()]. A span with a text may get `never` for
  // tokens that are neither in it nor below `frequent`.
  std::unique_ptr<float[]> forward(const std::vector<Span>& spans, int frequent, float never,
                                   const Taps& taps);

 private:
  void embed();
  void copy_out(const Taps& taps, size_t block) const;
  void make_layer_inputs(const LayerInputs& inputs);
  void run(const ResidualBlock& block, bool drops);

  std::shared_ptr<Cpu> cpu_;
  Weights weights_;
  Pass pass_;
  const ResidualBlock* last_state_ = nullptr;
  bool windowed_ = false, recurrent_ = false;
  Memory results_;
};

}  // namespace specrouter
