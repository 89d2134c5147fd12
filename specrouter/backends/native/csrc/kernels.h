// The arithmetic of a forward pass, as a table of functions built once per instruction set.
//
// Every kernel gives a row the same bits whatever rows accompany it: outputs lie in the vector
// lanes, and each output is summed along its inputs in one fixed order.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kv_page.h"
#include "packing.h"

namespace specrouter {

constexpr int kWidestPanel = 32;      // Of any instruction set.
constexpr int kChunk = 256;           // Positions that attention takes at a time.
constexpr int kMostQueries = 48;      // In one call of `attend`.
constexpr int kPartialExtra = 16;     // Floats after a partial result: its top score, its weight.
constexpr int kPrefetchBytes = 8192;  // How far ahead of a stream of weights to ask for memory.

// Weights are stored as [panel][segment of inputs][word of inputs][output in the panel], so that a
// product reads them as one stream.
struct Layout {
  int panel;           // Outputs in a panel.
  int segment;         // Inputs in a segment.
  int segment_bytes;   // Weights of one panel for one segment.
  int input_bytes;     // One row's segment of inputs, once encoded.
  int tile;            // The most rows that share one read of the weights.
  int small_tile = 0;  // If not 0, a few more rows than this are faster in two such tiles.
};

// A tile of encoded rows, stored as [segment][row], times one panel.
struct Product {
  const std::byte* weights;
  const std::byte* inputs;
  int rows, segments;
  const float* scales;  // Of the panel's outputs, or null.
  float* out;
  size_t out_stride;
  bool accumulate;
  const std::byte* prefetch;  // Advances by `prefetch_step` bytes per segment.
  size_t prefetch_step;
};

// Packs a panel of a codebook type, as kernels/codebook_blocks.h describes.
struct Expansion {
  CodebookType type;
  const uint32_t* codebook;
  const std::byte* blocks;
  int block_bytes, segments;
  std::byte* out;
};

// One head of one row, which attends to positions [begin, end).
struct Query {
  const float* numbers;
  const int* pages;
  int skipped;  // Pages after the first that are passed over. Positions are counted without them.
  int begin, end;
  int shared;       // Up to this position, its pages are those of the query before it.
  float* partials;  // [each chunk of its range][dim + kPartialExtra]
};

// Queries of the same KV head, against chunks [first_chunk, end_chunk).
struct Attention {
  const std::byte* head;  // The head's place in page 0.
  ptrdiff_t page_stride;
  KvType type;
  int dim;
  float scale;
  const Query* queries;
  int count, first_chunk, end_chunk;
  float* scratch;  // count × dim
};

// One row of a gated delta rule, for one head. With S the state:
//   change = rate × (value − decay × Sᵀkey),  S ← decay × S + key ⊗ change,  out = Sᵀquery.
struct DeltaRow {
  const float *query, *key, *value;
  float decay, rate;
  float* out;    // Or null.
  bool kept;     // Whether later rows start from its state, or from the one before it.
  float* saved;  // Unless this is null, its state is written here.
};

// A state's layout is the kernel's own.
struct Recurrence {
  const float* state;  // Null stands for zeros.
  const DeltaRow* rows;
  int count, key_dim, value_dim;
  float* scratch;  // As large as a state.
};

// A convolution along positions, for channels [first, first + size).
struct Convolution {
  const uint16_t* const* inputs;  // A row of float16 for each tap, the oldest first.
  const float* weights;           // [tap][channel]
  int taps, channels;
  const float* biases;  // Or null.
  bool silu;            // Whether that follows.
};

// out = scale × start + the sum of factors[i] × row i. `out` may be `start`.
struct Combination {
  const float* start;  // Null stands for zeros.
  float scale;
  const float* factors;
  const float* rows;  // [count][size]
  int count, size;
};

// `clamped` is gpt-oss's. `squared` is a squared ReLU, and an MLP that has it has no gate.
enum class Activation { silu, gelu, sigmoid, clamped, squared };

struct Kernels {
  const char* name;
  Layout (*layout)(Format);
  void (*quantise)(Format from, const std::byte* panel, Format to, std::byte* out, int blocks);
  void (*expand)(const Expansion&);
  void (*encode)(Format, const float* row, int segments, std::byte* out, size_t segment_stride);
  void (*multiply)(Format, const Product&);
  void (*attend)(const Attention&);
  void (*merge)(const float* partials, int count, int dim, float sink, float* out);
  void (*store)(KvType, const float* key, const float* value, int dim, std::byte* head,
                int position);
  void (*hadamard)(float* head, int dim);
  void (*normalise)(const float* row, const float* gain, int size, float epsilon, float* out);
  void (*rotate)(float* head, const float* cosines, const float* sines, int dim);
  void (*gate)(Activation, const float* gate, const float* up, int size, float* out);
  void (*soft_cap)(float* row, int size, float cap);
  void (*halve)(const float* row, int size, uint16_t* out);
  void (*convolve)(const Convolution&, int first, int size, float* out);
  void (*recur)(const Recurrence&);
  void (*combine)(const Combination&, float* out);
  float (*dot)(const float* a, const float* b, int size);
  uint32_t (*read)(const std::byte* data, size_t bytes);
};

}  // namespace specrouter
