// A pool of threads for loops that last from microseconds to seconds.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace specrouter {

// Each thread starts on its own contiguous share of a loop, which keeps its reads sequential, and
// then helps with the others'. The caller takes part, and waits only for workers that joined in:
// one that is asleep, or has lost its core, delays nobody.
class Threads {
 public:
  explicit Threads(int count);
  ~Threads();

  int count() const { return int(shares_.size()); }

  // Calls body(index, thread) for each index in [0, size). The body must not throw.
  template <class Body>
  void for_each(int size, const Body& body) {
    run(size, &body, [](const void* f, int index, int thread) {
      (*static_cast<const Body*>(f))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void*, int, int);
  struct alignas(64) Share {
    std::atomic<int> next{0};
    int end = 0;
  };

  void run(int size, const void* body, Call call);
  void work(int thread);
  void serve(int thread);
  void await_change(uint64_t seen);
  void stop();

  std::vector<Share> shares_;
  std::vector<std::thread> workers_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<uint64_t> epoch_{0};  // Odd while a loop is open.
  alignas(64) std::atomic<int> joined_{0};
  std::atomic<int> asleep_{0};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace specrouter
