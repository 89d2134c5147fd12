// Zeroed, page-aligned memory that the system commits when it is first written.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <new>
#include <utility>

// AddressSanitizer does not watch mapped memory by itself.
#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

namespace specrouter {

class Memory {
 public:
  Memory() = default;

  explicit Memory(size_t bytes) : bytes_(bytes) {
    void* mapped = mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) throw std::bad_alloc();
    mapped_ = static_cast<std::byte*>(mapped);
    ASAN_POISON_MEMORY_REGION(mapped_, bytes + kHugePage);
    ASAN_UNPOISON_MEMORY_REGION(data(), bytes);
#ifdef MADV_HUGEPAGE
    madvise(data(), bytes, MADV_HUGEPAGE);
#endif
  }

  Memory(Memory&& other) noexcept { *this = std::move(other); }

  Memory& operator=(Memory&& other) noexcept {
    std::swap(mapped_, other.mapped_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }

  ~Memory() {
    if (!mapped_) return;
    ASAN_UNPOISON_MEMORY_REGION(mapped_, bytes_ + kHugePage);
    munmap(mapped_, bytes_ + kHugePage);
  }

  size_t bytes() const { return bytes_; }

  template <class T = std::byte>
  T* data() const {
    return reinterpret_cast<T*>(mapped_ + -reinterpret_cast<uintptr_t>(mapped_) % kHugePage);
  }

  // Room for `count` items. Growing discards the contents.
  template <class T>
  T* reserve(size_t count) {
    if (count * sizeof(T) > bytes_) *this = Memory(2 * count * sizeof(T));
    if (!mapped_) return nullptr;
    ASAN_POISON_MEMORY_REGION(data(), bytes_);
    ASAN_UNPOISON_MEMORY_REGION(data(), count * sizeof(T));
    return data<T>();
  }

 private:
  static constexpr size_t kHugePage = size_t(2) << 20;
  std::byte* mapped_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace specrouter
