#include "arena.h"

#include <algorithm>

#if defined(__linux__)
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace specrouter {
namespace {

constexpr size_t kSmallestMapping = size_t(2) << 20, kLine = 64;

// A refusal, as in a container, costs only speed.
void interleave([[maybe_unused]] const Memory& memory, const std::vector<int>& nodes) {
  if (nodes.empty()) return;
#if defined(__linux__)
  constexpr int kMostNodes = 1024, kBits = 8 * sizeof(long);
  unsigned long mask[kMostNodes / kBits] = {};
  for (int node : nodes) {
    if (node >= 0 && node < kMostNodes) mask[node / kBits] |= 1ul << node % kBits;
  }
  int policy;
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0ul, nullptr, 0ul) || policy != MPOL_DEFAULT)
    return;
  syscall(SYS_mbind, memory.data(), memory.bytes(), long(MPOL_INTERLEAVE), mask, kMostNodes + 1ul,
          0ul);
#endif
}

}  // namespace

std::shared_ptr<std::byte> Arena::take(size_t bytes) {
  std::lock_guard lock(mutex_);
  size_t padded = (bytes / kLine + 1) * kLine;  // AddressSanitizer watches the gap.
  if (!mapping_ || used_ + padded > mapping_->bytes()) {
    // Mappings grow with the model. What is left at the end of one is never touched.
    size_t size = std::max(padded, total_ / 4);
    mapping_ = std::make_shared<Memory>((size / kSmallestMapping + 1) * kSmallestMapping);
    interleave(*mapping_, nodes_);
    ASAN_POISON_MEMORY_REGION(mapping_->data(), mapping_->bytes());
    used_ = 0;
  }
  std::byte* start = mapping_->data() + used_;
  ASAN_UNPOISON_MEMORY_REGION(start, bytes);
  used_ += padded;
  total_ += padded;
  return {mapping_, start};
}

}  // namespace specrouter
