#include "dispatch.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace inferry {

namespace tables {
extern const Kernels avx512, avx512vnni, avx2, neon, portable;
}

static std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni")) {
      if (__builtin_cpu_supports("avx512bf16")) found.push_back(&tables::avx512);
      found.push_back(&tables::avx512vnni);
    }
    found.push_back(&tables::avx2);
  }
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) found.push_back(&tables::neon);
#elif defined(__aarch64__) && defined(__APPLE__)
  found.push_back(&tables::neon);  // every Apple processor for the Mac has the dot product
#endif
  found.push_back(&tables::portable);
  return found;
}

const std::vector<const Kernels*>& runnable_kernels() {
  static const std::vector<const Kernels*> kernels = detect();
  return kernels;
}

}  // namespace inferry
