// The memory of a model's KV pages. Which page belongs to whom is decided in Python.
#pragma once

#include "kernels.h"
#include "memory.h"
#include "require.h"

namespace specrouter {

// Stored as float16 [page][layer][head], so that memory is committed page by page.
class KvStore {
 public:
  KvStore(int page_count, int layer_count, int head_count, int head_dim)
      : pages(page_count), layers(layer_count), heads(head_count), dim(head_dim) {
    require(pages > 0 && layers > 0 && heads > 0 && dim > 0 && dim % 16 == 0,
            "a KV store needs positive sizes, and heads that are a multiple of 16 wide");
    require(double(pages) * layers * heads * dim < 0x1p44, "the KV store is too large");
    memory_ = Memory(pages * page_stride() * sizeof(uint16_t));
  }

  size_t head_size() const { return size_t(2) * kPageSize * dim; }

  // One head of padding keeps the same head of successive pages out of the same cache sets.
  size_t page_stride() const { return (size_t(layers) * heads + 1) * head_size(); }

  uint16_t* head(int page, int layer, int index) const {
    return memory_.data<uint16_t>() + page * page_stride() +
           (size_t(layer) * heads + index) * head_size();
  }

  const int pages, layers, heads, dim;

 private:
  Memory memory_;
};

}  // namespace specrouter
