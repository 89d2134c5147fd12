#include "threads.h"

#include <algorithm>
#include <chrono>

#include "float_mode.h"
#include "require.h"

namespace specrouter {
namespace {

// Long enough to span the Python between two passes of one step.
constexpr auto kStayAwake = std::chrono::milliseconds(2);
// A thread reads this much in the two microseconds or so that it costs to bring one in.
constexpr size_t kBytesPerThread = 32 << 10;
// A worker looks at no more shares than this, so that a loop's end is as quick on many cores as on
// few. The caller looks at all.
constexpr int kMostVictims = 8;
constexpr int kMostThreads = 1024, kEpochStep = 2 * kMostThreads;

// Spins for some microseconds, and says whether `done` came true.
template <class Done>
bool spin(Done done) {
  for (int i = 0; i < 512; ++i) {
    if (done()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");
#endif
  }
  return false;
}

}  // namespace

Threads::Threads(int count) {
  require(count >= 1 && count <= kMostThreads, "the number of threads must be from 1 to 1024");
  shares_ = std::vector<Share>(count);
  try {
    for (int thread = 1; thread < count; ++thread) {
      workers_.emplace_back([this, thread] { serve(thread); });
    }
  } catch (...) {
    stop();
    throw;
  }
}

Threads::~Threads() { stop(); }

void Threads::stop() {
  {
    std::lock_guard lock(mutex_);
    stopping_ = true;
    announce(0);
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Threads::run(Loop loop, const void* body, Call call) {
  int threads = int(std::min({loop.bytes / kBytesPerThread, size_t(loop.tasks), shares_.size()}));
  if (simulated_) return time(loop, std::max(threads, 1), body, call);
  if (threads <= 1) {
    for (int task = 0; task < loop.tasks; ++task) call(body, task, 0);
    return;
  }
  body_ = body;
  call_ = call;
  auto edge = [&](int thread) { return int32_t(int64_t(loop.tasks) * thread / threads); };
  for (int thread = 0; thread < threads; ++thread) {
    shares_[thread].left.store({edge(thread), edge(thread + 1)}, std::memory_order_relaxed);
  }
  announce(threads);
  if (asleep_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(0, threads);
  announce(0);
  while (!spin([&] { return joined_ == 0; })) std::this_thread::yield();
}

void Threads::simulate(int count) {
  require(workers_.empty() && count >= 1 && count <= kMostThreads,
          "only a pool of one thread can simulate, and from 1 to 1024");
  shares_ = std::vector<Share>(count);
  simulated_ = true;
}

void Threads::time(Loop loop, int threads, const void* body, Call call) {
  LoopTimes& times = times_.emplace_back(LoopTimes{loop.name, threads, {}});
  times.task_us.resize(loop.tasks);
  auto began = std::chrono::steady_clock::now();
  for (int task = 0; task < loop.tasks; ++task) {
    call(body, task, int(int64_t(task) * threads / loop.tasks));
    auto ended = std::chrono::steady_clock::now();
    times.task_us[task] = std::chrono::duration<float, std::micro>(ended - began).count();
    began = ended;
  }
}

void Threads::announce(int threads) { epoch_ = (epoch_ / kEpochStep + 1) * kEpochStep + threads; }

void Threads::work(int thread, int threads) {
  std::atomic<Range>& share = shares_[thread].left;
  do {
    for (Range left = share.load(std::memory_order_relaxed); left.begin < left.end;) {
      if (share.compare_exchange_weak(left, {left.begin + 1, left.end},
                                      std::memory_order_relaxed)) {
        call_(body_, left.begin++, thread);
      }
    }
  } while (steal(thread, threads));
}

// Into this thread's share, which is empty.
bool Threads::steal(int thread, int threads) {
  int victims = thread ? std::min(threads - 1, kMostVictims) : threads - 1;
  for (int i = 1; i <= victims; ++i) {
    std::atomic<Range>& share = shares_[(thread + i) % threads].left;
    for (Range left = share.load(std::memory_order_relaxed); left.begin < left.end;) {
      int32_t middle = left.begin + (left.end - left.begin) / 2;
      if (share.compare_exchange_weak(left, {left.begin, middle}, std::memory_order_relaxed)) {
        shares_[thread].left.store({middle, left.end}, std::memory_order_relaxed);
        return true;
      }
    }
  }
  return false;
}

void Threads::serve(int thread) {
  DefaultFloatMode mode;
  for (uint64_t seen = epoch_; !stopping_; seen = epoch_) {
    if (int threads = int(seen % kEpochStep); thread < threads) {
      ++joined_;
      if (epoch_ == seen) work(thread, threads);  // Still open, so the caller will wait for this.
      --joined_;
    }
    await_change(seen);
  }
}

void Threads::await_change(uint64_t seen) {
  auto changed = [&] { return epoch_ != seen; };
  auto until = std::chrono::steady_clock::now() + kStayAwake;
  while (std::chrono::steady_clock::now() < until) {
    if (spin(changed)) return;
    std::this_thread::yield();
  }
  std::unique_lock lock(mutex_);
  ++asleep_;
  wake_.wait(lock, changed);
  --asleep_;
}

}  // namespace specrouter
