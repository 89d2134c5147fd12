#include "threads.h"

#include <chrono>

#include "float_mode.h"
#include "require.h"

namespace specrouter {
namespace {

// Long enough to span the Python between two passes of one step.
constexpr auto kStayAwake = std::chrono::milliseconds(2);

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
  require(count >= 1 && count <= 1024, "the number of threads must be from 1 to 1024");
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
    epoch_ += 2;
  }
  wake_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void Threads::run(int size, const void* body, Call call) {
  if (size <= 1 || workers_.empty()) {
    for (int index = 0; index < size; ++index) call(body, index, 0);
    return;
  }
  body_ = body;
  call_ = call;
  for (int thread = 0; thread < count(); ++thread) {
    shares_[thread].next.store(int(int64_t(size) * thread / count()), std::memory_order_relaxed);
    shares_[thread].end = int(int64_t(size) * (thread + 1) / count());
  }
  ++epoch_;
  if (asleep_ > 0) {
    std::lock_guard lock(mutex_);
    wake_.notify_all();
  }
  work(0);
  ++epoch_;
  while (!spin([&] { return joined_ == 0; })) std::this_thread::yield();
}

void Threads::work(int thread) {
  for (int i = 0; i < count(); ++i) {
    Share& share = shares_[(thread + i) % count()];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      int index = share.next.fetch_add(1, std::memory_order_relaxed);
      if (index < share.end) call_(body_, index, thread);
    }
  }
}

void Threads::serve(int thread) {
  DefaultFloatMode mode;
  for (uint64_t seen = epoch_; !stopping_; seen = epoch_) {
    if (seen % 2) {
      ++joined_;
      if (epoch_ == seen) work(thread);  // Still open, so the caller will wait for this thread.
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
