// The parts that layers are made of. `check` throws unless a part fits the pass that will run it.
#pragma once

#include <variant>

#include "../pass.h"

namespace specrouter {

struct SelfAttention {
  // The queries, each followed by its gate if `gated`; then any keys; then any values.
  Stack inputs;
  Shared output;
  int heads, kv_heads, dim;
  int made;   // 2: keys and values. 1: keys, which are the values too. 0: it reads another layer's.
  int layer;  // In the local store if it has a window, and else in the global one.
  int window;
  int rope;  // Among the pass's, or -1.
  float scale;
  bool gated;
  Gains query_norm, key_norm, value_norm;  // Of a head. The first two may cover all heads instead.
  std::vector<float> sinks;                // If any, a score for each head that takes no value.
  float growth;  // Queries are multiplied by 1 + growth × log(1 + position / period).
  int period;

  void check(const Pass& pass) const;
  void run(Pass& pass, Flow flow) const;
};

// A gated delta rule behind a short convolution.
struct DeltaNet {
  static constexpr bool kRecurrent = true;  // A pass then checks its spans' states.

  Stack inputs;  // The outputs' gates, queries, keys, values, and each head's rate and decay.
  Shared output;
  int key_heads, heads, key_dim, dim;
  int layer;                       // In the local store and among the states.
  std::vector<float> convolution;  // [tap][channel]
  std::vector<float> decays, decay_biases;
  Gains norm;
  bool tiled;  // Whether `output` takes every key head's first value head, then their second...

  void check(const Pass& pass) const;
  void run(Pass& pass, Flow flow) const;
};

// A state that decays and takes in each row's key ⊗ value, behind a short convolution.
struct Mamba2 {
  static constexpr bool kRecurrent = true;

  Shared input;  // The outputs' gates, values, keys (B), queries (C), and each head's step.
  Shared output;
  int groups, heads, key_dim, dim;
  int layer;
  std::vector<float> convolution, biases;  // [tap][channel], and for each channel or none.
  std::vector<float> decays, step_biases, skips;
  Gains norm;  // Each group's heads are normalised together.

  void check(const Pass& pass) const;
  void run(Pass& pass, Flow flow) const;
};

// A short convolution between two gates.
struct ShortConvolution {
  static constexpr bool kRecurrent = true;

  Shared input;  // The gate before the convolution, the gate after it, and the values.
  Shared output;
  int layer;
  std::vector<float> convolution, biases;

  void check(const Pass& pass) const;
  void run(Pass& pass, Flow flow) const;
};

struct Mlp {
  Stack gate_up;  // If `gated`, one more output scales the result through a sigmoid.
  Shared down;
  Activation activation;
  bool gated;

  size_t hidden() const {
    return size_t(activation == Activation::squared ? 1 : 2) * down->inputs();
  }
  bool fits(const Pass& pass, size_t width) const;
  void check(const Pass& pass) const;
  void run(Pass& pass, Flow flow) const;
};

// How a router's scores become the experts' shares.
enum class Scoring { softmax, sigmoid };

struct Experts {
  Shared router;
  Gains router_norm;  // With none, the router reads what the experts do.
  std::vector<Mlp> experts;
  std::vector<float> scales;       // For each expert.
  std::vector<float> preferences;  // Added to the experts' weights, but only to choose among them.
  Scoring scoring;
  int chosen;
  bool normalised;  // Whether the chosen ones' shares add up to one.
  // If the experts work in a latent space: the matrix that leads into it, and the one back.
  std::vector<Shared> latent;

  void check(const Pass& pass) const;
  void run(Pass& pass, Flow flow) const;
};

// Gates this layer's own input by the stream.
struct LayerInput {
  Shared gate, output;
  Activation activation;
  int layer;

  void check(const Pass& pass) const;
  void run(Pass& pass, Flow flow) const;
};

using Part =
    std::variant<SelfAttention, DeltaNet, Mamba2, ShortConvolution, Mlp, Experts, LayerInput>;

}  // namespace specrouter
