// Memory for a model's weights, in a few large mappings.
//
// With a mapping of its own, a small matrix would get no huge pages, and a model with hundreds of
// experts would pass the system's limit on mappings.
#pragma once

#include <memory>
#include <mutex>
#include <vector>

#include "memory.h"

namespace specrouter {

class Arena {
 public:
  // Pages are dealt to these NUMA nodes in turn, since every thread reads weights at the same time.
  // A policy that the process was started with, as by numactl, comes first.
  explicit Arena(std::vector<int> nodes = {}) : nodes_(std::move(nodes)) {}

  // Zeroed. A mapping goes back to the system once the arena and all that lies in it are gone.
  std::shared_ptr<std::byte> take(size_t bytes);

 private:
  std::vector<int> nodes_;
  std::mutex mutex_;
  std::shared_ptr<Memory> mapping_;
  size_t used_ = 0, total_ = 0;  // Of the latest mapping; of all.
};

}  // namespace specrouter
