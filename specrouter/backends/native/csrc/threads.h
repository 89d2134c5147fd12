// A pool of threads for loops that last from microseconds to seconds.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace specrouter {

struct Loop {
  const char* name;
  int tasks;
  size_t bytes;  // That all its tasks touch, or as many as could be read while they compute.
};

// What a simulated pool measured of a loop.
struct LoopTimes {
  const char* name;
  int threads;                 // That would have taken part.
  std::vector<float> task_us;  // In microseconds.
};

// Each thread starts on its own contiguous share of a loop, which keeps its reads sequential. Then
// it takes the back half of what is left of another's. The caller takes part, and waits only for
// workers that joined in: one that is asleep, or has lost its core, delays nobody.
class Threads {
 public:
  explicit Threads(int count);
  ~Threads();

  int count() const { return int(shares_.size()); }

  // Calls body(task, thread) for each task in [0, loop.tasks). The body must not throw.
  template <class Body>
  void for_each(Loop loop, const Body& body) {
    run(loop, &body,
        [](const void* f, int task, int thread) { (*static_cast<const Body*>(f))(task, thread); });
  }

  // From now on, work is divided for `count` threads, but run and timed on the caller's.
  void simulate(int count);
  // Of the loops since the last call.
  std::vector<LoopTimes> take_times() { return std::exchange(times_, {}); }

 private:
  using Call = void (*)(const void*, int, int);
  struct alignas(8) Range {
    int32_t begin, end;
  };
  struct alignas(64) Share {
    std::atomic<Range> left{Range{}};
  };

  void run(Loop loop, const void* body, Call call);
  void time(Loop loop, int threads, const void* body, Call call);
  void announce(int threads);
  void work(int thread, int threads);
  bool steal(int thread, int threads);
  void serve(int thread);
  void await_change(uint64_t seen);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  bool simulated_ = false;
  std::vector<LoopTimes> times_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  // It only grows. Its low bits are the number of threads in the open loop, or 0 between loops.
  alignas(64) std::atomic<uint64_t> epoch_{0};
  alignas(64) std::atomic<int> joined_{0};
  alignas(64) std::atomic<int> asleep_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace specrouter
