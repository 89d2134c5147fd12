// The memory of a model's pages, or of its recurrent states. Python decides whose each one is.
#pragma once

#include <span>
#include <vector>

#include "memory.h"
#include "require.h"

namespace specrouter {

// Stored as [page][layer], so that memory is committed page by page. Page -1 is nobody's.
class KvStore {
 public:
  // `sizes` has each layer's part of a page, in bytes.
  KvStore(int page_count, const std::vector<size_t>& sizes) : pages(page_count), starts_{0} {
    for (size_t size : sizes) {
      require(size % 32 == 0 && size < size_t(1) << 32, "a layer's state has an impossible size");
      starts_.push_back(starts_.back() + size);
    }
    require(pages >= 0 && (pages + 1.0) * page_bytes() < 0x1p48, "the KV store is too large");
    memory_ = Memory((pages + size_t(1)) * page_bytes());
  }

  size_t page_bytes() const { return starts_.back(); }

  bool holds(int layer, size_t size) const {
    return layer >= 0 && layer + 1 < int(starts_.size()) &&
           starts_[layer + 1] - starts_[layer] == size;
  }

  template <class T = std::byte>
  T* at(int page, int layer) const {
    return reinterpret_cast<T*>(memory_.data() + (page + 1) * page_bytes() + starts_[layer]);
  }

  // A page of all layers. It needs no lock, for as long as no pass writes to it.
  std::span<std::byte> page(int index) const {
    require(index >= 0 && index < pages, "a page is outside the KV store");
    return {at(index, 0), page_bytes()};
  }

  const int pages;

 private:
  std::vector<size_t> starts_;
  Memory memory_;
};

}  // namespace specrouter
