// Runs the thread pool with more threads than cores, for ThreadSanitizer. Exits with 1 unless every
// task of every loop ran exactly once.
#include <chrono>
#include <cstdio>
#include <random>

#include "threads.h"

using namespace specrouter;

int main() {
  std::mt19937 generator(0);
  long wrong = 0, shared = 0;
  for (int count : {2, 5, 24}) {
    Threads threads(count);
    for (int loop = 0; loop < 1500; ++loop) {
      // Nothing here is atomic, so any two threads that the pool fails to keep apart are a race.
      std::vector<int> runs(generator() % 300), by_thread(count);
      int slow = generator() % 300;
      threads.for_each({"check", int(runs.size()), size_t(1) << generator() % 24},
                       [&](int task, int thread) {
                         if (task == slow) std::this_thread::yield();
                         ++runs[task];
                         ++by_thread[thread];
                       });
      for (int each : runs) wrong += each != 1;
      shared += by_thread[0] < int(runs.size());
      if (loop % 300 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(5));  // They doze.
    }
  }
  std::printf("%ld wrong, %ld loops shared\n", wrong, shared);
  return wrong > 0 || shared == 0;
}
