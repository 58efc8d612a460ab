#include "arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
constexpr bool kSanitized = true;
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes)
constexpr bool kSanitized = false;
#endif

namespace inferry {

constexpr Index kHugePageBytes = 2 << 20, kMappingBytes = 256 << 20;
// AddressSanitizer knows nothing of blocks within a mapping, so each is followed by poison.
constexpr Index kPoisonBytes = kSanitized ? 4096 : 0;

Arena::~Arena() {
  for (const Mapping& mapping : mappings_) {
    ASAN_UNPOISON_MEMORY_REGION(mapping.address, mapping.bytes);
    munmap(mapping.address, mapping.bytes);
  }
}

Byte* Arena::allocate_bytes(Index wanted) {
  const Index bytes = round_up(wanted, 64) + kPoisonBytes;
  if (bytes > free_bytes_) {
    const Index usable = round_up(std::max(bytes, kMappingBytes), kHugePageBytes);
    const Index mapped = usable + kHugePageBytes;  // room to align
    void* address = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (address == MAP_FAILED) throw std::bad_alloc();
    mappings_.push_back({address, mapped});
    next_ = reinterpret_cast<Byte*>(round_up(reinterpret_cast<Index>(address), kHugePageBytes));
    free_bytes_ = usable;
#ifdef MADV_HUGEPAGE
    madvise(next_, usable, MADV_HUGEPAGE);
#endif
  }
  Byte* block = next_;
  ASAN_POISON_MEMORY_REGION(block + wanted, bytes - wanted);
  next_ += bytes, free_bytes_ -= bytes, used_bytes_ += bytes;
  return block;
}

}  // namespace inferry
