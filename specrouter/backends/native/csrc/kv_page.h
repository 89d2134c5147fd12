// How a KV page holds one head's keys and values.
//
// A number is  step × level. Each position has a float32 step for its key and another for its
// value, so nothing that is stored depends on the rest of the page. The keys come first:
//   keys:   [position] steps, then levels as [word of dimensions][position]
//   values: [position] steps, then levels as [16 dimensions][word of positions][dimension]
// A word has 32 bits, so two or four levels, and a lane multiplies and adds up one at a time.
// Eight-bit keys have been through a Hadamard transform, and on x86 their levels have 128 added.
#pragma once

#include <cstddef>

namespace specrouter {

constexpr int kPageSize = 16;  // Positions in a page.

enum class KvType { int16, int8 };  // Of the levels.

// Internal linkage, because the kernels of every instruction set include this.
namespace {

// Places in a head's part of a page, in bytes.
struct KvPage {
  KvType type;
  int dim;

  constexpr size_t level_bytes() const { return type == KvType::int16 ? 2 : 1; }
  constexpr size_t key_steps() const { return 0; }
  constexpr size_t keys() const { return kPageSize * sizeof(float); }
  constexpr size_t value_steps() const { return keys() + kPageSize * dim * level_bytes(); }
  constexpr size_t values() const { return value_steps() + keys(); }
  constexpr size_t bytes() const { return 2 * value_steps(); }

  constexpr size_t key(int position, int d) const { return keys() + in_lines(position, d); }
  constexpr size_t value(int position, int d) const {
    return values() + d / 16 * block_bytes() + in_lines(d % 16, position);
  }

  // Of the levels for 16 positions and 16 dimensions.
  constexpr size_t block_bytes() const { return 16 * 16 * level_bytes(); }

 private:
  constexpr size_t in_lines(int lane, int index) const {
    size_t byte = index * level_bytes();
    return (byte / 4 * 16 + lane) * 4 + byte % 4;
  }
};

}  // namespace
}  // namespace specrouter
