// The arithmetic of a forward pass, as a table of functions built once per instruction set.
//
// Every kernel gives a row the same bits whatever rows accompany it: outputs lie in the vector
// lanes, and each output is summed along its inputs in one fixed order.
#pragma once

#include <cstddef>
#include <cstdint>

namespace specrouter {

enum class Format { float32, bfloat16, float16, int8, int6, int4 };

constexpr int kBlock = 32;         // Inputs that share a quantisation scale; widths are multiples.
constexpr int kPageSize = 16;      // Positions in a KV page.
constexpr int kQueryTile = 6;      // Queries that share one read of the keys and values.
constexpr int kScorePadding = 64;  // Floats that attention may write past a row of scores.
constexpr int kPrefetchBytes = 8192;  // How far ahead of a stream of weights to ask for memory.

// Weights are stored as [panel][block of inputs][word of inputs][output in the panel], so that a
// product reads them as one stream. A quantised block starts with its float16 scales.
struct Layout {
  int panel;        // Outputs in a panel.
  int block_bytes;  // Weights of one panel for one block of inputs.
  int input_bytes;  // One row's block of inputs, once encoded.
  int tile;         // The most rows that the registers hold.
};

// A tile of encoded rows, stored as [block][row], times one panel.
struct Product {
  const std::byte* weights;
  const std::byte* inputs;
  int rows, blocks;
  float* out;
  size_t out_stride;
  bool accumulate;
  const std::byte* prefetch;  // Advances by `prefetch_step` bytes per block.
  size_t prefetch_step;
};

// Queries of one sequence and its branches that read the same KV head. In a page, that head holds
// float16 keys as [dim][position] and then values as [position][dim].
struct Attention {
  const uint16_t* head;  // The head's place in page 0.
  size_t page_stride;
  const int* pages[kQueryTile];
  int shared;   // The pages, from the first, that are the same for every query.
  int skipped;  // Pages after the first that are passed over. Positions are counted without them.
  int dim, count;
  float scale;
  const float* queries[kQueryTile];
  float* out[kQueryTile];
  int starts[kQueryTile];
  int lengths[kQueryTile];  // Query i attends to positions [starts[i], lengths[i]).
  float* scores;            // Scratch: count * (the greatest length + 2 * kScorePadding).
};

struct Kernels {
  const char* name;
  Layout (*layout)(Format);
  void (*quantise)(Format from, const std::byte* panel, Format to, std::byte* out, int blocks);
  void (*encode)(Format, const float* row, int blocks, std::byte* out, size_t block_stride);
  void (*multiply)(Format, const Product&);
  void (*attend)(const Attention&);
  void (*store)(const float* key, const float* value, int dim, uint16_t* head, int offset);
  void (*normalise)(const float* row, const float* gain, int size, float epsilon, float* out);
  void (*rotate)(float* head, const float* cosines, const float* sines, int dim);
  void (*gate)(float* gate, const float* up, int size);
  uint32_t (*read)(const std::byte* data, size_t bytes);
};

}  // namespace specrouter
