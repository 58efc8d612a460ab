#include "dispatch.h"

#if defined(__aarch64__) && defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include <cerrno>

namespace inferry {

namespace tables {
extern const Kernels amx, avx512, avx512vnni, avx2, neon, portable;
}

static int amx_errno = 0;

#if defined(__x86_64__) && defined(__linux__)
// Linux lends a process AMX's registers only when asked.
static bool obtain_amx() {
  constexpr unsigned kBf16TileAndInt8 = 1 << 22 | 1 << 24 | 1 << 25;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned a, b, c, d;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || ~d & kBf16TileAndInt8) return false;
  if (syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0) return true;
  amx_errno = errno;
  return false;
}
#endif

static std::vector<const Kernels*> detect() {
  std::vector<const Kernels*> found;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni")) {
      if (__builtin_cpu_supports("avx512bf16")) {
#ifdef __linux__
        if (obtain_amx()) found.push_back(&tables::amx);
#endif
        found.push_back(&tables::avx512);
      }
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

int amx_refusal() { return runnable_kernels(), amx_errno; }

}  // namespace inferry
