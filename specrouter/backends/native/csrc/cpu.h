// The threads and the instruction set that models run on.
#pragma once

#include <mutex>
#include <string>
#include <vector>

#include "float_mode.h"
#include "kernels.h"
#include "threads.h"

namespace specrouter {

// Those that this machine can run, fastest first.
std::vector<std::string> instruction_sets();

struct Cpu {
  Cpu(int thread_count, const std::string& instruction_set);

  const Kernels& kernels;
  Threads threads;
  std::mutex busy;
};

// Held by whichever thread computes on a Cpu.
class CpuLock {
 public:
  explicit CpuLock(Cpu& cpu) : lock_(cpu.busy) {}

 private:
  std::lock_guard<std::mutex> lock_;
  DefaultFloatMode mode_;
};

}  // namespace specrouter
