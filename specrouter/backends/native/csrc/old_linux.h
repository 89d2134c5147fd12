// Lets a wheel that was built on a recent Linux load on one with glibc 2.28 and GCC 8's libstdc++.
// CMake puts it before each of a wheel's files but the kernels. It does without the few newer
// symbols that the system's headers would bring in, and auditwheel tags the wheel by those that
// remain.
#pragma once

#include <new>

#if defined(__GLIBCXX__) && __GLIBC_MINOR__ > 28

// While it is 0, std::shared_ptr counts atomically, as it must once there is a second thread.
extern "C" {
[[gnu::weak, gnu::visibility("hidden")]] char __libc_single_threaded = 0;
}

#if _GLIBCXX_RELEASE >= 11
namespace std {
[[gnu::weak, gnu::visibility("hidden"), noreturn]] void __throw_bad_array_new_length() {
  throw bad_array_new_length();
}
}  // namespace std
#endif

#if _GLIBCXX_RELEASE >= 12
// The newer std::condition_variable::wait differs only in letting its thread be cancelled.
#define WAIT "_ZNSt18condition_variable4waitERSt11unique_lockISt5mutexE"
asm(".symver " WAIT ", " WAIT "@GLIBCXX_3.4.11");
#undef WAIT
#endif

#endif
