#include "arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <new>

namespace inferry {

constexpr Index kHugePageBytes = 2 << 20, kMappingBytes = 256 << 20;

Arena::~Arena() {
  for (const Mapping& mapping : mappings_) munmap(mapping.address, mapping.bytes);
}

Byte* Arena::allocate_bytes(Index bytes) {
  bytes = round_up(bytes, 64);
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
  next_ += bytes, free_bytes_ -= bytes, used_bytes_ += bytes;
  return block;
}

}  // namespace inferry
