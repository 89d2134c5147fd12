#include "cpu.h"

#include "require.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace specrouter {
namespace isa {
extern const Kernels portable, avx2, avx_vnni, avx512_bw, avx512, avx512_bf16, neon_dot;
}

namespace {

std::vector<const Kernels*> runnable() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
#define HAS __builtin_cpu_supports
  bool avx2 = HAS("avx2") && HAS("fma");  // Every CPU with both has F16C too.
  bool wide = avx2 && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
  if (wide && HAS("avx512vnni") && HAS("avx512bf16")) found.push_back(&isa::avx512_bf16);
  if (wide && HAS("avx512vnni")) found.push_back(&isa::avx512);
  if (wide) found.push_back(&isa::avx512_bw);
#if defined(HAS_AVX_VNNI_KERNELS)
  unsigned features = 0, unused;  // Not every compiler's builtin knows this one.
  __get_cpuid_count(7, 1, &features, &unused, &unused, &unused);
  if (avx2 && features >> 4 & 1) found.push_back(&isa::avx_vnni);
#endif
  if (avx2) found.push_back(&isa::avx2);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&isa::neon_dot);
#elif defined(__aarch64__) && defined(__APPLE__)
  int has_dot = 0;
  size_t size = sizeof has_dot;
  sysctlbyname("hw.optional.arm.FEAT_DotProd", &has_dot, &size, nullptr, 0);
  if (has_dot) found.push_back(&isa::neon_dot);
#endif
  found.push_back(&isa::portable);
  return found;
}

const Kernels& kernels_named(const std::string& name) {
  for (const Kernels* kernels : runnable()) {
    if (name == kernels->name) return *kernels;
  }
  throw std::invalid_argument("this CPU cannot run the instruction set " + name);
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Kernels* kernels : runnable()) names.push_back(kernels->name);
  return names;
}

Cpu::Cpu(int thread_count, const std::string& instruction_set)
    : kernels(kernels_named(instruction_set)), threads(thread_count) {}

}  // namespace specrouter
