// The threads and the instruction set that models run on.
#pragma once

#include <atomic>
#include <chrono>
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
  using Clock = std::chrono::steady_clock;

  Cpu(int thread_count, const std::string& instruction_set);

  const Kernels& kernels;
  Threads threads;
  std::mutex busy;
  std::atomic<Clock::time_point> last_pass{};  // When it ended. In the far future while one runs.
};

// Held by whichever thread computes on a Cpu.
class CpuLock {
 public:
  explicit CpuLock(Cpu& cpu) : cpu_(cpu), lock_(cpu.busy) {
    cpu_.last_pass = Cpu::Clock::time_point::max();
  }
  ~CpuLock() { cpu_.last_pass = Cpu::Clock::now(); }

 private:
  Cpu& cpu_;
  std::lock_guard<std::mutex> lock_;
  DefaultFloatMode mode_;
};

// A loop that packs weights. While another model is running it stays on the caller's thread, so
// that no pass has to wait for a large matrix to come from the disk.
template <class Body>
void load_each(Cpu& cpu, Loop loop, const Body& body) {
  constexpr auto kBetweenPasses = std::chrono::milliseconds(100);  // At most, in a running engine.
  DefaultFloatMode mode;
  if (Cpu::Clock::now() - cpu.last_pass.load() > kBetweenPasses) {
    std::lock_guard lock(cpu.busy);
    return cpu.threads.for_each(loop, body);
  }
  for (int task = 0; task < loop.tasks; ++task) body(task, 0);
}

}  // namespace specrouter
